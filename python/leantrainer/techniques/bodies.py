"""Finds a model's bodies: the innermost transformers models, between its inputs and its loss.

The innermost, because a vision tower's rows are images and its language model's rows are texts.
What joins them runs once, on the whole batch.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from leantrainer.base.known_code import user_parts
from leantrainer.base.snapshot import stateful_buffers
from leantrainer.techniques.body_calls import BodyCall
from leantrainer.techniques.checkpointing import layers_of


def find_bodies(model: nn.Module) -> list[nn.Module]:
    inner = [body for child in model.children() for body in find_bodies(child)]
    return list(dict.fromkeys(inner)) or ([model] if isinstance(model, PreTrainedModel) else [])


class Body:
    """What is known of one body for the length of a run. Its replicas are passed as `module`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        self.argument_names = [
            item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD
        ]
        width = getattr(module.config, "hidden_size", None)
        self.width = width if isinstance(width, int) else 768
        self._lock = threading.RLock()

    @functools.cached_property
    def depth(self) -> int:
        return max(len(list(layers_of(self.module))), 1)

    @functools.cached_property
    def _buffers(self) -> list[tuple[nn.Module, str]]:
        return stateful_buffers(self.module)

    @functools.cached_property
    def _devices(self) -> set[torch.device]:
        return {weight.device for weight in self.module.parameters() if not weight.is_meta}

    def is_known(self) -> bool:
        """Whether it runs only library code now. Its own hooks are outside its `forward`."""
        return next(user_parts(self.module, with_own_hooks=False), None) is None

    def stateful_buffers(self, module: nn.Module) -> list[tuple[nn.Module, str]]:
        return self._buffers if module is self.module else stateful_buffers(module)

    def devices(self, module: nn.Module, call: BodyCall) -> set[torch.device]:
        """Whose random streams a call draws on."""
        return {self.device(call), *(self._devices if module is self.module else ())}

    def device(self, call: BodyCall) -> torch.device:
        given = (tensor.device for _, tensor in call.tensors)
        return next(given, None) or next(iter(self._devices), torch.device("cpu"))

    def trained_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.module.parameters() if weight.requires_grad)

    def alone(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Replicas take turns if they drop layers or mask spans, by streams that threads share."""
        settings = vars(self.module.config) if module is not self.module else {}
        draws = any(
            value for name, value in settings.items() if "layerdrop" in name or "augment" in name
        )
        return self._lock if draws else contextlib.nullcontext()


@contextlib.contextmanager
def without_reentrant_checkpoints(body: nn.Module) -> Iterator[None]:
    """Each of those finishes a weight's gradient by itself, which DDP allows only once a step."""
    found = [
        (own, name, value)
        for own in map(vars, body.modules())
        if own.get("gradient_checkpointing")
        for name, value in own.items()
        if isinstance(value, functools.partial) and value.keywords.get("use_reentrant")
    ]
    for own, name, value in found:
        own[name] = functools.partial(value, use_reentrant=False)
    try:
        yield
    finally:
        for own, name, value in found:
            own[name] = value

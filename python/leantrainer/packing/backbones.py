"""Finds a model's backbones: the innermost transformers models, between its inputs and its loss.

The innermost, because a vision tower's rows are images and its language model's rows are texts.
What joins them runs once, on the whole batch.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from leantrainer.base.known_code import user_parts
from leantrainer.base.snapshot import ModuleIndex
from leantrainer.schedule.coupling import fixed_rotary_length, why_padding_counts


def find_backbones(model: nn.Module) -> list[nn.Module]:
    inner = [backbone for child in model.children() for backbone in find_backbones(child)]
    return list(dict.fromkeys(inner)) or ([model] if isinstance(model, PreTrainedModel) else [])


class Backbone:
    """What is known of one backbone for a run. Its replicas are passed as `module`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
        self.argument_names = [
            item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD
        ]
        width = getattr(module.config, "hidden_size", None)
        self.width = width if isinstance(width, int) else 768
        self._lock = threading.RLock()
        self._renew()

    def _renew(self) -> None:
        self.index = ModuleIndex(self.module)
        self._is_known = next(user_parts(self.module, with_own_hooks=False), None) is None
        self._why_padded: dict[bool, str | None] = {}  # in training, and not
        self._rotary_length = fixed_rotary_length(self.module)

    def index_of(self, module: nn.Module) -> ModuleIndex:
        return self.index if module is self.module else ModuleIndex(module)

    def is_known(self) -> bool:
        """Whether it runs only library code now. Its own hooks are outside its `forward`."""
        if not self.index.is_current():
            self._renew()
        return self._is_known

    def why_padding_counts(self, length: int) -> str | None:
        if not self.is_known():
            return "the model's backbone has a hook or a module of yours in it"
        if length > self._rotary_length:
            return "its rotary positions depend on the longest row"
        if self.module.training not in self._why_padded:
            self._why_padded[self.module.training] = why_padding_counts(self.module)
        return self._why_padded[self.module.training]

    def stateful_buffers(self, module: nn.Module) -> list[tuple[nn.Module, str]]:
        return self.index_of(module).buffers

    def alone(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Replicas take turns if they drop layers or mask spans, by streams that threads share."""
        settings = vars(self.module.config) if module is not self.module else {}
        draws = any(
            value for name, value in settings.items() if "layerdrop" in name or "augment" in name
        )
        return self._lock if draws else contextlib.nullcontext()


@contextlib.contextmanager
def without_reentrant_checkpoints(backbone: ModuleIndex) -> Iterator[None]:
    """Each of those finishes a weight's gradient by itself, which DDP allows only once a step."""
    found = [
        (own, name, value)
        for own in backbone.attributes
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

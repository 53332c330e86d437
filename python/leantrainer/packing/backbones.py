"""Finds a model's backbones: the innermost transformers models, between its inputs and its loss.

The innermost, because a vision tower's rows are images and its language model's rows are texts.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from leantrainer.base.known_code import user_parts
from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.snapshot import ModuleIndex
from leantrainer.compat.hugging_face import CHECKPOINT_FUNCTION, has_additive_window
from leantrainer.packing.packed_layers import packed_as_now
from leantrainer.packing.savings import Saving
from leantrainer.schedule.coupling import why_padding_counts
from leantrainer.schedule.layers import find_layers

LayerWrapper = Callable[..., Any]  # (the layer's name, module, forward, *args, **kwargs)
_MOST_WORDS = 1000
_SET_IN_PASSING = dict.fromkeys(("use_cache", "problem_type"))  # by generation, and by a classifier


def find_backbones(model: nn.Module) -> list[nn.Module]:
    inner = [backbone for child in model.children() for backbone in find_backbones(child)]
    return list(dict.fromkeys(inner)) or ([model] if isinstance(model, PreTrainedModel) else [])


class Backbone:
    """What is known of one backbone for a run. Its replicas are passed as `module`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        width = getattr(module.config, "hidden_size", None)
        self.width = width if isinstance(width, int) else 768
        self.lock = threading.RLock()  # DataParallel's replicas probe in turn
        # Of passes with gradients and without: wrong guesses, and whether one has been watched.
        self.read = {False: Saving.NONE, True: Saving.NONE}
        self.is_watched = {False: False, True: False}
        self.has_dropout = False
        self._renew()

    @property
    def alike(self) -> tuple[bool, ...]:
        """The kinds of pass to pack as this one is. A caller may replay its dropout in another."""
        is_random = self.has_dropout and self.module.training
        return (False, True) if is_random else (torch.is_grad_enabled(),)

    def _current_settings(self) -> list[Any]:
        config = vars(self.module.config) | _SET_IN_PASSING
        return [config, *(own["is_causal"] for own in self._attentions)]

    def check_settings(self) -> None:
        """What was found under other settings, such as another attention, no longer holds."""
        if self._settings != self._current_settings():
            self._renew()

    def _renew(self) -> None:
        self.index = ModuleIndex(self.module)
        layers = {layer.module for layer in find_layers([self.module])}
        self.layer_names = [name for name, part in self.module.named_modules() if part in layers]
        self._attentions = [own for own in self.index.attributes if "is_causal" in own]
        self._settings = self._current_settings()
        self.findings: dict[Any, Any] = {}  # of probes
        # A probe's rows are too short to have a padded position with no token in its window.
        may_be_blind = has_additive_window(self.module)
        self.refused = dict.fromkeys((False, True), Saving.BESIDE if may_be_blind else Saving.NONE)
        self._is_known = next(user_parts(self.module, with_own_hooks=False), None) is None

    def index_of(self, module: nn.Module) -> ModuleIndex:
        return self.index if module is self.module else ModuleIndex(module)

    @property
    def words(self) -> list[int]:
        """Token ids for a probe, without those that mean something to the model."""
        settings = vars(self.module.config)
        special = [
            value for name, value in settings.items() if "token_i" in name or "index" in name
        ]
        count = min(getattr(self.module.config, "vocab_size", None) or 2, _MOST_WORDS)
        return [word for word in range(count) if word not in special]

    def why_not_packed(self) -> str | None:
        """Its own hooks are outside its `forward`."""
        if not self.index.is_current():
            self._renew()
        if not self._is_known:
            return "the model's backbone has a hook or a module of yours in it"
        if (key := ("coupling", self.module.training)) not in self.findings:
            self.findings[key] = why_padding_counts(self.module)
        return self.findings[key]

    @contextlib.contextmanager
    def with_layers(self, module: nn.Module, wrapper: LayerWrapper) -> Iterator[None]:
        """Sends each layer's calls through `wrapper`, and their repeats by checkpointing too."""
        layers = {module.get_submodule(name): name for name in self.layer_names}
        is_over = False

        def overrides(chosen: Any) -> contextlib.ExitStack:
            stack = contextlib.ExitStack()
            for layer in chosen:
                stack.enter_context(
                    ForwardOverride(layer, functools.partial(wrapper, layers[layer]))
                )
            return stack

        def repeatable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            layer = getattr(getattr(function, "func", function), "__self__", None)
            with overrides(([layer] if layer in layers else layers) if is_over else ()):
                return function(*args, **kwargs)

        def checkpoint(stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return stock(packed_as_now(functools.partial(repeatable, function)), *args, **kwargs)

        tables = map(vars, self.index.modules if module is self.module else module.modules())
        owners = [(own, own[CHECKPOINT_FUNCTION]) for own in tables if CHECKPOINT_FUNCTION in own]
        try:
            for own, stock in owners:
                own[CHECKPOINT_FUNCTION] = functools.partial(checkpoint, stock)
            with overrides(layers):
                yield
        finally:
            is_over = True
            for own, stock in owners:
                own[CHECKPOINT_FUNCTION] = stock

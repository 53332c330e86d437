"""Finds a model's layers, and takes over the checkpointing that the user has asked for."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from leantrainer.base.known_code import is_known, user_parts
from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.snapshot import ModuleIndex
from leantrainer.compat import hugging_face
from leantrainer.schedule.coupling import moves_buffers
from leantrainer.schedule.plan import SizeLimit

_ALIKE = 1.5  # the most by which the weights of layers that save about as much may differ


def _layer_lists(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The outermost members of each of its lists of layers."""
    members = []
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not is_member or is_list or any(isinstance(m, PreTrainedModel) for m in child.modules()):
            yield from _layer_lists(child)
        elif next(child.children(), None) is not None:
            members.append(child)
    if members:
        yield members


class Stack:
    """Layers that run one after another, of which the first shows what the rest will take."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.limits: defaultdict[bool, SizeLimit] = defaultdict(SizeLimit)  # with gradients or not
        self.why_whole: dict[Any, str | None] = {}  # by the kind of call
        self.edits_its_input = False
        self.cut_from = {False: math.inf, True: math.inf}  # the size of a row that must be cut
        self.is_token_wise: dict[Any, bool] = {}  # by the kind of a layer's part


class Layer:
    """What is known of one layer for the length of a run. Its replicas are passed as `module`."""

    def __init__(self, module: nn.Module, stack: Stack, place: int) -> None:
        self.module, self.stack, self.place = module, stack, place
        self.is_checkpointed = False  # as the user asked, in this step
        self._index = ModuleIndex(module)  # not later, when a probe may have lent it copies

    def index_of(self, module: nn.Module) -> ModuleIndex:
        return self._index if module is self.module else ModuleIndex(module)

    def is_known(self) -> bool:
        """Whether a second run is known to be harmless. Its own hooks are outside its `forward`."""
        is_library = next(user_parts(self.module, with_own_hooks=False), None) is None
        return is_library and not self.stack.edits_its_input


def find_layers(models: list[nn.Module]) -> list[Layer]:
    found: dict[nn.Module, Layer] = {}
    for model in models:
        for members in _layer_lists(model):
            sizes = [sum(weight.numel() for weight in part.parameters()) for part in members]
            shared = Stack(len(members)) if max(sizes) <= _ALIKE * min(sizes) else None
            for place, module in enumerate(members):
                layer = Layer(module, shared, place) if shared else Layer(module, Stack(1), 0)
                found.setdefault(module, layer)
    return list(found.values())


class _InPlaceOfCheckpoint:
    """A copy of the model that is made meanwhile gets the real one back."""

    def __init__(self, checkpoint: Any, owner: nn.Module) -> None:
        self.checkpoint, self._owner = checkpoint, owner

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A reentrant one withholds gradients from a frozen input's layer and attention maps."""
        if getattr(self.checkpoint, "keywords", {}).get("use_reentrant") is not False:
            has_gradient = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
            if not has_gradient or hugging_face.records_inner_outputs(self._owner.modules()):
                return self.checkpoint(function, *args, **kwargs)
        return function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.checkpoint,)


def _is_backbone(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and not any(
        isinstance(part, PreTrainedModel) and part is not module for part in module.modules()
    )


class AskedCheckpointing:
    """The modules whose own checkpointing the schedule can stand in for, with the same numbers.

    Stock's second pass runs the user's hooks and moves buffers again, so those layers keep it.
    """

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        by_module = {layer.module: layer for layer in layers}
        self._owners: list[tuple[nn.Module, list[Layer]]] = []
        for part in model.modules():
            if hugging_face.CHECKPOINT_FUNCTION in vars(part):
                inside = [by_module[item] for item in part.modules() if item in by_module]
                if inside and all(map(self._is_replaceable, inside)):
                    self._owners.append((part, inside))
        self._backbones = [part for part in model.modules() if _is_backbone(part)]

    @staticmethod
    def _is_replaceable(layer: Layer) -> bool:
        with_own_hooks = hugging_face.checkpoint_repeats_hooks(layer.module)
        has_user_code = next(user_parts(layer.module, with_own_hooks), None) is not None
        return not (has_user_code or moves_buffers(layer.module))

    @property
    def is_on(self) -> bool:
        return any(hugging_face.checkpoints(part) for part, _ in self._owners)

    def _take_over(self) -> None:
        name = hugging_face.CHECKPOINT_FUNCTION
        for part, inside in self._owners:
            checkpoint = vars(part)[name]
            is_stock = is_known(checkpoint) and not isinstance(checkpoint, _InPlaceOfCheckpoint)
            if hugging_face.checkpoints(part) and is_stock:
                vars(part)[name] = _InPlaceOfCheckpoint(checkpoint, part)
                for layer in inside:
                    layer.is_checkpointed = True

    def _call_backbone(self, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """TRL turns checkpointing off and on around generation, which sets its function anew."""
        self._take_over()
        return forward(*args, **kwargs)

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        name = hugging_face.CHECKPOINT_FUNCTION
        try:
            with contextlib.ExitStack() as stack:
                self._take_over()
                for backbone in self._backbones if self.is_on else ():
                    stack.enter_context(ForwardOverride(backbone, self._call_backbone))
                yield
        finally:
            for part, inside in self._owners:
                if isinstance(vars(part)[name], _InPlaceOfCheckpoint):  # or the user has set one
                    vars(part)[name] = vars(part)[name].checkpoint
                for layer in inside:
                    layer.is_checkpointed = False

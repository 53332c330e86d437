"""Drops the activations of a piece of library code, and computes them again in backward.

The second run must be the first over again. So it gets the first one's arguments, random streams,
autocast and module state, whatever the user has done to those in between.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from leantrainer.base.oom import Attempt
from leantrainer.base.overrides import ForwardOverride, is_overridden
from leantrainer.base.snapshot import Autocast, ModuleStates, RandomState
from leantrainer.compat import hugging_face, pytorch
from leantrainer.techniques.body_calls import as_it_is_now

Context = Callable[[], contextlib.AbstractContextManager[Any]]
SendAway = Callable[[Tensor], Callable[[], Tensor]]  # a tensor -> how to get it back


class Recomputation:
    """Owns what one run of `function` saves for backward. The graph keeps it alive."""

    def __init__(
        self,
        function: Callable[[], Any],
        devices: set[torch.device],
        as_it_was: Context,
        send_away: SendAway | None = None,
    ) -> None:
        """With `send_away`, a second run that does not fit is tried again off the device."""
        self._function, self._as_it_was, self._send_away = function, as_it_was, send_away
        self._device = max(devices, key=lambda device: device.type != "cpu")
        self._random, self._autocast = RandomState(devices), Autocast()
        self._shapes: list[Any] = []
        self._saved: dict[int, Callable[[], Tensor]] = {}

    def run(self, first_time: Callable[[], Any] | None = None, holds: bool = False) -> Any:
        """With `holds`, the activations stay until `drop`, which shows that they fit."""

        def pack(tensor: Tensor) -> int:
            if holds:
                self._saved[len(self._shapes)] = tensor.detach().detach
            self._shapes.append((tensor.shape, tensor.dtype))
            return len(self._shapes) - 1

        with (
            torch.autograd.graph.saved_tensors_hooks(pack, self._unpack),
            self._autocast.replayed(),
        ):
            return (first_time or self._function)()

    def drop(self) -> None:
        self._saved.clear()

    def _unpack(self, index: int) -> Tensor:
        if index not in self._saved:
            with Attempt(lambda: self._device, self._send_away is not None) as attempt:
                self._run_again(lambda tensor: tensor.detach().detach)
            if attempt.has_failed and self._send_away:
                self.drop()
                attempt.finish()
                self._run_again(self._send_away)
        return self._saved.pop(index)()

    def _run_again(self, keep: SendAway) -> None:
        shapes: list[Any] = []

        def pack(tensor: Tensor) -> int:
            self._saved[len(shapes)] = keep(tensor)
            shapes.append((tensor.shape, tensor.dtype))
            return len(shapes) - 1

        self.drop()
        with (
            self._as_it_was(),
            self._random.replayed(),
            self._autocast.replayed(),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda index: self._saved[index]()),
        ):
            self._function()
        if shapes != self._shapes:
            raise RuntimeError(
                "the model took another path when its activations were computed again. "
                "Lower the batch size, with LeanConfig(recover=False)"
            )


class _SaveInputs(torch.autograd.Function):
    """Saves a layer's inputs as any activations, so that they can be dropped or offloaded too."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors[1:])
        return tensors[0].clone()


class _CheckpointedLayer:
    def __init__(self, layer: nn.Module, around: Context) -> None:
        self._around = around
        self._devices = {weight.device for weight in layer.parameters()}

    def __call__(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        given = dict(enumerate(args)) | kwargs
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        names = list(tensors)
        saved = _SaveInputs.apply(torch.empty(0, requires_grad=True), *tensors.values())
        others = as_it_is_now(given | dict.fromkeys(names))
        count, states = len(args), ModuleStates(layer)

        def again() -> Any:
            inputs = as_it_is_now(others) | dict(
                zip(names, saved.grad_fn.saved_tensors, strict=True)
            )
            positional = [inputs.pop(index) for index in range(count)]
            return forward(*positional, **inputs)

        devices = {tensor.device for tensor in tensors.values()}
        devices |= set() if getattr(layer, pytorch.IS_REPLICA, False) else self._devices

        @contextlib.contextmanager
        def as_it_was() -> Iterator[None]:
            with self._around(), states.applied():
                yield

        recomputation = Recomputation(again, devices or self._devices, as_it_was)
        return recomputation.run(functools.partial(forward, *args, **kwargs))


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of its lists of layers."""
    for child in module.children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not is_member or is_list or any(isinstance(m, PreTrainedModel) for m in child.modules()):
            yield from layers_of(child)
        elif next(child.children(), None) is not None:
            yield child


@contextlib.contextmanager
def checkpointed(model: nn.Module, around: Context = contextlib.nullcontext) -> Iterator[None]:
    """Each layer's activations are recomputed, unless the model already does that itself."""
    layers = [] if hugging_face.checkpoints_itself(model) else layers_of(model)
    with contextlib.ExitStack() as stack:
        for layer in dict.fromkeys(layers):
            if not is_overridden(layer):
                stack.enter_context(ForwardOverride(layer, _CheckpointedLayer(layer, around)))
        yield

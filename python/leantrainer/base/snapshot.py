"""What a forward pass changes besides gradients, saved so that it can be undone."""

import contextlib
import itertools
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from leantrainer.base.fingerprints import fingerprint
from leantrainer.compat import pytorch

# They are copied for each call. What lies beyond this is quantized weights and tables, not state.
MOST_COPIED_BYTES = 16 * 2**20
_AUTOCAST_KINDS = ("cpu", "cuda", "mps", "xpu")
_CONTAINERS = frozenset((dict, OrderedDict, list, set))


def stateful_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Buffers that go into checkpoints, such as running means. The others are constants."""
    found = [
        (buffer.nbytes, module, name)
        for module in model.modules()
        for name, buffer in vars(module)[pytorch.BUFFERS].items()
        if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
        if name not in pytorch.transient_buffers(module)
    ]
    found.sort(key=lambda item: item[0])
    totals = itertools.accumulate(size for size, _, _ in found)
    return [
        item[1:] for item, total in zip(found, totals, strict=True) if total <= MOST_COPIED_BYTES
    ]


class Buffers:
    """The values of some buffers, to go back to."""

    def __init__(self, names: list[tuple[nn.Module, str]]) -> None:
        self._saved = [
            (module, name, getattr(module, name).detach().clone()) for module, name in names
        ]

    def have_changed(self) -> bool:
        return not all(torch.equal(getattr(module, name), old) for module, name, old in self._saved)

    def restore(self) -> None:
        for module, name, value in self._saved:
            getattr(module, name).data = value.clone()  # leaves the version, which autograd checks

    def lend_copies(self) -> None:
        for module, name, value in self._saved:
            vars(module)[pytorch.BUFFERS][name] = value.clone()


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: v.copy() if type(v) in _CONTAINERS else v for k, v in attributes.items()}


class ModuleStates:
    """Each module's attributes, hooks, adapters and running means. The weights are shared."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(module, _copied(vars(module))) for module in model.modules()]
        self._buffers = Buffers(stateful_buffers(model))
        self._trained = [(weight, weight.requires_grad) for weight in model.parameters()]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The modules are as they were, and whatever they change meanwhile is thrown away."""
        later = [(module, vars(module)) for module, _ in self._attributes]
        switched = [weight for weight, was in self._trained if weight.requires_grad != was]
        try:
            for weight in switched:
                weight.requires_grad_(not weight.requires_grad)
            for module, attributes in self._attributes:
                object.__setattr__(module, "__dict__", _copied(attributes))
            self._buffers.lend_copies()
            yield
        finally:
            for module, attributes in later:
                object.__setattr__(module, "__dict__", attributes)
            for weight in switched:
                weight.requires_grad_(not weight.requires_grad)


class Weights:
    """Tells whether a model's weights have changed. Only fingerprints show an edit of `.data`."""

    def __init__(self, model: nn.Module, by_fingerprints: bool) -> None:
        self._weights = [weight for weight in model.parameters() if not weight.is_inference()]
        self._versions = list(map(pytorch.version_of, self._weights))
        plain = (
            w for w in self._weights if type(w) is nn.Parameter and w.numel() and not w.is_meta
        )
        self._fingerprints = {w: fingerprint(w) for w in plain} if by_fingerprints else {}

    def have_changed(self) -> bool:
        return self._versions != list(map(pytorch.version_of, self._weights)) or not all(
            torch.equal(fingerprint(weight), known) for weight, known in self._fingerprints.items()
        )


class Autocast:
    """This thread's autocast. A replay caches no casts, which would outlast it."""

    def __init__(self, is_off: bool = False) -> None:
        kinds = (kind for kind in _AUTOCAST_KINDS if torch.is_autocast_enabled(kind) and not is_off)
        self.dtypes = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def replayed(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for kind in _AUTOCAST_KINDS:
            if (dtype := self.dtypes.get(kind)) or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
        return stack


def apart_from_saved_hooks() -> contextlib.AbstractContextManager[None]:
    """For work that was put off, which a checkpoint that is open now must not take for its own."""
    if pytorch.saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


class RandomState:
    """The random streams of the host and of `devices`, by default every GPU's."""

    def __init__(self, devices: Iterable[torch.device] | None = None) -> None:
        if devices is None:
            count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
            devices = [torch.device("cuda", index) for index in range(count)]
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    @classmethod
    def around(cls, device: torch.device) -> "RandomState":
        """A model that is replicated or spread draws on other GPUs than the trainer's own."""
        return cls(None if device.type == "cuda" else [device])

    def torch_streams(self) -> bytes:
        return b"".join(bytes(state.numpy()) for state in (self._host[2], *self._devices.values()))

    def restore(self) -> None:
        random.setstate(self._host[0])
        np.random.set_state(self._host[1])
        torch.set_rng_state(self._host[2])
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        later = RandomState(self._devices)
        self.restore()
        try:
            yield
        finally:
            later.restore()

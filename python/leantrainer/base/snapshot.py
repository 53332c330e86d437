"""What a forward pass changes besides gradients, saved so that it can be undone."""

import contextlib
import itertools
import operator
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from leantrainer.base.fingerprints import fingerprint
from leantrainer.base.overrides import beneath_overrides
from leantrainer.base.streamed import edit_counts
from leantrainer.compat import pytorch

# They are copied for each call. What lies beyond this is quantized weights and tables, not state.
MOST_COPIED_BYTES = 16 * 2**20
_AUTOCAST_KINDS = ("cpu", "cuda", "mps", "xpu")
_SDP = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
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


class ModuleIndex:
    """A model's tables, listed once, so that each step can copy or compare them without a walk."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.attributes: list[dict[str, Any]] = list(map(vars, self.modules))
        configs = (
            own["config"] for own in self.attributes if hasattr(own.get("config"), "to_dict")
        )
        self.configs = list({id(config): config for config in configs}.values())
        self.weights = list(model.parameters())
        self.buffers = stateful_buffers(model)
        values = (value for own in self.attributes for value in own.values())
        self.containers = [value for value in values if type(value) in _CONTAINERS]
        self._hooks = [own[name] for own in self.attributes for name in pytorch.HOOKS]
        self._members = [
            own[name] for own in self.attributes for name in pytorch.MEMBERS if own[name]
        ]
        self._make_up = self._current_make_up()

    def _current_make_up(self) -> list[Any]:
        hooks = [*map(list, filter(None, self._hooks)), *pytorch.global_hooks()]
        tables = map(operator.methodcaller("values"), self._members)  # TorchScript's are no dicts
        members = map(id, itertools.chain.from_iterable(tables))
        patched = filter(None, map(operator.methodcaller("get", "forward"), self.attributes))
        return [*hooks, *members, *(id(own) for own in map(beneath_overrides, patched) if own)]

    def is_current(self) -> bool:
        """Whether it has the same modules, weights, hooks and patches of `forward`."""
        return self._make_up == self._current_make_up()


def _is_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)


class ModuleStates:
    """Each module's attributes, hooks, adapters and running means. The weights are shared."""

    def __init__(self, index: ModuleIndex) -> None:
        self._index = index
        self._attributes = list(map(dict.copy, index.attributes))
        self._filled = list(filter(None, index.containers))
        self._contents = list(map(operator.methodcaller("copy"), self._filled))
        self._configs = [(config, vars(config).copy()) for config in index.configs]
        self._buffers = Buffers(index.buffers)
        self._trained = [weight.requires_grad for weight in index.weights]

    def _copies(self) -> Iterator[dict[str, Any]]:
        contents = {id(item): type(item)() for item in self._index.containers}
        contents.update(zip(map(id, self._filled), self._contents, strict=True))
        for own in self._attributes:
            yield {
                name: contents.get(id(value), value).copy() if type(value) in _CONTAINERS else value
                for name, value in own.items()
            }

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The modules are as they were, and whatever they change meanwhile is thrown away."""
        modules, weights = self._index.modules, self._index.weights
        # Replicas share a config, so one that has not changed is left alone.
        configs = [
            (config, old) for config, old in self._configs if not _is_same(vars(config), old)
        ]
        later = [(item, vars(item)) for item in (*modules, *(config for config, _ in configs))]
        switched = [
            w for w, was in zip(weights, self._trained, strict=True) if w.requires_grad != was
        ]
        try:
            for weight in switched:
                weight.requires_grad_(not weight.requires_grad)
            for module, attributes in zip(modules, self._copies(), strict=True):
                object.__setattr__(module, "__dict__", attributes)
            for config, old in configs:
                object.__setattr__(config, "__dict__", old.copy())
            self._buffers.lend_copies()
            yield
        finally:
            for module, attributes in later:
                object.__setattr__(module, "__dict__", attributes)
            for weight in switched:
                weight.requires_grad_(not weight.requires_grad)


class Weights:
    """Tells whether a model's weights have changed. Only fingerprints show an edit of `.data`."""

    def __init__(self, weights: list[nn.Parameter], by_fingerprints: bool) -> None:
        self._weights = [weight for weight in weights if not weight.is_inference()]
        self._versions = self._current_versions()
        plain = (
            w for w in self._weights if type(w) is nn.Parameter and w.numel() and not w.is_meta
        )
        self._fingerprints = {w: fingerprint(w) for w in plain} if by_fingerprints else {}

    def _current_versions(self) -> list[int]:
        return [*map(pytorch.version_of, self._weights), *edit_counts(self._weights)]

    def have_changed(self) -> bool:
        return self._versions != self._current_versions() or not all(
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


class AttentionKernels:
    """Those that `sdpa_kernel` allows now. Its switches are CUDA's by name, but serve a CPU too."""

    def __init__(self) -> None:
        self._are_on = {kind: getattr(torch.backends.cuda, f"{kind}_enabled")() for kind in _SDP}

    def restore(self) -> None:
        for kind, is_on in self._are_on.items():
            getattr(torch.backends.cuda, f"enable_{kind}")(is_on)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        later = AttentionKernels()
        self.restore()
        try:
            yield
        finally:
            later.restore()


def apart_from_saved_hooks() -> contextlib.AbstractContextManager[None]:
    """For work that was put off, which a checkpoint that is open now must not take for its own."""
    if pytorch.saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _bytes_of(states: list[torch.Tensor]) -> bytes:
    return b"".join(map(torch.Tensor.numpy, states))  # type: ignore[arg-type]


class TorchRandomState:
    """torch's random streams on the host and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        states = [torch.default_generator.get_state()]
        for device in self._devices:
            states.append(torch.get_device_module(device).get_rng_state(device))
        return states

    def has_moved(self) -> bool:
        return _bytes_of(self._read()) != _bytes_of(self._states)

    def as_bytes(self) -> bytes:
        return _bytes_of(self._states)

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


class RandomState(TorchRandomState):
    """Python's and NumPy's too."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__(devices)
        self._python, self._numpy = random.getstate(), np.random.get_state()

    @classmethod
    def around(cls, device: torch.device) -> "RandomState":
        """A model that is replicated or spread draws on other GPUs than the trainer's own."""
        count = torch.cuda.device_count() if device.type == "cuda" else 0
        return cls([torch.device("cuda", index) for index in range(count)] or [device])

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        later = RandomState(self._devices)
        self.restore()
        try:
            yield
        finally:
            later.restore()

"""Takes a copy of a model without data through the phases of a run, and counts their memory."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from leantrainer.base.overrides import ForwardOverride
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.hugging_face import (
    ModelConfig,
    is_cache,
    set_cache_as_trainer_does,
    without_hub_kernels,
)
from leantrainer.compat.pytorch import tree_leaves, tree_map_only
from leantrainer.config import LeanConfig
from leantrainer.estimation.adapters import Lora
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.estimation.dataless_copy import dataless_copy
from leantrainer.estimation.gpu_ops import GpuOps
from leantrainer.estimation.memory_tracker import MemoryTracker, NotAlikeError, Usage
from leantrainer.estimation.optimizers import BitsAndBytesAdam, MakeOptimizer
from leantrainer.estimation.repeated_layers import RepeatedLayers, kind_of
from leantrainer.head.heads import find_heads
from leantrainer.head.scope import HeadFusion
from leantrainer.head.single_gradients import SingleGradients
from leantrainer.layers.fusion import LayerFusion
from leantrainer.ops.devices import dry_run
from leantrainer.paging.pager import weights_beyond
from leantrainer.report import Fallback, LeanReport
from leantrainer.safeguards.precision import widened_dtypes
from leantrainer.schedule.layers import Layer, Stack, find_layers
from leantrainer.schedule.offloading import Fetch, Offloader
from leantrainer.schedule.plan import EVERY_LAYER, Schedule, Sizes
from leantrainer.schedule.scheduler import Policy, Scheduler

Result = TypeVar("Result")

_HOST = torch.device("cpu")
_NOTHING = contextlib.nullcontext()
_ONE_DEVICE: Any = SimpleNamespace(n_gpu=1, distributed_state=None, fsdp=None, deepspeed=None)


class Setup(NamedTuple):
    lean: LeanConfig | None  # None for stock's Trainer
    gpu_arch: int | None  # None for a CPU
    autocast: torch.dtype | None = None
    has_single_gradients: bool = True  # as in our steps of library code
    has_user_code: bool = False  # around the model, so that its fused layers keep more
    is_short: bool = False  # of memory, so that even small layers are fused
    offloads_all: bool = False  # as the last resort does, and not only the layers' inputs


class _SilentReport(LeanReport):
    def add_fallback(self, fallback: Fallback) -> None:
        self.fallbacks[fallback] += 1


class _Nowhere:
    """A host that takes any tensor, and gives back one of its size."""

    def __init__(self, tensors: DatalessTensors, is_gpu: bool) -> None:
        self._tensors, self._is_gpu = tensors, is_gpu

    def put(self, raw: Tensor) -> Fetch:
        size = len(raw)
        if self._is_gpu:
            return lambda: torch.empty(size, dtype=torch.uint8)
        # A CPU reads it where it lies in the file, so it is made unseen by the tracker.
        return lambda: self._tensors.stand_in(torch.empty(size, dtype=torch.uint8, device="meta"))

    def close(self) -> None:
        """It holds nothing."""


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """A count repeats, and leaves a run's random numbers alone. Speech models draw from NumPy."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)


def _keep_every_layer(module: nn.Module) -> None:
    """LayerDrop skips layers at random, and sooner or later a step skips none."""
    for owner in (module, getattr(module, "config", None)):
        if getattr(owner, "layerdrop", 0):
            owner.layerdrop = 0.0  # type: ignore[union-attr]


class DryRun:
    """Owns a copy of a model without data. Each phase that it is taken through gives a Usage."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        if cause := unsupported_reason(Feature.COUNTING):
            raise ValueError(f"memory cannot be counted: {cause}")
        self._setup = setup
        self._tensors = DatalessTensors()
        self._tally = MemoryTracker()
        self.optimizer: torch.optim.Optimizer | None = None
        self.learners: list[Tensor] = []  # the weights that the last step gave a gradient
        self.report: LeanReport = _SilentReport()
        dtypes = {weight.dtype for weight in model.parameters()}
        is_mixed = setup.lean is not None and torch.float16 in dtypes
        self._autocast = setup.autocast or (torch.float16 if is_mixed else None)
        scales_loss = self._autocast == torch.float16 and (is_mixed or setup.gpu_arch is not None)
        widened = widened_dtypes(scales_loss) if setup.lean else ()
        self.model = dataless_copy(model, self._tensors, None, widened)
        self.had_hub_kernels = any(list(map(without_hub_kernels, self.model.modules())))
        if isinstance(config := getattr(self.model, "config", None), ModelConfig):
            set_cache_as_trainer_does(config)
        self.checkpoints_itself = False
        for module in self.model.modules():
            _keep_every_layer(module)
            if getattr(module, "gradient_checkpointing", None) is True:
                vars(module)["gradient_checkpointing"], self.checkpoints_itself = False, True
        self._layers = find_layers([self.model])
        modules = [layer.module for layer in self._layers]
        self._layer_fusion = LayerFusion(
            [self.model], modules, setup.gpu_arch, setup.has_user_code, {Lora.forward: True}
        )
        self.sizes: list[Sizes] = []  # of the last step's stacks of layers, if it had a schedule
        for head in find_heads(self.model):
            head.module.register_forward_pre_hook(self._on_head)
        self.repeats_layers = False  # whether a few layers may stand for all that are like them
        self._calls: list[Layer] = []  # with gradients, in the latest pass

    @property
    def is_gpu(self) -> bool:
        return self._setup.gpu_arch is not None

    def _on_head(self, head: nn.Module, inputs: tuple[Any, ...]) -> None:
        """All from here to the loss and back counts as logits."""
        tally = self._tally
        tally.part = "logits"
        if inputs and type(inputs[0]) is Tensor and inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: setattr(tally, "part", "activations"))

    def check_repeats(self, batch: Mapping[str, Any], evaluates: bool) -> None:
        """Lets a few layers stand for the rest, if that gives this batch the very same counts."""

        def counts() -> tuple[object, ...]:
            evaluation = self.evaluate(batch) if evaluates else None
            return evaluation, self.train(batch), len(self.learners)

        in_full, self.repeats_layers = counts(), True
        with contextlib.suppress(Exception):  # a layer may look for what an earlier one has left
            if not self._repeated(set(), 0).stand_ins or counts() == in_full:
                return
        self.repeats_layers = False
        self.train(batch)

    @functools.cached_property
    def _kinds(self) -> dict[Layer, Hashable]:
        numbers: dict[Hashable, int] = {}  # which are quicker to compare
        return {x: numbers.setdefault(kind_of(x.module), len(numbers)) for x in self._layers}

    def _repeated(self, paged: set[Tensor], recomputed: int) -> RepeatedLayers:
        stacks: dict[Stack, dict[nn.Module, Hashable]] = {}
        first_calls = set(self._calls[:recomputed])
        for layer in self._layers if self.repeats_layers else ():
            is_recomputed = recomputed == EVERY_LAYER or layer in first_calls
            are_paged = [weight in paged for weight in layer.module.parameters()] if paged else ()
            kind = self._kinds[layer], is_recomputed, *are_paged
            stacks.setdefault(layer.stack, {})[layer.module] = kind
        return RepeatedLayers(list(stacks.values()))

    def _shortened(self, count: Callable[[], Result]) -> Result:
        try:
            return count()
        except NotAlikeError:
            self.repeats_layers = False
        return count()

    @contextlib.contextmanager
    def _noting_calls(self) -> Iterator[None]:
        calls: list[Layer] = []

        def note(layer: Layer, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                calls.append(layer)
            return forward(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(ForwardOverride(layer.module, functools.partial(note, layer)))
            yield
        self._calls = calls

    @contextlib.contextmanager
    def _counting(self) -> Iterator[MemoryTracker]:
        tally = self._tally = MemoryTracker()
        tally.count_as("weights", (*self.model.parameters(), *self.model.buffers()))
        tally.count_as("gradients", (weight.grad for weight in self.model.parameters()))
        if self.optimizer:
            tally.count_as("optimizer", tree_leaves(list(self.optimizer.state.values())))
        self._tensors.on_result = tally.on_result
        arch = self._setup.gpu_arch
        gpu = GpuOps(arch, self._setup.lean is not None) if arch else _NOTHING
        with (
            _seeded(),
            torch.inference_mode(False),
            _HOST if torch.get_default_device() != _HOST else _NOTHING,
            # Inside any autocast, even this one, the step's own would not drop its cached casts.
            torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else _NOTHING,
            dry_run(arch),
            self._tensors,
            gpu,
        ):
            yield tally

    def _fused(self) -> contextlib.AbstractContextManager[None]:
        if self._setup.lean is None:
            return _NOTHING
        return HeadFusion(self._setup.lean, self.report, steady=True).around(
            self.model, _ONE_DEVICE
        )

    def _fused_layers(self) -> contextlib.AbstractContextManager[None]:
        if self._setup.lean is None or not self._setup.lean.fuse_layers:
            return _NOTHING
        return self._layer_fusion.around(0, self.report, self._setup.is_short)

    def _summing(self) -> contextlib.AbstractContextManager[Any]:
        if self._setup.lean is None or not self._setup.has_single_gradients:
            return _NOTHING
        return SingleGradients(self.model, self._setup.lean).summing()

    def _forward(self, batch: Mapping[str, Any]) -> Any:
        inputs = tree_map_only(Tensor, self._tensors.stand_in, dict(batch))
        self._tally.count_as("activations", tree_leaves(inputs))
        if self._autocast is None:
            return self.model(**inputs)
        with torch.autocast("cpu", self._autocast):
            return convert_to_fp32(self.model(**inputs))

    def _give_gradients(self) -> None:
        for weight in self.learners:
            weight.grad = self._tensors.stand_in(weight)

    @contextlib.contextmanager
    def _dropping_gradients(self, paged: list[Tensor]) -> Iterator[None]:
        """As paging does, once backward has finished each."""

        def drop(weight: Tensor) -> None:
            self._tally.count_as("gradients", [weight.grad])
            weight.grad = None

        with contextlib.ExitStack() as hooks:
            for weight in paged:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(drop))
            yield

    def train(
        self,
        batch: Mapping[str, Any],
        schedule: Schedule | None = None,
        accumulates: bool = False,
        gradient_room: int | None = None,
    ) -> Usage:
        """Forward and backward. `accumulates` says that an earlier pass has left gradients.

        Gradients beyond `gradient_room` are paged. An earlier `train` must have found the learners.
        """
        return self._shortened(lambda: self._train(batch, schedule, accumulates, gradient_room))

    def _train(
        self,
        batch: Mapping[str, Any],
        schedule: Schedule | None,
        accumulates: bool,
        gradient_room: int | None,
    ) -> Usage:
        self.model.train()
        self.model.zero_grad()
        if accumulates:
            self._give_gradients()
        sizes = {weight: weight.nbytes for weight in self.learners}
        paged = [] if gradient_room is None else weights_beyond(gradient_room, sizes)
        for weight in paged:
            weight.grad = None
        if self.checkpoints_itself and (schedule is None or self._setup.lean is None):
            schedule = Schedule(0, recomputed=EVERY_LAYER)
        least = schedule or Schedule(0)
        repeated = self._repeated(set(paged), least.recomputed)
        if least.recomputed < EVERY_LAYER:  # the scheduler sees only the calls that run
            unseen = sum(x.module in repeated.stand_ins for x in self._calls[: least.recomputed])
            least = least._replace(recomputed=least.recomputed - unseen)
        policy = Policy(least, is_tight=True, is_counted=True, gpu_arch=self._setup.gpu_arch)
        policy = policy._replace(offloads_all=self._setup.offloads_all)
        layers = self._layers if schedule else []
        store = _Nowhere(self._tensors, self.is_gpu)
        scheduler = Scheduler(layers, _HOST, Offloader(_HOST, lambda: store), policy)
        with (
            self._counting() as tally,
            torch.enable_grad(),
            self._fused_layers(),
            scheduler.around(),
            self._fused(),
            self._summing(),
            self._dropping_gradients(paged),
            repeated.around(tally),
            self._noting_calls(),
        ):
            loss = _loss_of(self._forward(batch))
            tally.in_backward = True
            # Given a tensor, backward would be handed to GpuOps, and recompute without it.
            root = torch.autograd.graph.get_gradient_edge(loss)
            torch.autograd.backward([root], [torch.ones_like(loss)])
        self.sizes = scheduler.sizes
        if not paged:
            twins = {
                weight: twin
                for layer, stand_in in repeated.stand_ins.items()
                for weight, twin in zip(layer.parameters(), stand_in.parameters(), strict=True)
            }
            self.learners = [w for w in self.model.parameters() if twins.get(w, w).grad is not None]
        tally.count_as("gradients", (weight.grad for weight in self.learners))
        return tally.usage()

    def optimize(self, make_optimizer: MakeOptimizer) -> Usage:
        """Must follow `train`. The optimizer's state then counts in every later phase."""
        self.optimizer = None
        self._give_gradients()
        with self._counting() as tally:
            tally.part = "optimizer"
            self.optimizer = make_optimizer(self.learners)
            if isinstance(self.optimizer, BitsAndBytesAdam):
                self.optimizer.widen_embeddings(self.model)
            self.optimizer.step()
        return tally.usage()

    def evaluate(self, batch: Mapping[str, Any]) -> tuple[Usage, int]:
        """One batch's usage, and the bytes of the outputs that Trainer would keep of it."""
        return self._shortened(lambda: self._evaluate(batch))

    def _evaluate(self, batch: Mapping[str, Any]) -> tuple[Usage, int]:
        self.model.eval()
        self.model.zero_grad()
        repeated = self._repeated(set(), 0)
        with self._counting() as tally, torch.no_grad(), self._fused(), repeated.around(tally):
            kept = _kept_bytes(self._forward(batch), self.model)
        return tally.usage(), kept


def _loss_of(outputs: Any) -> Tensor:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else tree_leaves(outputs)[0]
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise ValueError("the model returns no loss")
    if not loss.requires_grad:
        raise ValueError("the loss depends on no trainable weight")
    return loss


def _kept_bytes(outputs: Any, model: nn.Module) -> int:
    ignored = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", ())
    if isinstance(outputs, Mapping):
        outputs = [value for key, value in outputs.items() if key not in ignored]
    leaves = tree_leaves(outputs, is_leaf=is_cache)
    return sum(t.numel() * t.element_size() for t in leaves if isinstance(t, Tensor) and t.dim())

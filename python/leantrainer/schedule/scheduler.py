"""Stands in for each layer's `forward` during a step, and runs it as the room allows.

The model keeps its own loop, and the code around it sees one call on the whole batch.
"""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leantrainer.base.gauges import capacity_bytes, free_bytes
from leantrainer.base.oom import Attempt, is_out_of_memory
from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.snapshot import ModuleStates
from leantrainer.base.trees import NotJoinableError, flattened
from leantrainer.base.weight_edits import WeightEdits
from leantrainer.compat import hugging_face, pytorch
from leantrainer.schedule.activations import Activations, LayerWeights, has_storage
from leantrainer.schedule.coupling import from_same_buffers
from leantrainer.schedule.decoding import is_plain_decoding
from leantrainer.schedule.layer_calls import LayerCall
from leantrainer.schedule.layer_runs import Draws, LayerRun
from leantrainer.schedule.layers import Layer, Stack
from leantrainer.schedule.offloading import Offloader
from leantrainer.schedule.pieces import Cutter
from leantrainer.schedule.plan import Schedule, Sizes, choose
from leantrainer.schedule.reclaiming import Reclaimer
from leantrainer.schedule.samples import SampleChecks

# Of the device, where the user has asked for checkpointing. Their code may allocate outside torch.
_SPARE_SHARE, _SPARE_SHARE_FOR_USER = 0.2, 0.5
_OUTGROWN = 1.25  # a layer that saves this many times what was measured needs a new plan


class SmallerBatchError(Exception):
    """The first layer has shown that the step is best run again, in micro-batches of `rows`."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class Policy(NamedTuple):
    """What the step around the layers allows, and what is known of it."""

    least: Schedule  # the layers run at least this leanly
    is_tight: bool = False  # the step is not known to fit, so its layers are measured
    splits_loss: bool = False  # it can run again in micro-batches, which costs less
    is_counted: bool = False  # a dry run, which follows `least` and has no gauge to read
    gradient_bytes: int = 0  # that backward has still to allocate
    loss_bytes: Callable[[int], int] = lambda tokens: 0
    edits: WeightEdits | None = None  # given if the step holds the user's code
    page_more: Callable[[], bool] = lambda: False
    gpu_arch: int | None = None
    offloads_all: bool = True  # if `least` offloads, and not only the layers' inputs
    may_fail: bool = False  # it can run again, so a whole batch is worth a failed attempt


class _Pass(NamedTuple):
    """One pass through a stack, as far as the layer at `place`."""

    place: int
    sizes: Sizes
    plan: Schedule


class Scheduler:
    """Lives for one step."""

    def __init__(
        self, layers: list[Layer], device: torch.device, offloader: Offloader, policy: Policy
    ) -> None:
        self._layers, self._offloader, self.policy = layers, offloader, policy
        self.reclaimer = Reclaimer(device, offloader, policy.page_more)
        self.sizes: list[Sizes] = []  # of each pass through a stack
        self.tried: list[Schedule] = []
        self.why_whole: str | None = None
        self.has_other_masks = False  # of dropout, than the whole batch would have drawn
        self._taken = Schedule(policy.least.rows)
        self._checks = SampleChecks() if policy.edits else None
        self._calls = itertools.count()
        self._first_layers = weakref.WeakKeyDictionary[Activations, tuple[Sizes, int]]()  # and room
        self._passes: dict[tuple[Stack, torch.device], _Pass] = {}
        self._rows_by_draws: dict[Draws, tuple[int, bool]] = {}

    @property
    def taken(self) -> Schedule:
        recomputed, offloads = len(self.reclaimer.recomputed), self.reclaimer.has_offloaded
        return self._taken._replace(recomputed=recomputed, offloads=offloads)

    @contextlib.contextmanager
    def around(self, replicated: nn.Module | None = None) -> Iterator[None]:
        """`replicated` is the model, if DataParallel will run it in threads of its own."""
        policy = self.policy
        with contextlib.ExitStack() as stack:
            stack.callback(self._offloader.close)
            for layer in self._layers:
                wrapper = functools.partial(self._call, layer)
                stack.enter_context(ForwardOverride(layer.module, wrapper))
            if policy.is_tight and not (policy.splits_loss or policy.is_counted):
                stack.enter_context(self.reclaimer.active())
                if replicated is not None:
                    stack.enter_context(ForwardOverride(replicated, self._call_replica))
            if policy.edits:
                stack.enter_context(policy.edits.telling(self._before_edit))
            stack.callback(self.reclaimer.forget_graph)
            yield
        if self._checks:
            self._checks.raise_if_any_differed()

    def _call_replica(self, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.reclaimer.active():
            return forward(*args, **kwargs)

    def _before_edit(self, weight: Tensor) -> None:
        for activations in self.reclaimer.living():
            activations.before_edit(weight)

    def _call(
        self, layer: Layer, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(enumerate(args)) | kwargs
        key = next((key for key, value in arguments.items() if isinstance(value, Tensor)), None)
        if key is None or type(arguments[key]) is not Tensor or pytorch.in_func_transform():
            return forward(*args, **kwargs)
        if is_plain_decoding(layer, arguments[key]):
            with self.reclaimer.active(self.policy.is_tight and bool(self.reclaimer.living())):
                return forward(*args, **kwargs)
        recorded = hugging_face.recorded_outputs(layer.index_of(module).modules)
        call = LayerCall(forward, arguments, key, recorded)
        policy = self.policy
        if policy.splits_loss:
            return self._measure(layer, module, call)
        # Generation is many small operations, and mostly comes before there is anything to free.
        reclaims = policy.is_tight and (torch.is_grad_enabled() or bool(self.reclaimer.living()))
        with self.reclaimer.active(reclaims and not policy.is_counted):
            run = LayerRun(layer, module, call, self._rows_by_draws, not policy.is_counted)
            try:
                return self._run(run)
            finally:
                self.why_whole = run.why_whole or self.why_whole

    def _sizes(self, layer: Layer, call: LayerCall, parts: list[Activations]) -> Sizes:
        tokens = call.main.shape[:2].numel()
        return Sizes(
            rows=call.rows,
            layers=layer.stack.depth - layer.place,
            saved=sum(part.saved_bytes for part in parts),
            input=call.main.nbytes,
            loss=self.policy.loss_bytes(tokens),
            gradients=self.policy.gradient_bytes,
            tokens=tokens,
            largest=sum(part.largest_bytes for part in parts),
        )

    def _measure(self, layer: Layer, module: nn.Module, call: LayerCall) -> Any:
        """In a step that can be split at its loss, only the first layer is of interest."""
        if layer.place or not torch.is_grad_enabled() or pytorch.saved_tensor_hooks():
            return call.run()
        room = free_bytes(call.main.device) + call.main.nbytes
        output, (activations,) = self._attempt(layer, module, call, call.rows, True, False, None)
        self.sizes.append(sizes := self._sizes(layer, call, [activations]))
        # An encoder, or another group of lengths, shrinks with the micro-batch too.
        self._first_layers[activations] = sizes, room
        held = self.reclaimer.living(call.main.device)
        passes = [found for item in held if (found := self._first_layers.get(item))]
        saved = sum(item.layers * item.saved for item, _ in passes) // sizes.layers
        together = sizes._replace(rows=self.policy.least.rows, saved=saved)
        if (rows := choose(together, passes[0][1], True, False).rows) < together.rows:
            raise SmallerBatchError(rows)
        return output

    def _run(self, run: LayerRun) -> Any:
        layer, call = run.layer, run.call
        plan = self._plan_of(layer, run.device) if run.has_grad else None
        holds = run.has_grad and self.policy.is_tight and not run.is_in_checkpoint
        if holds and not (layer.is_known() and has_storage(call.main)):
            return self._run_once(call)
        run.take_at_most(self.policy.least.layer_rows)
        run.take_at_most(plan.layer_rows if plan else 0)
        if self.policy.least.cuts_length:
            run.cut_length(remembers=False)
        output, held = self._run_until_it_fits(run, holds)
        if held and not call.is_unchanged():
            layer.stack.edits_its_input = True
        elif held and (plan is None or self._has_outgrown_plan(run, held)):
            plan = self._choose(run, held)
            is_split = 0 < plan.layer_rows < run.rows
            if is_split:
                run.lower(plan.layer_rows)
            is_cut = plan.cuts_length and run.cut_length()
            if is_split or is_cut:  # backward would not fit. Later steps will know
                del output, held
                self._start_again(run)
                output, held = self._run_until_it_fits(run, holds=True)
            if is_cut:  # which has made a layer much smaller
                self.sizes.pop()
                plan = self._choose(run, held)
        run.finish()
        if run.layer_rows:
            self._taken = self._taken.merged(self._taken._replace(layer_rows=run.rows))
        if run.has_cut:
            self._taken = self._taken._replace(cuts_length=True)
        self.has_other_masks |= bool(run.layer_rows or run.has_cut) and run.has_drawn
        if plan and held:
            self._keep_what_fits(layer, held, plan)
        return output

    def _run_until_it_fits(self, run: LayerRun, holds: bool) -> tuple[Any, list[Activations]]:
        """The one retry within a layer: holding less, and then with fewer rows at a time."""
        has_failed = drops = False

        def can_retry() -> bool:
            is_spent = run.rows == 1 and run.cuts_length and (has_failed or not run.has_grad)
            return not is_spent and run.is_repeatable

        while True:
            try:
                reclaiming = self.reclaimer.active() if has_failed else contextlib.nullcontext()
                with Attempt(lambda: run.device, can_retry) as attempt, reclaiming:
                    cutter = self._cutter(run.layer) if run.cuts_length else None
                    layer, module, call = run.layer, run.module, run.call
                    result = self._attempt(layer, module, call, run.rows, holds, drops, cutter)
                    run.has_cut = cutter is not None and cutter.has_cut
                    return result
            except NotJoinableError:
                self._start_again(run)
                run.keep_whole("a layer gives outputs that only the whole batch can give")
                continue
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    self._note_failure(run, drops)
                raise
            self._note_failure(run, drops)
            self._start_again(run)
            failure = attempt.finish()
            if run.has_grad and not has_failed:
                holds = drops = True
                self.reclaimer.drop(run.device, math.inf)
            elif run.rows > 1 and run.can_split():
                run.lower((run.rows + 1) // 2)
                drops = False
            elif not run.cut_length():
                raise failure.cause
            has_failed = True

    def _cutter(self, layer: Layer) -> Cutter:
        return Cutter(layer.stack.is_token_wise, self.policy.gpu_arch)

    def _start_again(self, run: LayerRun) -> None:
        self.reclaimer.latest_root = None  # it would keep the earlier run's activations
        run.start_again()

    def _note_failure(self, run: LayerRun, drops: bool) -> None:
        attempted = Schedule(self.policy.least.rows, run.layer_rows, int(drops))
        self.tried.append(attempted.merged(self.taken))

    def _run_once(self, call: LayerCall) -> Any:
        """A layer of the user's. What it saves can still be found in the graph, and offloaded."""
        output = call.run()
        self.reclaimer.roots += [x.grad_fn for x in flattened(output) if type(x) is Tensor]
        return output

    def _attempt(
        self,
        layer: Layer,
        module: nn.Module,
        call: LayerCall,
        rows: int,
        holds: bool,
        drops: bool,
        cutter: Cutter | None,
    ) -> tuple[Any, list[Activations]]:
        if cutter:
            call = call.around_forward(functools.partial(cutter.call_layer, module))
        if not holds and rows == call.rows:
            return call.run(), []
        held: list[Activations] = []
        least, edits = self.policy.least, self.policy.edits
        if holds:
            number = next(self._calls)
            states = ModuleStates(layer.index_of(module))
            # On the host, NumPy can make an alias at any time.
            is_exposed = edits is not None and (edits.may_have_aliases or call.main.is_cpu)
            weights = LayerWeights(module, is_exposed)
            plan = self._plan_of(layer, call.main.device, advances=False)
            drops |= number < least.recomputed or (
                plan is not None and layer.place < plan.recomputed
            )
            if cutter:
                cutter.track = functools.partial(
                    Activations,
                    number,
                    weights=weights,
                    offloader=self._offloader,
                    checks=self._checks,
                )
                drops = True

        def run(part: LayerCall) -> Any:
            if not holds:
                return part.run()
            activations = Activations(number, part, states, weights, self._offloader, self._checks)
            held.append(activations)
            activations.is_checkpointed = layer.is_checkpointed
            activations.drops = drops
            activations.offloads = least.offloads and self.policy.offloads_all
            self.reclaimer.add(activations)
            output = activations.run(part)
            activations.saved_bytes += cutter.piece_bytes if cutter else 0
            if edits:
                self.reclaimer.protect(activations)
            return output

        def run_each(parts: list[LayerCall]) -> Iterator[Any]:
            return map(
                run, from_same_buffers(layer.index_of(module).buffers, parts, NotJoinableError)
            )

        # The user may ask for the gradient at an attention map, and a joined one would have none.
        joins_inner = edits is None
        output = call.run_in_parts(rows, run_each, joins_inner) if rows < call.rows else run(call)
        if held and drops:
            self.reclaimer.recomputed.add(number)
        return output, held

    def _plan_of(
        self, layer: Layer, device: torch.device, advances: bool = True
    ) -> Schedule | None:
        """That of the pass which this call belongs to. None if the call begins a pass."""
        latest = self._passes.pop((layer.stack, device), None)
        if latest is None or (advances and layer.place <= latest.place):
            return None
        self._passes[layer.stack, device] = latest._replace(place=layer.place)
        return latest.plan

    def _has_outgrown_plan(self, run: LayerRun, held: list[Activations]) -> bool:
        """As the first trained layer does after frozen ones. It then stands for the rest."""
        planned = self._passes[run.layer.stack, run.device].sizes
        if has_outgrown := sum(part.saved_bytes for part in held) > _OUTGROWN * planned.saved:
            remaining = run.layer.stack.depth - run.layer.place
            earlier = planned._replace(layers=planned.layers - remaining)
            with contextlib.suppress(ValueError):  # DataParallel's threads share the list
                self.sizes[self.sizes.index(planned)] = earlier
        return has_outgrown

    def _choose(self, run: LayerRun, held: list[Activations]) -> Schedule:
        layer, call, device = run.layer, run.call, run.device
        self.sizes.append(sizes := self._sizes(layer, call, held))
        plan = Schedule(call.rows)
        if not self.policy.is_counted:
            room = free_bytes(device) + self.reclaimer.droppable_bytes(device)
            # A first try counts on less: parts also make paged gradients take twice the room.
            expected = sizes._replace(largest=0) if self.policy.may_fail else sizes
            plan = choose(expected, room, False, True)
            if self.policy.may_fail and sizes.saved + sizes.largest <= room and run.has_drawn:
                plan = choose(sizes, room, False, False)._replace(cuts_length=False)
            elif plan.layer_rows and not run.can_split():
                plan = choose(sizes, room, False, False)
            if layer.is_checkpointed:
                cautious = choose(sizes, room - self._spare(device), False, False)
                plan = plan._replace(recomputed=max(plan.recomputed, cautious.recomputed))
        plan = plan._replace(recomputed=plan.recomputed and layer.place + plan.recomputed)
        self._passes[layer.stack, device] = _Pass(layer.place, sizes, plan)
        return plan

    def _spare(self, device: torch.device) -> int:
        share = _SPARE_SHARE_FOR_USER if self.policy.edits else _SPARE_SHARE
        return int(share * capacity_bytes(device))

    def _keep_what_fits(self, layer: Layer, held: list[Activations], plan: Schedule) -> None:
        device, reclaimer, policy = held[0].device, self.reclaimer, self.policy
        for activations in held:
            if layer.place < plan.recomputed and activations.drop():
                reclaimer.recomputed.add(activations.call_number)
            if (plan.offloads or policy.least.offloads) and activations.offload_input():
                reclaimer.has_offloaded = True
        if policy.least.offloads and not policy.is_counted:
            reclaimer.offload(device, math.inf, [])
        if not policy.is_counted:
            # Not all that allocates is an operation, and a CPU without a limit never refuses.
            margin = max(item.saved_bytes for item in held) // 4
            margin = max(margin, self._spare(device)) if layer.is_checkpointed else margin
            reclaimer.drop(device, margin - free_bytes(device))


def is_scheduled(module: nn.Module) -> bool:
    """A second scheduler would take the place of the first."""
    forward = vars(module).get(hugging_face.forward_slot(module))
    while isinstance(forward, ForwardOverride):
        method = getattr(forward.wrapper, "func", None)
        if isinstance(getattr(method, "__self__", None), Scheduler):
            return True
        forward = forward.previous
    return False

"""Stands between a model's bodies and the code around them, for the length of a step.

The user's code sees one call on the whole batch. Inside it the body skips its padding, and if
memory runs out it runs again more leanly. So any loss is exact, and nothing of the user's repeats.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from leantrainer.base.overrides import ForwardOverride, wrapped_backward
from leantrainer.base.snapshot import Autocast, ModuleStates, Weights
from leantrainer.fusion.joining import gathering_lazily
from leantrainer.fusion.padded import PaddingNeededError, UnseenReads
from leantrainer.recovery.body_retry import BodyRetries, NeedsWholeError
from leantrainer.recovery.undoing import Witness
from leantrainer.techniques.bodies import Body, find_bodies
from leantrainer.techniques.body_calls import BodyCall, NotJoinableError, Part, flattened
from leantrainer.techniques.body_pieces import BodyRun
from leantrainer.techniques.offloading import Offloader
from leantrainer.techniques.plan import Plan
from leantrainer.techniques.regrouping import Groups, Regrouping


class Surroundings(NamedTuple):
    """What the seam has to know of the step around it."""

    recovers: bool  # False where the whole step can simply be split
    witness: Witness | None = None  # of the user's code
    head_bytes: Callable[[int], int] | None = None  # by tokens. Given if a retry is best avoided
    keeps_outputs: bool = False

    @property
    def has_user_code(self) -> bool:
        return self.witness is not None

    @property
    def is_wary(self) -> bool:
        """Whether a step is watched before any padding is skipped."""
        return self.has_user_code or self.head_bytes is not None


class Seam:
    """Knows one model's bodies for one run or one evaluation, and is on them only in a step."""

    def __init__(
        self, model: nn.Module, offloader: Offloader, regrouping: Regrouping | None
    ) -> None:
        self.bodies = [Body(module) for module in find_bodies(model)]
        self.retries = BodyRetries()
        self._offloader, self.regrouping = offloader, regrouping
        self._gathers = regrouping is not None and torch.cuda.device_count() > 1
        self._step = Surroundings(recovers=False)
        self._unseen_reads = UnseenReads(regrouping.note_export if regrouping else lambda: None)
        self._is_watching = False

    @contextlib.contextmanager
    def around(self, step: Surroundings, batch: Any, accelerator: Any) -> Iterator[None]:
        self._step = step
        self.retries.begin_step()
        with contextlib.ExitStack() as stack:
            for body in self.bodies:  # kept from step to step, they would make a cycle
                stack.enter_context(
                    ForwardOverride(body.module, functools.partial(self._call, body))
                )
            if self._gathers:  # DataParallel's own gather would not see skipped padding
                stack.enter_context(gathering_lazily())
            if self.regrouping:
                stack.callback(self.regrouping.abandon_step)
                is_padded = self.regrouping.is_skipping or self.regrouping.should_watch(batch)
                self._is_watching = step.is_wary and is_padded and self.regrouping.can_watch()
            if self._is_watching:
                stack.enter_context(self._unseen_reads)
                stack.enter_context(wrapped_backward(accelerator, self._backward))
            with self.retries.checking_outputs():
                yield
            if self.regrouping:
                self.regrouping.end_step(step.keeps_outputs)

    def avoid(self, error: PaddingNeededError | NeedsWholeError) -> None:
        """Gives up the saving that the user's code has turned out not to allow."""
        if isinstance(error, NeedsWholeError):
            self.retries.stop_splitting()
        elif self.regrouping:
            self.regrouping.give_up()

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        with self._unseen_reads.paused():
            return backward(*args, **kwargs)

    def _call(
        self, body: Body, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._unseen_reads.paused() if self._is_watching else contextlib.nullcontext():
            return self._call_body(body, module, forward, args, kwargs)

    def _call_body(
        self, body: Body, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> Any:
        regrouping, step = self.regrouping, self._step
        arguments = dict(zip(body.argument_names, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            return forward(*args, **kwargs)
        mask = None
        if regrouping:
            arguments = regrouping.without_gaps(body, module, forward, arguments)
            mask = regrouping.mask_with_padding(arguments)
        if mask is None and not step.recovers:
            return forward(**arguments)
        with body.alone(module):
            run = BodyRun(body, module, forward, BodyCall(arguments), self._offloader)
            groups = (
                regrouping.groups_for(body, module, forward, run.call)
                if regrouping and mask is not None
                else None
            )
            if regrouping is None or mask is None or groups is None:
                return self._run(run, None)
            # The user's loss may reach the padding in ways that only its gradient shows.
            is_watched = step.is_wary and not regrouping.has_watched
            if step.is_wary and not self._is_watching:
                regrouping.missed_a_chance = True
                return self._run(run, None)
            compute = None if is_watched else self._in_full_later(run)
            try:
                output = self._run(run, None if is_watched else groups)
            except NotJoinableError:
                return self._run(run, None)
            if len(flattened(output)) != len(groups.token_axes):  # it is not what was probed
                regrouping.give_up()
                return output if is_watched else self._run(run, None)
            regrouping.mark(output, mask, groups, compute, step.is_wary)
            return output

    def _run(self, run: BodyRun, groups: Groups | None) -> Any:
        step, call = self._step, run.call
        if not step.recovers:
            return run.run(Plan(max(call.rows, 1)), groups, False, contextlib.nullcontext)
        tokens = call.main.shape[:2].numel() if call.is_text else 0
        head_bytes = step.head_bytes(tokens) if step.head_bytes else None
        return self.retries.run(run, groups, step.has_user_code, head_bytes)

    def _in_full_later(self, run: BodyRun) -> Callable[[], Any]:
        """The same call with its padding, for when something turns out to read that."""
        body, module, call = run.body, run.module, run.call
        has_grad, autocast = torch.is_grad_enabled(), Autocast()
        witness, weights = self._step.witness, None
        states = ModuleStates(module) if witness or body.stateful_buffers(module) else None
        if witness:
            weights = Weights(body.module, witness.has_reached_a_weight)
            call = BodyCall(call.cut(Part(list(range(call.rows)))))

        def compute() -> Any:
            if witness and weights and (witness.reached or weights.have_changed()):
                raise PaddingNeededError(
                    "the loss reads the padding after changing a weight or `.data`"
                )
            with (
                body.alone(module),
                torch.set_grad_enabled(has_grad),
                autocast.replayed(),
                states.applied() if states else contextlib.nullcontext(),
            ):
                return self._run(BodyRun(body, module, run.forward, call, self._offloader), None)

        return compute

"""Takes one call of a body from plan to plan until it fits. Its caller never sees a failure."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import Attempt, is_out_of_memory
from leantrainer.base.snapshot import Buffers, RandomState
from leantrainer.compat.pytorch import gradient_hooks, subclasses_off, version_of
from leantrainer.fusion.padded import Padded
from leantrainer.planning.planner import Planner
from leantrainer.recovery.headroom import Headroom
from leantrainer.techniques.bodies import Body
from leantrainer.techniques.body_calls import NotJoinableError, flattened
from leantrainer.techniques.body_pieces import BodyRun
from leantrainer.techniques.coupling import why_rows_are_coupled
from leantrainer.techniques.plan import Plan
from leantrainer.techniques.probes import DiffersError, Probe
from leantrainer.techniques.regrouping import Groups

_SIDE_BY_SIDE = "your code takes the gradient at an output of the model that feeds another"


class NeedsWholeError(RuntimeError):
    """Outputs that were joined from pieces lie side by side in the graph, not one after another."""


class _Choice(NamedTuple):
    plan: Plan
    rows: int
    row_size: float
    planner: Planner
    body: Body
    is_leanest: bool

    def describe(self) -> str:
        return self.plan.describe(self.rows, " inside the model")


class BodyRetries:
    """Knows what has failed in a model's bodies over one run, and what they chose in this step."""

    def __init__(self) -> None:
        self._planners: dict[tuple[Body, bool], Planner] = {}
        self._why_whole: dict[Any, str | None] = {}  # by the kind of call
        self._headroom = Headroom()
        self._joined: list[torch.Tensor] = []
        self._chosen: list[_Choice] = []
        self._rows_by_draws: dict[tuple[Body, bytes], int] = {}
        self.tried: list[str] = []  # the plans that have failed since this was emptied

    def begin_step(self) -> None:
        self._chosen, self._rows_by_draws = [], {}

    @contextlib.contextmanager
    def checking_outputs(self) -> Iterator[None]:
        """Around a step. Raises NeedsWholeError if a joined output was asked for its gradient."""
        error = NeedsWholeError(
            f"The batch does not fit whole, and {_SIDE_BY_SIDE}. Lower the batch size"
        )
        try:
            yield
        except RuntimeError as cause:
            if self._joined and "not have been used in the graph" in str(cause):
                raise error from cause
            raise
        else:
            with subclasses_off():
                hooks = [hook for tensor in self._joined for hook in gradient_hooks(tensor)]
                is_retained = any(tensor.retains_grad for tensor in self._joined)
            # The watch on skipped padding has hooks too.
            if is_retained or any(
                getattr(hook, "__module__", "") != Padded.__module__ for hook in hooks
            ):
                raise error
        finally:
            self._joined = []
            del error

    def stop_splitting(self) -> None:
        self._why_whole[None] = _SIDE_BY_SIDE
        self.tried += [choice.describe() for choice in self._chosen]

    @property
    def why_whole(self) -> str | None:
        return next(filter(None, self._why_whole.values()), None)

    def leanest_choice(self) -> str | None:
        lean = [choice for choice in self._chosen if choice.plan != Plan(choice.rows)]
        return min(lean, key=lambda choice: choice.plan.rows).describe() if lean else None

    def take_leaner_plans(self) -> bool:
        """After a failure outside the bodies, whose activations may have left it too little."""
        heavy = [
            choice
            for choice in self._chosen
            if choice.planner.has_backward and choice.body.is_known() and not choice.is_leanest
            if not choice.planner.rules_out(choice.plan, choice.row_size)
        ]
        for choice in heavy:
            self._reject(choice)
        return bool(heavy)

    def _reject(self, choice: _Choice) -> None:
        choice.planner.remember(choice.plan, choice.row_size)
        self.tried.append(choice.describe())

    def _splits(self, run: BodyRun) -> bool:
        body, call = run.body, run.call
        if call.rows < 2 or None in self._why_whole:
            return False
        if reason := why_rows_are_coupled(body.module, call.main.shape[1] if call.is_text else 0):
            self._why_whole[body] = reason
            return False
        if run.kind not in self._why_whole:
            try:
                Probe(body, run.module, run.forward, call).check_rows()
                self._why_whole[run.kind] = None
            except (DiffersError, NotJoinableError):
                self._why_whole[run.kind] = "the model's result for a row depends on the others"
            except Exception as error:
                if is_out_of_memory(error):
                    return call.is_text  # the sweep of models has checked those
                self._why_whole[run.kind] = f"trying the model on fewer rows raised {error!r}"
        return self._why_whole[run.kind] is None

    def _plans(self, run: BodyRun, planner: Planner, fixed_rows: int | None) -> list[Plan]:
        body, rows = run.body, max(run.call.rows, 1)
        if not (run.call.can_run_again and body.is_known()):
            return [Plan(rows)]
        if fixed_rows is not None:
            return planner.plans(fixed_rows, splits=False)
        # The pieces' gradients all wait for the last piece, which checkpointing avoids.
        is_heavy = planner.has_backward and 2 * body.trained_bytes() > free_bytes(
            body.device(run.call)
        )
        shows_layers = any(
            run.call.arguments.get(f"output_{name}") for name in ("hidden_states", "attentions")
        )
        return planner.plans(rows, self._splits(run), splits_last=is_heavy or shows_layers)

    def run(
        self, run: BodyRun, groups: Groups | None, guards_weights: bool, head_bytes: int | None
    ) -> Any:
        """With `head_bytes`, a whole batch must leave that much, and room for its backward."""
        body, call, has_grad = run.body, run.call, torch.is_grad_enabled()
        rows, devices = max(call.rows, 1), body.devices(run.module, call)
        planner = self._planners.setdefault((body, has_grad), Planner(has_grad))
        longest = groups.parts[0].length if groups else None
        row_size = call.size / rows * (longest / call.main.shape[1] if longest else 1)
        random, buffers = RandomState(devices), Buffers(body.stateful_buffers(run.module))
        inputs = [tensor for _, tensor in call.tensors if not tensor.is_inference()]
        versions = list(map(version_of, inputs))
        # Gradient caching replays the random streams, and needs the same dropout from them.
        draws = (body, random.torch_streams())
        fixed_rows = self._rows_by_draws.get(draws)
        plans = functools.cache(lambda: self._plans(run, planner, fixed_rows))
        tried: list[Plan] = []
        plan = Plan(rows)

        def can_go_on() -> bool:
            is_futile = run.is_joining and not has_grad
            return (
                not is_futile and plan != plans()[-1] and versions == list(map(version_of, inputs))
            )

        def leaving_room(head_bytes: int | None = None) -> Any:
            return self._headroom.checked(body, call, head_bytes, can_go_on)

        while True:
            if planner.has_failed or fixed_rows:
                plan = planner.first_hopeful(plans(), row_size, tried)
            is_lean = plan != Plan(rows)
            is_leanest = plan == plans()[-1] if is_lean else not call.can_run_again
            choice = _Choice(plan, rows, row_size, planner, body, is_leanest)
            is_guarded = is_lean and has_grad and guards_weights
            is_checked = has_grad and plan.rows == rows and head_bytes is not None
            try:
                with Attempt(lambda: body.device(call), can_go_on) as attempt:
                    with leaving_room(head_bytes) if is_checked else contextlib.nullcontext():
                        output = run.run(plan, groups, is_guarded, leaving_room)
                    break
            except NotJoinableError:
                if plan.rows == rows:
                    raise
                self._why_whole[run.kind] = "the model's outputs for pieces cannot be joined"
            except (RuntimeError, MemoryError) as error:
                self.tried += [choice.describe()] * (is_lean and is_out_of_memory(error))
                raise
            output = None
            if attempt.finish():
                self._reject(choice)
                tried.append(plan)
            plans.cache_clear()
            random.restore()
            buffers.restore()
            run.rewind_caches()
        self._chosen.append(choice)
        if guards_weights and plan.rows < rows:
            outputs = {
                id(leaf): leaf
                for leaf in flattened(output)
                if getattr(leaf, "requires_grad", False)
            }
            self._joined += outputs.values() if len(outputs) > 1 else ()
        if (
            run.module.training
            and not has_grad
            and RandomState(devices).torch_streams() != draws[1]
        ):
            self._rows_by_draws[draws] = plan.rows
        return output

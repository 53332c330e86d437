"""Runs one call of a body by a plan: in pieces, with its layers checkpointed, or offloaded."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from leantrainer.base.snapshot import ModuleStates, Weights
from leantrainer.compat.hugging_face import is_cache
from leantrainer.techniques.bodies import Body, without_reentrant_checkpoints
from leantrainer.techniques.body_calls import (
    BodyCall,
    NotJoinableError,
    Part,
    as_it_is_now,
    combined,
    is_array,
    join,
)
from leantrainer.techniques.checkpointing import Recomputation, checkpointed
from leantrainer.techniques.coupling import from_same_buffers
from leantrainer.techniques.offloading import Offloader
from leantrainer.techniques.plan import Plan
from leantrainer.techniques.regrouping import Groups


class BodyRun:
    """One call of a body or of its replica. It can be tried with one plan after another."""

    def __init__(
        self,
        body: Body,
        module: nn.Module,
        forward: Callable[..., Any],
        call: BodyCall,
        offloader: Offloader,
    ) -> None:
        self.body, self.module, self.forward, self.call = body, module, forward, call
        self._offloader = offloader
        self._caches = as_it_is_now(call.caches) if call.can_run_again else {}
        self.is_joining = False

    @property
    def kind(self) -> tuple[Any, ...]:
        """What a probe's finding holds for."""
        return self.body, self.module.training, self.call.kind

    def rewind_caches(self) -> None:
        self._update_caches(as_it_is_now(self._caches))

    def _update_caches(self, contents: dict[str, Any]) -> None:
        for name, cache in contents.items():
            vars(self.call.caches[name]).update(vars(cache))

    def run(
        self,
        plan: Plan,
        groups: Groups | None,
        guards_weights: bool,
        holding: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Any:
        """`holding` goes around the first piece's pass."""
        checks: list[Weights] = []  # once, before the first part is computed again
        output = self._run(plan, groups, checks, holding)
        if guards_weights:  # only now, since an embedding with max_norm edits its own
            checks.append(Weights(self.body.module, True))
        return output

    def _run(
        self,
        plan: Plan,
        groups: Groups | None,
        checks: list[Weights],
        holding: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Any:
        call, self.is_joining = self.call, False

        @contextlib.contextmanager
        def as_it_was(states: ModuleStates | None = None) -> Iterator[None]:
            with (
                self.body.alone(self.module),
                states.applied() if states else contextlib.nullcontext(),
            ):
                if checks and checks.pop().have_changed():
                    raise RuntimeError(
                        "the model's weights were changed between its forward pass and backward, "
                        "which has to repeat it. Change them at another time, or lower the batch"
                    )
                yield

        with contextlib.ExitStack() as stack:
            if plan.checkpoints:
                stack.enter_context(checkpointed(self.module, as_it_was))
            if plan.offloads:
                stack.enter_context(self._offloader.always())
            if groups is None and plan.rows >= call.rows:
                return self.forward(**call.arguments)
            stack.enter_context(without_reentrant_checkpoints(self.module))
            parts = [
                Part(group.rows[start : start + plan.rows], group.length)
                for group in (groups.parts if groups else [Part(list(range(call.rows)))])
                for start in range(0, len(group.rows), plan.rows)
            ]
            buffers = self.body.stateful_buffers(self.module)
            in_turn = from_same_buffers(buffers, parts, NotJoinableError)
            if torch.is_grad_enabled() and plan.rows < call.rows and not plan.offloads:
                context = functools.partial(as_it_was, ModuleStates(self.module))
                results = [
                    self._recomputed(part, context, holding if part is parts[0] else None)
                    for part in in_turn
                ]
            else:
                results = [
                    _call_on(self.forward, list(call.caches), call.cut(part)) for part in in_turn
                ]
        self.is_joining = True
        length = call.main.shape[1] if groups else 0
        output, caches = join(results, parts, groups.token_axes if groups else (), length)
        self._update_caches(caches)
        return self._with_given_cache(output)

    def _recomputed(self, part: Part, as_it_was: Any, holding: Any) -> Any:
        # The graph keeps this function, so it holds no more than this part's own inputs.
        function = functools.partial(
            _call_on, self.forward, list(self.call.caches), self.call.cut(part)
        )
        devices = self.body.devices(self.module, self.call)
        recomputation = Recomputation(function, devices, as_it_was, self._offloader.send_away)
        with holding() if holding else contextlib.nullcontext():
            result = recomputation.run(holds=holding is not None)
        recomputation.drop()
        return result

    def _with_given_cache(self, output: Any) -> Any:
        """A body returns the very cache that it was given."""
        for cache in self.call.caches.values():
            if not isinstance(output, Mapping):
                return type(output)(cache if is_cache(item) else item for item in output)
            for key in [key for key, value in output.items() if is_cache(value)]:
                output[key] = cache  # type: ignore[index]
        return output


def _call_on(forward: Any, cache_names: list[str], pristine: dict[str, Any]) -> Any:
    """The output, and the caches as the call leaves them."""
    arguments = combined(lambda leaf: leaf.clone() if is_array(leaf) else leaf, pristine)
    return forward(**arguments), {name: arguments[name] for name in cache_names}

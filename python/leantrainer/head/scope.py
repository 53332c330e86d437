"""Fuses a model's heads for the length of a step or an evaluation, and then leaves no trace."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainingArguments

from leantrainer.base import data_watch
from leantrainer.base.overrides import ForwardOverride
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.compat.sharding import sharding_of, unsupported_sharding
from leantrainer.config import LeanConfig
from leantrainer.head.head_call import Head, HeadCall, Lookahead, call_site, is_generating
from leantrainer.head.heads import (
    Candidate,
    adapter_heads,
    compile_for_heads,
    find_heads,
    is_renormalized,
)
from leantrainer.head.joining import gathering_lazily
from leantrainer.head.lazy import make_real
from leantrainer.head.lazy_forward import LazyForward, is_fusable, is_held, settle
from leantrainer.head.trl_losses import taking_over
from leantrainer.ops.held_weights import check_edits, guarded, preserve_weights
from leantrainer.report import Fallback, LeanReport

# After its logits were made real in this many steps running, an auxiliary head is not copied.
_WASTED_COPIES = 3
_NO_MEMORY = "Cannot access data pointer of Tensor (e.g."  # torch's words, which blame tracing


def _tell_of_step(fusion: "weakref.ref[HeadFusion]", optimizer: Optimizer, *_: Any) -> None:
    if (alive := fusion()) is not None:
        alive.on_optimizer_step(optimizer)


def _modules_around(head: nn.Module, model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if head in module.modules()]


class HeadFusion:
    """Knows one model's heads from `prepare` to `forget`. They are lazy from `open` to `close`."""

    def __init__(
        self,
        config: LeanConfig,
        report: LeanReport,
        lookahead: Lookahead | None = None,
        steady: bool = False,
    ) -> None:
        """An evaluation has a `lookahead`. `steady` says that no code will swap the weights."""
        self._lookahead = lookahead
        self.is_steady = steady
        self._is_prepared = self._gathers = self._takes_over = False
        self._reason: str | None = None
        self._config = config
        self._report = report
        self._heads: list[Head] = []
        self._forwards: dict[str, ForwardOverride] = {}
        self._attachments = contextlib.ExitStack()
        self._sources: weakref.WeakSet[HeadCall] = weakref.WeakSet()
        # A guessed head is on trial until it is fused, or another runs after it was made real.
        self._on_trial: dict[str, list[Fallback]] = {}
        self._declared: set[str] = set()
        self._called: set[str] = set()
        self._inner_layers: set[str] = set()
        self._auxiliaries: set[str] = set()
        self._needed_real: set[str] = set()  # auxiliaries whose copied weight was a waste
        self._wasted: dict[str, int] = {}  # in how many steps running
        self._reports_before = 0
        self._thread = 0  # that of the open step
        self._stop_listening: Callable[[], Any] = lambda: None
        self.is_open = False

    def constructing(self, model: Any, args: Any) -> contextlib.AbstractContextManager[None]:
        """Goes around a trainer's construction, in which TRL may score a whole data set."""
        if self._config.fuse_head and isinstance(args, TrainingArguments):
            if isinstance(model, nn.Module):
                compile_for_heads(model, args.device, self._config.scratch_bytes)
            if not (is_compiled(model, args) or unsupported_reason(Feature.FUSION)):
                return taking_over(self._config.scratch_bytes, self._report)
        return contextlib.nullcontext()

    def prepare(
        self,
        model: nn.Module,
        args: TrainingArguments,
        callbacks: Iterable[Any] = (),
        auxiliaries: Callable[[], list[Candidate]] = list,
    ) -> None:
        """Finds the heads, unless one of the `callbacks` has a fusion that takes precedence."""
        self.forget()
        self._is_prepared = True
        others = (getattr(callback, "fusion", None) for callback in callbacks)
        if not self._config.fuse_head or any(isinstance(other, HeadFusion) for other in others):
            return
        is_sharded = sharding_of(model, args) is not None
        if sharding := unsupported_sharding(model, args):
            cause: str | None = f"{sharding} shards its weight"
        else:
            unknown_replicas = unsupported_reason(Feature.REPLICAS)
            self._gathers = torch.cuda.device_count() > 1 and not unknown_replicas
            cause = unsupported_reason(Feature.FUSION) or (
                unknown_replicas if args.n_gpu > 1 else None
            )
        candidates = [] if cause else find_heads(model)
        if not candidates:
            reason = cause or "the model has no nn.Linear"
            self._report.add_fallback(Fallback("the head", reason, has_cure=cause is not None))
        for head in [*candidates, *adapter_heads(model, candidates)]:
            if is_renormalized(model, head.module):
                reason = "an embedding with max_norm rewrites its weight in each pass"
                self._report.add_fallback(Fallback(head.name, reason, "forward", has_cure=False))
            elif is_fusable(head.module):
                around = _modules_around(head.module, model) if is_sharded else []
                self._add_head(head.name, head.module, around)
                if head.is_declared:
                    self._declared.add(head.name)
                else:
                    self._on_trial[head.name] = []
            elif head.is_declared or len(candidates) == 1:
                reason = f"this {type(head.module).__name__} has a forward of its own"
                self._report.add_fallback(Fallback(head.name, reason, "forward", "", head.is_wide))
        if self._heads:
            # Fused optimizers change weights without bumping their version.
            hook = register_optimizer_step_pre_hook(
                functools.partial(_tell_of_step, weakref.ref(self))
            )
            self._stop_listening = weakref.finalize(self, hook.remove)
        if is_compiled(model, args):  # which would compile again for each stand-in
            return
        self._takes_over, self._reason = True, cause
        if self._heads:
            data_watch.listen(self)
            for name, module, _ in auxiliaries():
                if is_fusable(module) and name not in self._forwards:
                    self._auxiliaries.add(name)
                    self._add_head(name, module, [module] if is_sharded else [])

    def _add_head(self, name: str, module: nn.Linear, sharded_in: list[nn.Module]) -> None:
        is_auxiliary = name in self._auxiliaries
        head = Head(
            name,
            self._config.scratch_bytes,
            self._report,
            self._on_fallback,
            self._on_call,
            type(module.weight) is nn.Parameter,
            self.is_steady,
            module.out_features > module.in_features,
            None if is_auxiliary else self._lookahead,
        )
        forward = LazyForward(head, module, is_auxiliary, sharded_in)
        self._forwards[name] = ForwardOverride(module, forward)
        self._heads.append(head)

    @property
    def _is_in_own_step(self) -> bool:
        return self.is_open and self._thread == threading.get_ident()

    def on_data(self, tensor: torch.Tensor) -> None:
        """Lazy logits must be computed before their weights or their input can change."""
        if not self._is_in_own_step:
            return
        preserve_weights([tensor])
        reached = set()
        for head in self._heads if isinstance(tensor, nn.Parameter) else ():
            module = self._forwards[head.name].module if head.name in self._forwards else None
            if module is not None and (tensor is module.weight or tensor is module.bias):
                head.was_reached = True
                reached.add(head.name)
        for source in list(self._sources):
            is_input = source.projection is not None and tensor is source.projection.input
            is_weight = source.head.name in reached and not source.has_copies
            if (is_input or is_weight) and is_held(source):
                owner = "input's" if is_input else "weights'"
                reason = f"its {owner} .data needs the real logits first"
                source.head.fall_back(reason, "data", call_site())
                make_real(source)

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._is_in_own_step:
            settle(self._sources, "while an optimizer stepped")
            check_edits()
            preserve_weights(w for group in optimizer.param_groups for w in group["params"])

    def _on_call(self, source: HeadCall) -> None:
        self._sources.add(source)
        self._note_call(source.head.name)

    def _note_call(self, name: str) -> None:
        if name not in self._called:
            self._called.add(name)
            self._inner_layers |= {other for other, held in self._on_trial.items() if held}

    def _on_fallback(self, fallback: Fallback) -> None:
        if is_generating():
            return  # sampling has no lean form to fall back from
        if fallback.part in self._auxiliaries and fallback.operation != "linear":
            self._needed_real.add(fallback.part)
        if fallback.part in self._on_trial:
            self._note_call(fallback.part)
            self._on_trial[fallback.part].append(fallback)
        else:
            self._report.add_fallback(fallback)

    def _report_count(self) -> int:
        return self._report.fused.total() + self._report.fallbacks.total()

    def open(self) -> None:
        self.detach()
        self.is_open, self._thread = True, threading.get_ident()
        for head in self._heads:
            head.was_reached, head.weights_are_steady = False, self.is_steady
        if not (self.is_steady or self._lookahead):  # an evaluation copies the weights instead
            self._attachments.enter_context(guarded())
        self._reports_before = self._report_count()
        for forward in self._forwards.values():
            self._attachments.enter_context(forward)
        if self._gathers:
            self._attachments.enter_context(gathering_lazily())
        if self._takes_over:
            scratch = self._config.scratch_bytes
            self._attachments.enter_context(taking_over(scratch, self._report, self._reason))

    def detach(self) -> None:
        """Heads compute real logits again. Lazy ones that exist stay usable."""
        self._attachments.close()

    def close(self) -> None:
        if not self.is_open:
            return
        # Another callback on the same model may have taken the heads over.
        expects_loss = not self._lookahead and any(
            forward.is_attached for forward in self._forwards.values()
        )
        self.detach()
        self.is_open = False
        check_edits()
        settle(self._sources)
        for name in self._called.intersection(self._on_trial):
            held = self._on_trial.pop(name)
            if name in self._inner_layers:
                del self._forwards[name]
            else:
                for fallback in held:
                    self._report.add_fallback(fallback)
        self._wasted = {name: self._wasted.get(name, 0) + 1 for name in self._needed_real}
        self._needed_real = set()
        for name, steps in self._wasted.items():
            if steps == _WASTED_COPIES:
                self._forwards.pop(name, None)
        if expects_loss and self._report_count() == self._reports_before:
            names = (name for name in self._forwards if name not in self._auxiliaries)
            reason = f"the loss did not come from a call of {' or '.join(names)}"
            is_costly = any(head.is_wide and head.name in self._declared for head in self._heads)
            self._report.add_fallback(Fallback("the head", reason, has_cure=is_costly))

    def _abandon_step(self) -> None:
        """Logits that only a traceback still holds are never computed."""
        self.detach()
        self.is_open = False
        for source in self._sources:
            source.release()
        self._sources.clear()

    def forget(self) -> None:
        """Lets go of the model."""
        self._abandon_step()
        self._is_prepared = self._gathers = self._takes_over = False
        data_watch.stop(self)
        self._stop_listening()
        self._heads, self._forwards, self._on_trial = [], {}, {}
        self._declared, self._called, self._inner_layers = set(), set(), set()
        self._auxiliaries, self._needed_real, self._wasted = set(), set(), {}

    @contextlib.contextmanager
    def around(
        self,
        model: nn.Module,
        args: TrainingArguments,
        auxiliaries: Callable[[], list[Candidate]] = list,
    ) -> Iterator[None]:
        """Fuses one step or evaluation. The heads are looked for unless `prepare` has done so."""
        is_temporary = not self._is_prepared
        try:
            # A callback may have replaced a head.
            if is_temporary or any(item.module is None for item in self._forwards.values()):
                self.prepare(model, args, (), auxiliaries)
            self.open()
            yield
            self.close()
        except RuntimeError as error:
            if str(error).startswith(_NO_MEMORY) and any(map(is_held, self._sources)):
                raise RuntimeError(
                    "This step asked for the memory of logits that were not computed, as "
                    "`to_dlpack` does. Use `torch.from_dlpack(logits)`, or "
                    "LeanConfig(fuse_head=False)"
                ) from error
            raise
        finally:
            if is_temporary:
                self.forget()
            else:
                self._abandon_step()

"""Decides which logits are kept as their head's input, and collects those inputs."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer

from leantrainer.base.nested import leaves, map_leaves, stored_dtype
from leantrainer.base.sizes import format_size
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.sharding import unsupported_sharding
from leantrainer.config import LeanConfig
from leantrainer.evaluation.collector import Collector
from leantrainer.evaluation.head_listener import HeadListener
from leantrainer.evaluation.storage import Storage
from leantrainer.head.heads import find_heads
from leantrainer.head.lazy import LazyLogits, LazyProjection
from leantrainer.report import Fallback

if TYPE_CHECKING:
    from leantrainer.evaluation.lazy.kept_output import KeptOutput

_ROOT = "predictions"
_SETTING = "predictions='lazy'"
# Later batches may be this much longer than the first. If that would not fit, the head's inputs
# are kept beside the logits, so that the logits can be dropped when they outgrow their room.
_MOST_GROWTH = 64
_MOST_GROWTH_IF_REAL = 4  # checking real logits against the head costs a product
_LEAST_GAIN = 2  # classes for each of the head's inputs


def _stored_bytes(tensor: Tensor) -> int:
    return tensor.numel() * stored_dtype(tensor.dtype).itemsize


class HeadInputKeeper:
    """Sees each batch of one evaluation's predictions on its way to their collector."""

    def __init__(
        self, trainer: Trainer, config: LeanConfig, storage: Storage, is_ours: bool
    ) -> None:
        """`is_ours` says that our own gather joins the processes' batches."""
        self._config, self._storage = config, storage
        self._joins = trainer.args.eval_do_concat_batches
        self._is_alone = trainer.accelerator.num_processes == 1
        self._is_asked = config.predictions == "lazy"
        self._reason = unsupported_reason(Feature.FUSION)
        if trainer.args.batch_eval_metrics:
            self._reason = "batch_eval_metrics needs each batch's real logits"
        elif not is_ours:
            self._reason = "the trainer's gather_function needs the real logits"
        elif sharding := unsupported_sharding(trainer.model, trainer.args):
            self._reason = f"{sharding} shards the head's weight"
        is_on = not self._reason and config.predictions in ("logits", "lazy")
        self._heads = [
            HeadListener(trainer.model, head, config.scratch_bytes)
            for head in (find_heads(trainer.model) if is_on else ())
            if self._is_worth(head.module.out_features, head.module.in_features)
        ]
        self._kept: dict[str, KeptOutput] = {}
        self._has_begun = self._is_lazy = False

    def _is_worth(self, classes: int, width: int) -> bool:
        return self._is_asked or classes >= _LEAST_GAIN * width

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Surrounds a prediction step whose outputs are wanted."""
        if self._is_asked and self._reason and self._storage.batches == 1:
            self._storage.report.add_fallback(Fallback(_SETTING, self._reason))
        with contextlib.ExitStack() as stack:
            for head in self._heads if self._kept or not self._has_begun else ():
                stack.enter_context(head.listening())
            yield

    def _form_of(self, leaf: Any, may_be_real: bool = True) -> LazyProjection | None:
        if not isinstance(leaf, Tensor) or leaf.dim() < 2 or not leaf.is_floating_point():
            return None
        if isinstance(leaf, LazyLogits) and leaf.is_pending and leaf.source.is_fresh:
            return leaf.form if leaf.form.has_rows else None
        if not may_be_real:
            return None
        logits = leaf.real_for("collecting") if isinstance(leaf, LazyLogits) else leaf
        return next(filter(None, (head.form_of(logits) for head in self._heads)), None)

    def _of_all_processes(self, opinion: Any) -> list[Any]:
        return [opinion] if self._is_alone else gather_object([opinion])

    def _choose(self, found: dict[str, Any], batch_bytes: int) -> dict[str, LazyProjection]:
        """The outputs of the first batch whose head's input is worth keeping."""
        storage = self._storage
        share = storage.total_with(batch_bytes) / max(storage.room, 1)
        if self._is_asked or not storage.total_examples:
            share = math.inf
        share = max(self._of_all_processes(share))
        if share * _MOST_GROWTH < 1:
            return {}
        forms = {
            path: form
            for path, leaf in found.items()
            if (form := self._form_of(leaf, may_be_real=share * _MOST_GROWTH_IF_REAL >= 1))
            and self._is_worth(*form.projection.weight.shape)
        }
        for path in sorted(set.intersection(*self._of_all_processes(set(forms)))):
            from leantrainer.evaluation.lazy.kept_output import KeptOutput  # most runs need none

            self._kept[path] = KeptOutput(storage, path, self._joins, forms[path])
        return forms

    def _give_up(self, path: str) -> None:
        if self._is_lazy:
            raise RuntimeError(
                f"{path} is being kept as its head's input, but in batch {self._storage.batches} "
                "the same weights do not give it. Reduce each batch instead, with "
                "LeanConfig(predictions='argmax') or preprocess_logits_for_metrics"
            )
        self._kept.pop(path).discard()

    def _turn_lazy(self, forms: dict[str, LazyProjection], collector: Collector) -> None:
        storage = self._storage
        for path, kept in self._kept.items():
            collector.replace(path, kept)
            kept.turn_lazy(forms[path], self._config, storage)
        self._is_lazy = True
        if not self._is_asked:
            storage.report.add_note(
                f"The predictions would take {format_size(storage.expected_bytes)}, and there is "
                f"room for {format_size(storage.room)}. They are kept as the head's input, and "
                "computed as they are read.",
                "lazy predictions",
                warns=False,
            )

    def _forms_to_keep(
        self, found: dict[str, Any], collector: Collector
    ) -> dict[str, LazyProjection]:
        """Every process comes to the same answer, since they gather the same outputs."""
        batch_bytes = sum(
            _stored_bytes(leaf) for leaf in found.values() if isinstance(leaf, Tensor)
        )
        if self._has_begun:
            forms = {
                path: form
                for path, kept in self._kept.items()
                if (form := self._form_of(found.get(path))) and kept.has_same_head(form)
            }
        else:
            forms = self._choose(found, batch_bytes)
        if not self._kept:
            return {}
        storage = self._storage
        storage.expect(batch_bytes + sum(form.projection.input.nbytes for form in forms.values()))
        opinions = self._of_all_processes((set(forms), storage.expected_bytes > storage.room))
        for path in sorted(self._kept.keys() - set.intersection(*(paths for paths, _ in opinions))):
            self._give_up(path)
        is_due = self._is_asked or any(is_too_large for _, is_too_large in opinions)
        if self._kept and is_due and not self._is_lazy:
            self._turn_lazy(forms, collector)
        return {path: forms[path] for path in self._kept}

    def gather(self, predictions: Any, gather: Callable[[Any], Any], collector: Collector) -> Any:
        """`gather(predictions)`, with a placeholder for each output that is lazy."""
        found = dict(leaves(predictions, _ROOT))
        is_watching = self._kept or (self._heads and not self._has_begun)
        for path, form in (self._forms_to_keep(found, collector) if is_watching else {}).items():
            self._kept[path].keep(form, found[path], gather)
        if self._is_asked and not (self._has_begun or self._kept or self._reason):
            reason = "no output is just what a linear head gave, so all are kept whole"
            self._storage.report.add_fallback(Fallback(_SETTING, reason))
        self._has_begun = True
        for head in self._heads:
            head.forget()
        if not self._is_lazy:
            return gather(predictions)
        return self._with(np.empty(0), gather(self._with(None, predictions)))

    def _with(self, placeholder: Any, predictions: Any) -> Any:
        return map_leaves(
            lambda path, leaf: placeholder if path in self._kept else leaf, predictions, _ROOT
        )

    def drop_unused(self) -> None:
        """The logits fitted after all."""
        while self._kept and not self._is_lazy:
            self._kept.popitem()[1].discard()

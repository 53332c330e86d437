"""Two slips of stock's prediction step: a loss times the devices, and a lone row's lost axis."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from leantrainer.base.known_code import is_stock_method
from leantrainer.base.nested import leaves, map_leaves
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import COUNT_ITEMS, is_compiled
from leantrainer.compat.rebinding import swapped
from leantrainer.report import LeanReport
from leantrainer.safeguards.accumulation import WatchedCount, watching_model

Outputs = tuple[Any, Any, Any]  # loss, predictions, labels


class SharedLoss:
    """Stock multiplies each device's loss by their number, since it expects that loss to have
    been divided by all their items. This undoes that for a loss that ignored the count."""

    def __init__(self, trainer: Trainer, report: LeanReport) -> None:
        self._trainer = trainer
        self._devices = max(trainer.accelerator.num_processes, trainer.args.n_gpu)
        self._applies = (
            self._devices > 1
            and trainer.args.average_tokens_across_devices
            and getattr(trainer, "get_tp_size", lambda: 1)() == 1
            and hasattr(trainer, COUNT_ITEMS)
            and is_stock_method(trainer, "compute_loss")
            and not is_compiled(trainer.model, trainer.args)
            and report.allows(Feature.ACCUMULATION)
        )

    def run(self, step: Callable[[], Outputs]) -> Outputs:
        if not self._applies:
            return step()
        counts: list[Tensor] = []
        uses: list[str] = []
        count_items = getattr(self._trainer, COUNT_ITEMS)

        def watched_count(*args: Any, **kwargs: Any) -> Any:
            count = count_items(*args, **kwargs)
            if type(count) is not Tensor:
                return count
            counts.append(WatchedCount.of(count, uses))
            return counts[-1]

        trainer = self._trainer
        with swapped(trainer, COUNT_ITEMS, watched_count), watching_model(trainer.model, uses):
            loss, predictions, labels = step()
        if loss is not None and counts and not uses:
            loss = loss / self._devices
        return loss, predictions, labels


@torch.compiler.disable
def _in_a_tuple(thread: int, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return (output,) if isinstance(output, Tensor) and thread == threading.get_ident() else output


class LoneRows:
    """Gives a batch of one the axes that the evaluation's larger batches have."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._has_stock_step = is_stock_method(trainer, "prediction_step")
        self._dimensions: dict[str, int] = {}  # of the outputs with a row for each example

    @contextlib.contextmanager
    def _kept_whole(self, model: nn.Module, batch: Any) -> Iterator[None]:
        """Without a loss, stock takes a bare tensor of one row for a tuple, and unwraps it."""
        trainer = self._trainer
        has_loss = (
            all(batch.get(name) is not None for name in trainer.label_names)
            if trainer.label_names
            else batch.get("return_loss") or trainer.can_return_loss
        )
        if has_loss or not self._has_stock_step or isinstance(model, torch.jit.ScriptModule):
            yield
        else:
            with model.register_forward_hook(functools.partial(_in_a_tuple, threading.get_ident())):
                yield

    def run(self, step: Callable[[], Outputs], model: nn.Module, batch: Any, whole: int) -> Outputs:
        """`batch` is one of `whole` examples, or a micro-batch of it."""
        rows = find_batch_size(batch)
        if rows != 1 or not (self._dimensions or whole > 1) or not hasattr(batch, "get"):
            outputs = step()
            if rows and rows > 1 and not self._dimensions:
                self._dimensions = {
                    path: leaf.dim()
                    for path, leaf in leaves(outputs[1])
                    if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,)
                }
            return outputs
        with self._kept_whole(model, batch):
            loss, predictions, labels = step()

        def with_axis(path: str, leaf: Any) -> Any:
            was_squeezed = isinstance(leaf, Tensor) and leaf.dim() + 1 == self._dimensions.get(path)
            return leaf.unsqueeze(0) if was_squeezed else leaf

        return loss, map_leaves(with_axis, predictions), labels

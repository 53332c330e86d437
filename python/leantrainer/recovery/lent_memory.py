"""Takes memory that paging has lent to the optimizer's state back, for the code between steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer, TrainingArguments

from leantrainer.compat.rebinding import swapped
from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import open_activation_store
from leantrainer.paging.paging import Paging
from leantrainer.report import LeanReport
from leantrainer.schedule.offloading import Offloader
from leantrainer.schedule.reclaiming import Reclaimer


class LentMemory:
    """Lives as long as its trainer. It does nothing in a run that has lent nothing."""

    def __init__(self, paging: Paging, config: LeanConfig, report: LeanReport) -> None:
        self._paging, self._config, self._report = paging, config, report

    def evaluating(self, args: TrainingArguments) -> contextlib.AbstractContextManager[None]:
        """Beyond what was lent, an evaluation has cheaper remedies of its own."""
        return self._on_demand(args, self._paging.take_back)

    @contextlib.contextmanager
    def _on_demand(self, args: TrainingArguments, page_more: Callable[[], bool]) -> Iterator[None]:
        """An operation that runs out of memory runs again, for as long as more can be paged."""
        with contextlib.ExitStack() as stack:
            if self._paging.has_lent:
                opening = self._config, args.output_dir, self._report, args.device
                offloader = Offloader(
                    args.device, functools.partial(open_activation_store, *opening)
                )
                stack.callback(offloader.close)
                reclaimer = Reclaimer(args.device, offloader, page_more)
                stack.enter_context(reclaimer.active())
            yield

    def serve_callbacks(self, trainer: Trainer, until_training_ends: contextlib.ExitStack) -> None:
        handler = trainer.callback_handler
        if self._paging.has_lent and "call_event" not in vars(handler):
            call_event = functools.partial(self._call, trainer.args, handler.call_event)
            until_training_ends.enter_context(swapped(handler, "call_event", call_event))

    def _call(
        self, settings: TrainingArguments, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._on_demand(settings, self._paging.make_room):
            return call(*args, **kwargs)

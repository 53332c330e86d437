"""The two halves of a lean trainer, each usable on a stock one."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import EvalLoopOutput

from leantrainer.compat.evaluation_loop import unrecognised_loop
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import EVAL_SAMPLER, LOAD_CHECKPOINT
from leantrainer.compat.paging import LOAD_BEST_MODEL, LOAD_OPTIMIZER
from leantrainer.compat.rebinding import rebound
from leantrainer.config import LeanConfig, config_or_default
from leantrainer.evaluation.loop import run_evaluation
from leantrainer.head.scope import HeadFusion
from leantrainer.ops.allocator_log import without_allocator_warnings
from leantrainer.recovery.prediction import PredictionRunner
from leantrainer.report import Fallback, LeanReport
from leantrainer.schedule.plan import SizeLimit

MADE_FROM = "_lean_made_from"  # on a class that we derive: the one that we were given


class _LeanCallback(TrainerCallback):
    def __init__(self, lean: LeanConfig | None, report: LeanReport | None) -> None:
        self.lean = config_or_default(lean)
        self._report = report or LeanReport()

    def lean_report(self) -> LeanReport:
        """What ran lean, and what ran the stock way and why."""
        return self._report


class FusedHeadCallback(_LeanCallback):
    """Fuses the model's head with its loss in each training step."""

    def __init__(
        self, lean: LeanConfig | None = None, *, _report: LeanReport | None = None
    ) -> None:
        super().__init__(lean, _report)
        self.fusion = HeadFusion(self.lean, self._report)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.fusion.prepare(kwargs["model"], args)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.fusion.open()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.fusion.close()

    # Training can stop in the middle of an accumulation window, with a save still to come.
    on_epoch_end = on_pre_optimizer_step

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.fusion.forget()


class EvalAccumulatorCallback(_LeanCallback):
    """Streams `trainer`'s predictions to the host, for as long as it is among its callbacks."""

    def __init__(
        self,
        trainer: transformers.Trainer,
        lean: LeanConfig | None = None,
        *,
        _report: LeanReport | None = None,
    ) -> None:
        super().__init__(lean, _report)
        if not isinstance(trainer, transformers.Trainer):
            raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
        self._limit = SizeLimit()
        # No callback event comes before the loop, so the trainer itself has to look for us.
        trainer.__class__ = with_lean_loop(type(trainer))

    def _fall_back(self, cause: str) -> None:
        if self.lean.predictions != "logits":
            raise RuntimeError(
                f"predictions={self.lean.predictions!r} cannot be given: {cause}. "
                "Use preprocess_logits_for_metrics instead"
            )
        self._report.add_fallback(Fallback("evaluation", cause))


class LeanLoop(transformers.Trainer):
    """Sits directly above stock's Trainer, so that subclasses reach it through super()."""

    _keeps_dataset_order = False
    _loops_entered = 0

    def _accumulator_callback(self) -> EvalAccumulatorCallback | None:
        callbacks = reversed(self.callback_handler.callbacks)
        return next((item for item in callbacks if isinstance(item, EvalAccumulatorCallback)), None)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self._loops_entered += 1
        stock_loop: Any = super().evaluation_loop
        callback = self._accumulator_callback()
        if callback is None:
            return stock_loop(*args, **kwargs)
        loop = getattr(stock_loop, "__func__", stock_loop)
        cause = unrecognised_loop(loop)
        if cause is None:
            config, report = callback.lean, callback.lean_report()
            runner = PredictionRunner(self, config, report, callback._limit, training=False)
            with (
                contextlib.closing(runner),
                without_allocator_warnings(self.args.device, config.recover),
            ):
                return run_evaluation(loop, self, config, report, runner.step, *args, **kwargs)
        callback._fall_back(cause)
        return stock_loop(*args, **kwargs)

    @contextlib.contextmanager
    def _expecting_our_loop(self) -> Iterator[None]:
        before = self._loops_entered
        yield
        callback = self._accumulator_callback()
        if callback and self._loops_entered == before:
            callback._fall_back(f"{type(self).__name__} ran a loop of its own")

    @functools.wraps(transformers.Trainer.evaluate)
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._expecting_our_loop():
            return super().evaluate(*args, **kwargs)

    @functools.wraps(transformers.Trainer.predict)
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._expecting_our_loop():
            return super().predict(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        # Grouping by length shuffles the rows, and predict() has no labels to match them up by.
        callback = self._accumulator_callback()
        self._keeps_dataset_order = callback is not None and callback.lean_report().allows(
            Feature.DATASET_ORDER
        )
        try:
            return super().get_test_dataloader(*args, **kwargs)
        finally:
            self._keeps_dataset_order = False

    def _sampler_in_order(self, *args: Any, **kwargs: Any) -> Any:
        sampler = getattr(super(), EVAL_SAMPLER)(*args, **kwargs)
        is_grouped = isinstance(sampler, LengthGroupedSampler)
        return None if self._keeps_dataset_order and is_grouped else sampler

    def _read_checkpoint(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stock's method of that name, with readers that do not hold a whole file in memory."""
        stock, engine = getattr(super(), name), getattr(self, "_lean_engine", None)
        if engine is None or not inspect.isfunction(getattr(stock, "__func__", None)):
            return stock(*args, **kwargs)
        with engine.paging.readers(self.args) as readers:
            return rebound(stock.__func__, readers)(self, *args, **kwargs)


setattr(LeanLoop, EVAL_SAMPLER, LeanLoop._sampler_in_order)
for _name in (LOAD_CHECKPOINT, LOAD_BEST_MODEL, LOAD_OPTIMIZER):
    if hasattr(transformers.Trainer, _name):
        setattr(LeanLoop, _name, functools.partialmethod(LeanLoop._read_checkpoint, _name))


def with_lean_loop(trainer_class: type, *outer: type) -> type:
    """A class of the same name, with `outer` above the trainer's class and our loop below it."""
    bases = [] if trainer_class is transformers.Trainer else [trainer_class]
    if not issubclass(trainer_class, LeanLoop):
        bases.append(LeanLoop)
    elif not outer:
        return trainer_class
    names = {key: getattr(trainer_class, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(trainer_class.__name__, (*outer, *bases), names | {MADE_FROM: trainer_class})

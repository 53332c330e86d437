"""The order of things around a trainer's construction, its training and each of its steps."""

import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from leantrainer.base.oom import Attempt
from leantrainer.compat import hugging_face, paging
from leantrainer.config import LeanConfig
from leantrainer.estimation.comparison import StockComparison
from leantrainer.generation.splitter import splitting_generation
from leantrainer.head.companions import companion_heads
from leantrainer.head.scope import HeadFusion
from leantrainer.head.smoothing import fuse_label_smoother
from leantrainer.layers.grouped_attention import grouped_attention
from leantrainer.ops.allocator_log import without_allocator_warnings
from leantrainer.paging.memory_limit import limited
from leantrainer.paging.paging import Paging
from leantrainer.paging.whole_checkpoints import resuming_whole
from leantrainer.recovery.diagnosis import FailureContext, explain
from leantrainer.recovery.lent_memory import LentMemory
from leantrainer.recovery.optimizer_step import OptimizerWatch
from leantrainer.recovery.training import TrainingRunner
from leantrainer.report import LeanReport
from leantrainer.report.peak_memory import PeakRecorder
from leantrainer.safeguards import preflight
from leantrainer.safeguards.accumulation import Averaging
from leantrainer.safeguards.bf16 import warn_of_emulated_bf16
from leantrainer.safeguards.divergence import DivergenceGuard
from leantrainer.safeguards.pad_id import fill_pad_id
from leantrainer.safeguards.precision import MixedPrecision, bytes_to_widen
from leantrainer.streaming.streaming import Streaming

Method = Callable[..., Any]  # the trainer's own, with the user's overrides
_trained_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    return kwargs.get(name, args[position] if position < len(args) else None)


class _Run:
    """What lives for one call of `train`, from the moment when its model exists."""

    def __init__(self, trainer: Trainer, engine: "Engine") -> None:
        self.model = trainer.model
        self.runner = TrainingRunner(
            trainer, engine.config, engine.report, engine.paging, engine.streaming
        )
        self.averaging = Averaging(engine.report)
        self.comparison = engine.report.compare = StockComparison(engine.config, engine.report)
        self.divergence = DivergenceGuard(
            self.model, trainer.args, trainer.accelerator, engine.report
        )


class Engine:
    """Owns all that leantrainer does for one trainer, and lives as long as that trainer.

    Each method in AROUND is given the trainer, the trainer's own method and its arguments.
    """

    def __init__(self, config: LeanConfig) -> None:
        self.config = config
        self.report = LeanReport()
        self.entered: set[str] = set()  # the trainer's methods that are running
        self.precision = MixedPrecision(self.report)
        self._fusion = HeadFusion(config, self.report)
        self._peaks = PeakRecorder(self.report)
        self.streaming = Streaming(config, self.report)
        self.paging = Paging(config, self.report)
        self._lent = LentMemory(self.paging, config, self.report)
        self._optimizer_watch = OptimizerWatch(self.paging, config)
        self.events = LeanEvents(self._peaks, self._optimizer_watch, self.paging)
        self._run: _Run | None = None
        self._until_training_ends = contextlib.ExitStack()

    def training_step(
        self,
        trainer: Trainer,
        step: Method,
        model: nn.Module,
        inputs: Any,
        *count: Any,
        **kwargs: Any,
    ) -> Tensor:
        """One batch's forward and backward pass. `count` is the items in its window, if given."""
        if "num_items_in_batch" in kwargs:
            count = (kwargs.pop("num_items_in_batch"),)
        if self._run is None:  # a loop of the user's own may not have asked for the loader
            self._begin_run(trainer)
        run, step = self._run, functools.partial(step, model, **kwargs)
        self.precision.widen_unfrozen(trainer)
        self._lent.serve_callbacks(trainer, self._until_training_ends)
        self._fusion.is_steady = run is not None and not run.runner.survey().user_code
        with (
            self.precision.step(has_user_code=run is not None and not self._fusion.is_steady),
            grouped_attention(trainer.args.device, self.report),
            self._fusion.around(trainer.model, trainer.args, lambda: companion_heads(trainer)),
            (run.averaging if run else Averaging(self.report)).around(trainer, count) as count,
        ):
            if run is None:  # called by hand, with gradients that are not ours to clear
                return step(inputs, *count)
            run.divergence.note_batch(inputs)
            loss = run.runner.step(step, inputs, count)
        found, taken, scheduler = run.runner.found, run.runner.taken, run.runner.scheduler
        run.comparison.note(trainer, inputs, found.user_code, taken, scheduler, found.checkpointing)
        run.divergence.note_loss(trainer.state.global_step + 1, loss)
        return loss

    def after_step(
        self, trainer: Trainer, log_save_evaluate: Method, *args: Any, **kwargs: Any
    ) -> Any:
        """The optimizer has stepped, and the weights are about to be used."""
        if self._run is not None:
            in_search = _argument(args, kwargs, 3, "trial") is not None
            self._run.divergence.check(trainer.state.global_step, trainer.control, in_search)
        return log_save_evaluate(*args, **kwargs)

    def prediction_step(self, trainer: Trainer, step: Method, *args: Any, **kwargs: Any) -> Any:
        """`evaluation.loop` adds the fusion, the recovery and the streaming around this."""
        self.streaming.before_batch(trainer.model, _argument(args, kwargs, 1, "inputs"), False)
        with (
            grouped_attention(trainer.args.device, self.report),
            self.precision.predicting(trainer),
            self.streaming.around_step(_argument(args, kwargs, 0, "model")),
        ):
            return step(*args, **kwargs)

    def construct(
        self, trainer: Trainer, init: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        model, settings = _argument(args, kwargs, 0, "model"), _argument(args, kwargs, 1, "args")
        if any(earlier is not model for earlier in _trained_models):
            gc.collect()  # mixed precision ties a model into cycles, so `del` may have left it

        def explains() -> bool:  # a subclass may run out before stock's constructor has begun
            return self.config.recover and isinstance(model, nn.Module) and hasattr(trainer, "args")

        with (
            self._fusion.constructing(model, settings),
            self.streaming.constructing(settings, [*args, *kwargs.values()]),
            Attempt(lambda: trainer.args.device, explains, on_host=lambda: False) as attempt,
        ):
            init(*args, **kwargs)
        if failure := attempt.finish():
            raise explain(
                trainer.args, model, None, failure, FailureContext("the model", training=True)
            )
        if not hasattr(trainer, "callback_handler"):  # it never called stock's constructor
            return
        fill_pad_id(trainer, self.report)
        trainer.label_smoother = fuse_label_smoother(getattr(trainer, "label_smoother", None))

    def train(self, trainer: Trainer, train: Method, *args: Any, **kwargs: Any) -> Any:
        watch = self._optimizer_watch
        self.streaming.begin(trainer.args, trainer.model)
        with preflight.naming_mistakes(trainer), self._limited(trainer.args):
            with (
                self._until_training_ends as stack,
                Attempt(
                    lambda: trainer.args.device, self.config.recover, lambda: watch.is_stepping
                ) as attempt,
            ):
                stack.enter_context(
                    without_allocator_warnings(trainer.args.device, self.config.recover)
                )
                stack.callback(self._end_run)
                stack.enter_context(self._splitting_generation(trainer))
                self.events.trainer = trainer
                return resuming_whole(trainer, train, *args, **kwargs)
            raise watch.explain(trainer.args, trainer.model, trainer.optimizer, attempt.finish())

    def call_model_init(self, trainer: Trainer, call: Method, *args: Any, **kwargs: Any) -> Any:
        with self.streaming.constructing(trainer.args, []):
            self.streaming.admit(model := call(*args, **kwargs))
        return model

    def load_checkpoint(self, trainer: Trainer, load: Method, *args: Any, **kwargs: Any) -> Any:
        self.precision.widen(trainer)  # or loading would round the checkpoint's fp32 weights
        return load(*args, **kwargs)

    def load_optimizer(self, trainer: Trainer, load: Method, *args: Any, **kwargs: Any) -> Any:
        self.paging.begin(trainer.args, trainer.model, trainer.optimizer)
        self._lent.serve_callbacks(trainer, self._until_training_ends)
        return load(*args, **kwargs)

    def save_model(self, _: Trainer, save: Method, *args: Any, **kwargs: Any) -> Any:
        with self.paging.saving_weights():
            return save(*args, **kwargs)

    def save_checkpoint(self, trainer: Trainer, save: Method, *args: Any, **kwargs: Any) -> Any:
        with self.paging.saving_checkpoint(trainer, _argument(args, kwargs, 1, "trial")):
            return save(*args, **kwargs)

    def evaluate(self, trainer: Trainer, evaluate: Method, *args: Any, **kwargs: Any) -> Any:
        warn_of_emulated_bf16(trainer.args, trainer.model, self.report)
        self.streaming.begin(trainer.args, trainer.model)
        with (
            self._limited(trainer.args),
            self._lent.evaluating(trainer.args),
            self._splitting_generation(trainer),
        ):
            return evaluate(*args, **kwargs)

    def _splitting_generation(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        return splitting_generation(trainer, self.config, self.report, self.entered)

    def _limited(self, args: TrainingArguments) -> contextlib.ExitStack:
        return limited(args.device, args.n_gpu, self.config.memory_limit_bytes)

    def get_loader(self, trainer: Trainer, get_loader: Method, *args: Any, **kwargs: Any) -> Any:
        """Training asks for its loader once `model_init` has run, and before it wraps the model."""
        if self._begin_run(trainer) and trainer.is_in_train:  # or the loop is not stock's
            self._until_training_ends.enter_context(self.precision.training(trainer))
            self.streaming.begin_training(trainer.model)
        return get_loader(*args, **kwargs)

    def _begin_run(self, trainer: Trainer) -> bool:
        if "train" not in self.entered or (self._run and self._run.model is trainer.model):
            return False
        self.streaming.begin(
            trainer.args, trainer.model, bytes_to_widen(trainer.model, trainer.args)
        )
        fill_pad_id(trainer, self.report)
        callbacks = trainer.callback_handler.callbacks
        self._fusion.prepare(
            trainer.model, trainer.args, callbacks, lambda: companion_heads(trainer)
        )
        warn_of_emulated_bf16(trainer.args, trainer.model, self.report)
        self._run = _Run(trainer, self)
        _trained_models.add(trainer.model)
        self._until_training_ends.callback(self._run.runner.close)
        return True

    def _end_run(self) -> None:
        self._run = self.events.trainer = None
        self._fusion.forget()
        self._peaks.close()
        self.paging.end()

    def loss_context(self, trainer: Trainer, make_context: Method) -> Any:
        """Unlike compute_loss, subclasses leave this alone. It ends with the activations alive."""
        stack = make_context()
        if isinstance(stack, contextlib.ExitStack):
            self.precision.add_autocast(trainer, stack)
            stack.callback(self._peaks.sample)
        return stack

    def log(
        self, _: Trainer, log: Method, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        self._peaks.add_to(logs)
        return log(logs, *args, **kwargs)


# the trainer's method -> the engine's, which goes around it
AROUND: dict[str, Method] = {
    "train": Engine.train,
    "call_model_init": Engine.call_model_init,
    hugging_face.LOAD_CHECKPOINT: Engine.load_checkpoint,
    paging.LOAD_OPTIMIZER: Engine.load_optimizer,
    paging.SAVE_CHECKPOINT: Engine.save_checkpoint,
    "save_model": Engine.save_model,
    "evaluate": Engine.evaluate,
    "predict": Engine.evaluate,
    "get_train_dataloader": Engine.get_loader,
    "training_step": Engine.training_step,
    "compute_loss_context_manager": Engine.loss_context,
    hugging_face.AFTER_STEP: Engine.after_step,
    "log": Engine.log,
    "prediction_step": Engine.prediction_step,
}


class LeanEvents(TrainerCallback):
    """Tells an engine's parts of the optimizer's step, which no method of the trainer encloses.

    It asks the trainer for the run's objects. SetFit, for one, gives callbacks others of its own.
    """

    def __init__(
        self, peaks: PeakRecorder, optimizer_watch: OptimizerWatch, paging: Paging
    ) -> None:
        self.trainer: Any = None  # only during `train`, since a cycle would outlast its names
        self._peaks = peaks
        self._optimizer_watch = optimizer_watch
        self._paging = paging

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = self.trainer or types.SimpleNamespace(args=args, state=state, **kwargs)
        self._peaks.begin_run(trainer.args.device, trainer.state.global_step + 1)
        self._optimizer_watch.reset()
        self._paging.begin(trainer.args, trainer.model, trainer.optimizer)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._peaks.begin_step()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._optimizer_watch.before_step(
            self.trainer.optimizer if self.trainer else kwargs["optimizer"]
        )

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._optimizer_watch.after_step()
        self._peaks.end_step()

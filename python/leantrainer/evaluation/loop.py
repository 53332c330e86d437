"""One evaluation: the stock loop's own code, given our containers and a view of the trainer."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from leantrainer.base.known_code import has_stock_loss
from leantrainer.base.nested import PADDING, has_per_example_list, map_leaves, mark_records
from leantrainer.compat.evaluation_loop import CONTAINER, CONTAINER_ROLES
from leantrainer.compat.rebinding import rebound
from leantrainer.config import LeanConfig
from leantrainer.evaluation import outputs, unlabelled
from leantrainer.evaluation.classes import BestClasses
from leantrainer.evaluation.collector import Collector
from leantrainer.evaluation.corrections import LoneRows, SharedLoss
from leantrainer.evaluation.gather import gather_batch, has_plain_gather, pad_batch
from leantrainer.evaluation.keeper import HeadInputKeeper
from leantrainer.evaluation.metrics import room_for_metrics
from leantrainer.evaluation.repeats import Repeats
from leantrainer.evaluation.series import Series
from leantrainer.evaluation.storage import Storage
from leantrainer.head.companions import companion_heads
from leantrainer.head.head_call import Lookahead
from leantrainer.head.heads import find_heads
from leantrainer.head.lazy import LazyLogits
from leantrainer.head.scope import HeadFusion
from leantrainer.report import Evaluation, LeanReport

# (a batch -> its outputs, the batch, whether only the loss is wanted) -> its outputs
RunStep = Callable[[Callable[[Any], Any], Any, bool], Any]


class _Overlay:
    """`base`, with some attributes read from elsewhere. Writes go to `base`."""

    def __init__(self, base: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._base, name, value)


def _made_real(batch: Any, operation: str) -> Any:
    return map_leaves(
        lambda _, leaf: leaf.real_for(operation) if isinstance(leaf, LazyLogits) else leaf, batch
    )


class _Run:
    """Stands between stock's loop and the trainer for one evaluation, and owns its collectors."""

    def __init__(
        self,
        trainer: Trainer,
        config: LeanConfig,
        storage: Storage,
        fusion: HeadFusion,
        run_step: RunStep,
    ) -> None:
        self._trainer = trainer
        reduces = config.predictions in ("argmax", "topk")
        self._best_classes = BestClasses(trainer.model, config) if reduces else None
        self._shared_loss = SharedLoss(trainer, storage.report)
        self._lone_rows = LoneRows(trainer)
        self._repeats = Repeats(trainer.accelerator, storage.report)
        self._storage = storage
        self._fusion = fusion
        self._run_step = run_step
        self._stock_gather = trainer.gather_function
        self._gathers_itself = has_plain_gather(trainer)
        self._keeper = HeadInputKeeper(trainer, config, storage, self._gathers_itself)
        self._collectors: dict[str, Collector] = {}
        self._unlabelled: Series | None = None
        self._examples = 0  # in this process's batch
        self._names: list[str] = []
        self._predictions_hold_records = self._labels_hold_records = False
        # The loop gathers the loss, then any inputs, and the predictions after preprocessing them.
        self._loss_flag: Tensor | None = None
        self._inputs_are_next = self._predictions_are_next = False

    def view_of_trainer(self) -> _Overlay:
        return _Overlay(
            self._trainer,
            prediction_step=self._prediction_step,
            preprocess_logits_for_metrics=self._preprocess,
            gather_function=self._gather,
            compute_metrics=None if self._trainer.compute_metrics is None else self._score,
            accelerator=_Overlay(self._trainer.accelerator, pad_across_processes=self._pad),
        )

    def container(self, do_nested_concat: bool = True, padding_index: int = PADDING) -> Collector:
        role = CONTAINER_ROLES[len(self._collectors)]
        name = "predictions" if role == "preds" else role
        # A method of this object would make a cycle, which would keep the predictions alive.
        on_finish = (self._fusion.detach, self._keeper.drop_unused)
        self._collectors[role] = Collector(self._storage, name, do_nested_concat, on_finish)
        return self._collectors[role]

    def _prediction_step(
        self, model: nn.Module, inputs: Any, loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        trainer, storage = self._trainer, self._storage
        self._examples = find_batch_size(inputs) or 0
        self._repeats.begin_batch(self._examples)
        storage.begin_batch(self._examples, self._repeats.counts)
        if trims := self._gathers_itself and not loss_only:
            inputs = self._repeats.before_step(inputs)
            self._examples = find_batch_size(inputs) or 0

        def step(batch: Any) -> Any:
            stock = functools.partial(
                trainer.prediction_step, model, batch, loss_only, ignore_keys=ignore_keys
            )
            return self._shared_loss.run(
                lambda: self._lone_rows.run(stock, model, batch, self._examples)
            )

        given_labels = inputs.get("labels") if hasattr(inputs, "get") else None
        hook = self._learn_names(ignore_keys) if storage.batches == 1 and not loss_only else None
        try:
            with contextlib.nullcontext() if loss_only else self._keeper.listening():
                loss, predictions, labels = self._run_step(step, inputs, loss_only)
        finally:
            if hook:
                hook.remove()
        self._loss_flag = None if loss is None else unlabelled.is_unlabelled(given_labels, loss)
        self._inputs_are_next = "inputs" in trainer.args.include_for_metrics
        results = outputs.without_caches(predictions), labels
        # Our gather pads too, but a hook comes before it and expects stock's shapes.
        has_hook = trainer.preprocess_logits_for_metrics is not None
        if self._gathers_itself and has_hook:
            results = pad_batch(trainer.accelerator, results, dim=1, pad_index=PADDING)
        if trims:
            results = self._repeats.without(results, has_hook)
            self._examples = self._repeats.examples_in(self._examples)
        return loss, *results

    def _learn_names(self, ignored: list[str] | None) -> Any:
        model = self._trainer.model
        if ignored is None:
            ignored = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", [])

        @torch.compiler.disable
        def remember(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            self._names = outputs.output_names(output, ignored)

        return (
            None
            if isinstance(model, torch.jit.ScriptModule)
            else model.register_forward_hook(remember)
        )

    def _pad(self, batch: Any, **options: Any) -> Any:
        if self._gathers_itself:
            return batch
        return pad_batch(self._trainer.accelerator, batch, **options)

    def _preprocess(self, predictions: Any, labels: Any) -> Any:
        hook, storage = self._trainer.preprocess_logits_for_metrics, self._storage
        if hook is not None:
            predictions = hook(predictions, labels)
            self._repeats.after_hook(predictions)
        names = [] if hook else self._names
        if self._best_classes:
            predictions = self._best_classes.reduce(predictions, labels, names)
        if storage.batches == 1:
            self._predictions_hold_records = has_per_example_list(predictions, self._examples)
            self._labels_hold_records = has_per_example_list(labels, self._examples)
            batches = max(storage.total_examples / max(self._examples, 1), 1)
            note = outputs.dominance_note(predictions, names, batches)
            if note and not self._trainer.args.batch_eval_metrics:
                storage.report.add_note(note, topic="dominant output")
        self._predictions_are_next = True
        return predictions

    def _gather(self, batch: Any) -> Any:
        flag, self._loss_flag = self._loss_flag, None
        is_predictions, self._predictions_are_next = self._predictions_are_next, False
        if not self._gathers_itself:
            return self._stock_gather(_made_real(batch, "gather_function"))
        if flag is not None:
            self._unlabelled = self._unlabelled or Series(self._storage, "flags", joins=True)
            self._unlabelled.add(self._stock_gather(flag.repeat(len(batch))))
            return self._stock_gather(batch)
        if self._inputs_are_next:
            batch, self._inputs_are_next = batch[: self._repeats.examples_in(len(batch))], False
        if self._trainer.args.batch_eval_metrics:
            batch = _made_real(batch, "batch_eval_metrics")
        if self._predictions_hold_records or not is_predictions:
            batch = mark_records(batch, self._examples)
        if self._labels_hold_records and not is_predictions:
            batch = mark_records(batch, self._examples, object)
        counts, uncut = self._repeats.counts, self._repeats.uncut
        gather = functools.partial(gather_batch, self._trainer.accelerator, counts, uncut)
        if is_predictions:
            return self._keeper.gather(batch, gather, self._collectors["preds"])
        return gather(batch)

    def _score(self, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.args.batch_eval_metrics:
            return self._trainer.compute_metrics(*args, **kwargs)
        with room_for_metrics(self._storage):
            return self._trainer.compute_metrics(*args, **kwargs)

    def correct_loss(self, metrics: dict[str, float], key: str) -> None:
        if self._unlabelled and key in metrics:
            flags, losses = self._unlabelled.finish(), self._collectors["losses"].result
            metrics[key] = unlabelled.mean_without(
                flags, losses, metrics[key], self._storage.report
            )


def run_evaluation(
    loop: Any,
    trainer: Trainer,
    config: LeanConfig,
    report: LeanReport,
    run_step: RunStep,
    *args: Any,
    **kwargs: Any,
) -> EvalLoopOutput:
    call = inspect.signature(loop).bind(trainer, *args, **kwargs)
    call.apply_defaults()
    # The ring serves one GPU. Of a spread model's, the head's needs it most.
    heads = (head.module.weight.device for head in reversed(find_heads(trainer.model)))
    device = next((gpu for gpu in heads if gpu.type == "cuda"), trainer.args.device)
    dataloader, is_scored = call.arguments["dataloader"], trainer.compute_metrics is not None
    storage = Storage(config, trainer.args.output_dir, dataloader, report, device, is_scored)
    fusion = HeadFusion(config, report, Lookahead(), has_stock_loss(trainer, "prediction_step"))
    run = _Run(trainer, config, storage, fusion, run_step)
    try:
        with fusion.around(trainer.model, trainer.args, lambda: companion_heads(trainer)):
            output = rebound(loop, {CONTAINER: run.container})(
                run.view_of_trainer(), *args, **kwargs
            )
        run.correct_loss(output.metrics, f"{call.arguments['metric_key_prefix']}_loss")
    finally:
        storage.accumulator.close()
    stock_uses_gpu = device.type == "cuda" and not trainer.args.eval_accumulation_steps
    stored = storage.memory_bytes, storage.disk_bytes
    whole = max(sum(stored), storage.expected_bytes if storage.heads else 0)
    place = "the GPU" if stock_uses_gpu else "RAM"
    report.last_evaluation = Evaluation(storage.batches, *stored, whole, place)
    return output

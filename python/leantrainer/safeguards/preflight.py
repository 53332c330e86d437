"""Names mistakes that stock reports late, or in the words of some inner layer."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from leantrainer.base.known_code import is_known, is_stock_method
from leantrainer.compat.hugging_face import LOADER_PARTS, PREPARE_INPUTS

_LABEL_COLUMNS = {"label", "labels", "label_ids"}
_LOADER_METHODS = ("get_train_dataloader", "get_eval_dataloader", *LOADER_PARTS)
_STEP_METHODS = ("training_step", PREPARE_INPUTS, "compute_loss")
# What a collator or a model raises when it is given no tokens.
_SYMPTOMS = (ValueError, TypeError, LookupError, AttributeError)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list | tuple) and bool(value) and _is_text(value[0])
    )


def _is_plain_storage(dataset: Any) -> bool:
    """Whether reading an example runs none of the user's code, and so changes nothing."""
    if type(dataset) is torch.utils.data.Subset:
        return _is_plain_storage(dataset.dataset)
    if type(dataset).__module__ == "datasets.arrow_dataset":
        return dataset.format["type"] != "custom"
    return type(dataset) in (list, tuple)


def _first_example(dataset: Any) -> Any:
    try:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return next(iter(dataset), None)
        return dataset[0]
    except _SYMPTOMS:
        return None  # stock's own error will say more about such a data set


def _may_tokenize_later(trainer: transformers.Trainer) -> bool:
    collator = trainer.data_collator
    return (
        getattr(collator, "__module__", None) != transformers.default_data_collator.__module__
        or not is_stock_method(trainer, *_LOADER_METHODS)
        or (not trainer.args.remove_unused_columns and not is_stock_method(trainer, *_STEP_METHODS))
    )


def _model_inputs(trainer: transformers.Trainer) -> set[str]:
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    return set(inspect.signature(model.forward).parameters) - {
        *_LABEL_COLUMNS,
        *trainer.label_names,
    }


def _untokenized(trainer: transformers.Trainer, run_is_lost: bool) -> list[str]:
    inputs = set() if trainer.model is None else _model_inputs(trainer)  # a search drops it
    if "input_ids" not in inputs or _may_tokenize_later(trainer):
        return []
    datasets = {"train_dataset": trainer.train_dataset}
    if trainer.args.eval_strategy != "no" or trainer.args.eval_on_start:
        held_out = trainer.eval_dataset
        if isinstance(held_out, dict):
            datasets |= {f"eval_dataset[{name!r}]": part for name, part in held_out.items()}
        else:
            datasets["eval_dataset"] = held_out
    mistakes = []
    for name, dataset in datasets.items():
        example = _first_example(dataset) if run_is_lost or _is_plain_storage(dataset) else None
        if not isinstance(example, Mapping) or inputs.intersection(example):
            continue
        texts = [key for key in example if key not in _LABEL_COLUMNS and _is_text(example[key])]
        if texts:
            mistakes.append(
                f"{name} is not tokenized: its columns are {list(example)}, and the model needs "
                f"input_ids. Pass the result of dataset.map(lambda rows: "
                f"tokenizer(rows[{texts[0]!r}], truncation=True), batched=True)."
            )
    return mistakes


def _uncallable_metrics(trainer: transformers.Trainer) -> list[str]:
    metrics = trainer.compute_metrics
    if metrics is None or callable(metrics):
        return []
    return [
        f"compute_metrics is not callable: its type is {type(metrics).__name__}. Pass a function "
        "that takes an EvalPrediction and returns a dict."
    ]


def _offloaded_weights(trainer: transformers.Trainer) -> list[str]:
    """accelerate lends such weights for the forward pass alone, so they would never move."""
    weights = () if trainer.model is None else trainer.model.named_parameters()
    names = [name for name, weight in weights if weight.is_meta and weight.requires_grad]
    if not names or not getattr(trainer.model, "hf_device_map", None):
        return []
    return [
        f"device_map has offloaded {len(names)} of the weights to train, from {names[0]} on, and "
        "offloaded weights get no updates. They cannot be streamed in this run, so make them fit."
    ]


def _users_train_is_still_to_run(trainer: transformers.Trainer) -> bool:
    """That of a class given to `make_lean` runs after ours, and that of a subclass before."""
    methods = [vars(cls)["train"] for cls in type(trainer).__mro__ if "train" in vars(cls)]
    return not is_known(methods[-2])  # the last is stock's


def _error(mistakes: list[str]) -> ValueError:
    return ValueError("\n- ".join(["Training cannot start.", *mistakes]))


@contextlib.contextmanager
def naming_mistakes(trainer: transformers.Trainer) -> Iterator[None]:
    mistakes = _uncallable_metrics(trainer) + _offloaded_weights(trainer)
    if not _users_train_is_still_to_run(trainer):  # it may tokenize first
        mistakes += _untokenized(trainer, run_is_lost=bool(mistakes))
    if mistakes:
        raise _error(mistakes)
    try:
        yield
    except _SYMPTOMS as symptom:
        # Reading a stream or a random transform changes the run, so they wait until now.
        if trainer.state.global_step == 0 and (mistakes := _untokenized(trainer, run_is_lost=True)):
            raise _error(mistakes) from symptom
        raise

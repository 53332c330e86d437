"""Whether a step's loss is known to be a sum over its examples. No probe could prove it."""

import functools
from typing import Any

import transformers
from transformers import Trainer
from transformers.models.auto import modeling_auto

from leantrainer.base.known_code import has_stock_loss
from leantrainer.schedule.coupling import why_rows_are_coupled

CUSTOM_LOSS = "a custom model or loss might couple the rows"
_TASKS = (
    *("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "QUESTION_ANSWERING"),
    *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "IMAGE_CLASSIFICATION"),
    *("AUDIO_CLASSIFICATION", "MULTIPLE_CHOICE"),
)


@functools.cache
def _per_example_models() -> set[str]:
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in _TASKS)
    entries = [entry for mapping in mappings for entry in mapping.values()]
    return {name for entry in entries for name in ((entry,) if isinstance(entry, str) else entry)}


def why_model_is_not_split(model: Any, training: bool) -> str | None:
    if reason := why_rows_are_coupled(model, training=training):
        return reason
    if type(model).__module__.startswith("peft."):
        model = model.get_base_model()
    if getattr(getattr(model, "config", None), "output_router_logits", False):
        return "the balance of experts couples the rows"
    is_known = (
        isinstance(model, transformers.PreTrainedModel)
        and type(model).__module__.startswith("transformers.")
        and type(model).__name__ in _per_example_models()
    )
    return None if is_known else CUSTOM_LOSS


def why_not_split(trainer: Trainer, trusts_user: bool, training: bool) -> str | None:
    if trainer.args.n_gpu > 1:
        return "DataParallel takes the losses in threads of its own"
    step = "training_step" if training else "prediction_step"
    is_stock = has_stock_loss(trainer, step)
    reason = why_model_is_not_split(trainer.model, training) or (None if is_stock else CUSTOM_LOSS)
    return None if reason == CUSTOM_LOSS and trusts_user else reason

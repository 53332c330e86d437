"""From a name or a config to a model without weights, and its task."""

import copy
import os
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from leantrainer.compat.hugging_face import FROM_CONFIG, ModelConfig
from leantrainer.estimation.configs import load_config

# In the order in which they are guessed. Those that take the whole of a model come before those
# that take a part of it: Whisper's decoder alone is a causal-lm.
TASKS = {
    "speech-seq2seq": "SPEECH_SEQ_2_SEQ",
    "ctc": "CTC",
    "image-text-to-text": "IMAGE_TEXT_TO_TEXT",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "masked-lm": "MASKED_LM",
    "causal-lm": "CAUSAL_LM",
    "sequence-classification": "SEQUENCE_CLASSIFICATION",
    "token-classification": "TOKEN_CLASSIFICATION",
    "question-answering": "QUESTION_ANSWERING",
    "image-classification": "IMAGE_CLASSIFICATION",
    "audio-classification": "AUDIO_CLASSIFICATION",
}


def _class_names(task: str) -> dict[str, tuple[str, ...]]:
    mapping = getattr(modeling_auto, f"MODEL_FOR_{TASKS[task]}_MAPPING_NAMES")
    return {kind: (name,) if isinstance(name, str) else name for kind, name in mapping.items()}


def _tasks_of_classes(names: list[str]) -> list[str]:
    return [
        task
        for task in TASKS
        if any(name in names for group in _class_names(task).values() for name in group)
    ]


def _build(config: Any, task: str | None) -> tuple[nn.Module, str]:
    offered = [name for name in TASKS if config.model_type in _class_names(name)]
    task = task or next(iter(_tasks_of_classes(config.architectures or []) + offered), None)
    if task not in offered:
        raise ValueError(
            f"transformers has no {config.model_type} model for {task or 'any task that is known'}"
            + (f", only for {', '.join(offered)}" if offered else "")
        )
    config, quantization = copy.deepcopy(config), getattr(config, "quantization_config", None)
    saved_dtype = getattr(config, "dtype", None)
    if task == "sequence-classification" and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0  # a decoder needs one to find each row's last token
    if hasattr(config, "decoder"):  # the config of a joined pair leaves these to the script
        for name in ("pad_token_id", "decoder_start_token_id"):
            setattr(config, name, getattr(config, name, None) or 0)
    model_class = getattr(transformers, _class_names(task)[config.model_type][0])
    if model_class.config_class is not type(config):  # the text part of a model with images
        config = config.get_text_config()
    try:
        with torch.device("meta"):
            model = getattr(model_class, FROM_CONFIG)(config, dtype=torch.float32)
    except Exception as error:  # a model's constructor trusts its config
        raise ValueError(f"no {model_class.__name__} fits this config: {error!r}") from error
    model.config.dtype = saved_dtype
    if quantization:
        model.config.quantization_config = quantization
    return model, task


def without_adapters(model: Any) -> Any:
    """The model inside PEFT's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def model_and_task(model: Any, task: str | None) -> tuple[nn.Module, str]:
    if task is not None and task not in TASKS:
        raise ValueError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    if isinstance(model, str | os.PathLike):
        model = load_config(model)
    if isinstance(model, ModelConfig):
        return _build(model, task)
    if not isinstance(model, nn.Module):
        raise TypeError(f"give a model, a config or a name, not {type(model).__name__}")
    kind = type(without_adapters(model))
    own_tasks = _tasks_of_classes([cls.__name__ for cls in kind.__mro__])
    if task and own_tasks and task not in own_tasks:
        raise ValueError(f"a {kind.__name__} is for {own_tasks[0]}: for {task}, give its config")
    if not (task := task or next(iter(own_tasks), None)):
        raise ValueError(f"give the task of a {kind.__name__}: one of {', '.join(TASKS)}")
    return model, task

"""TRL's trainers on made-up words, for any release of TRL. Tests use them too."""

import importlib
from collections.abc import Callable
from typing import Any

import datasets
import huggingface_hub.constants
import transformers
import trl

import leantrainer
from benchmarks.training.architectures import tokenizer_of

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or each trainer reports its use
datasets.disable_progress_bars()


def _texts(rows: int, shortest: int, seed: int) -> list[str]:
    return [
        "".join(f"w{3 + (seed + row * word) % 90} " for word in range(shortest + row % 5))
        for row in range(rows)
    ]


def _columns(name: str, rows: int, length: int) -> dict[str, list[Any]]:
    prompts, answers = _texts(rows, 2, 0), _texts(rows, length, 1)
    turns = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    pairs = {"prompt": prompts, "chosen": answers, "rejected": _texts(rows, length + 1, 2)}
    labels = [row % 2 == 0 for row in range(rows)]
    known: dict[str, dict[str, list[Any]]] = {
        "SFT": {"text": answers},
        "DPO": pairs,
        "Reward": pairs,
        "KTO": {"prompt": prompts, "completion": answers, "label": labels},
        "GKD": {"messages": turns},
    }
    return known.get(name, {"prompt": prompts})


def length_of(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text) % 5) for text in completions]


def home_of(name: str) -> Any:
    """The module that has this trainer, which moves between releases."""
    if hasattr(trl, f"{name}Trainer"):
        return trl
    return importlib.import_module(f"trl.experimental.{name.lower()}")


def build(
    name: str,
    make_model: Callable[[str], Any],
    settings: dict[str, Any],
    is_lean: bool,
    rows: int = 8,
    length: int = 3,
    **more: Any,
) -> Any:
    """`make_model` is given the argument's name: "model", "ref_model" or "teacher_model"."""
    model, home = make_model("model"), home_of(name)
    own: dict[str, Any] = {"bf16": False, "report_to": [], "save_strategy": "no"}
    if name in ("GRPO", "RLOO", "Distillation"):
        own["max_completion_length"] = length + 1
    if name in ("GRPO", "RLOO"):
        own["num_generations"], more["reward_funcs"] = 4, length_of
    if name in ("DPO", "KTO") and "peft_config" not in more:
        more["ref_model"] = make_model("ref_model")
    if name in ("GKD", "Distillation"):
        more["teacher_model"] = make_model("teacher_model")
    if name == "GKD":
        own["max_new_tokens"] = length + 1
    cls = getattr(home, f"{name}Trainer")
    transformers.set_seed(0)
    return (leantrainer.make_lean(cls) if is_lean else cls)(
        model=model,
        args=getattr(home, f"{name}Config")(**own | settings),
        train_dataset=datasets.Dataset.from_dict(_columns(name, rows, length)),
        processing_class=tokenizer_of(model.config.vocab_size),
        **more,
    )

"""One training step of TRL's trainers and of hand-written losses, with and without leantrainer."""

import argparse
import contextlib
import functools
import importlib.util
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import leantrainer
import tables
from machine import first_device
from process_memory import peak_growth

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from head.written_losses import LOSSES, OF_TWO_HEADS, with_loss

VOCABULARY, WIDTH, ROWS, LENGTH = 32000, 64, 8, 128
Build = Callable[[dict[str, Any], bool], Any]  # from settings, and whether the trainer is lean


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    update: torch.Tensor


def model_for(role: str) -> Any:
    torch.manual_seed(len(role))
    width = WIDTH * 2 if role == "teacher_model" else WIDTH
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        initializer_range=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def lora(*more_targets: str) -> Any:
    targets = ["q_proj", "v_proj", *more_targets]
    return peft.LoraConfig(r=8, target_modules=targets, lora_dropout=0.1, task_type="CAUSAL_LM")


def plain(loss: str | None, adapter: Any, settings: dict[str, Any], is_lean: bool) -> Any:
    cls: Any = leantrainer.Trainer if is_lean else transformers.Trainer
    if loss:
        teacher = model_for("teacher_model").to(first_device()) if loss in OF_TWO_HEADS else None
        cls = with_loss(cls, LOSSES[loss], teacher)
    model = model_for("model")
    data = [
        {"input_ids": row, "labels": row} for row in torch.randint(3, VOCABULARY, (ROWS, LENGTH))
    ]
    model = peft.get_peft_model(model, adapter) if adapter else model
    return cls(model, transformers.TrainingArguments(**settings), train_dataset=data)


def of_trl(name: str, settings: dict[str, Any], is_lean: bool) -> Any:
    import trl_runs

    rows = ROWS // 2 if name in ("DPO", "KTO") else ROWS  # they run each row twice
    settings = settings | {"per_device_train_batch_size": rows}
    settings |= {"lmbda": 0.0} if name == "GKD" else {}
    return trl_runs.build(name, model_for, settings, is_lean, rows, LENGTH - 8, peft_config=lora())


def all_cases() -> dict[str, Build]:
    losses = {
        "Focal loss": "focal",
        "Entropy bonus and z-loss": "with_z_loss_and_entropy",
        "Preference loss": "preference",
        "KL and cross-entropy": "distillation",
        "Jensen-Shannon": "jensen_shannon",
        "Soft targets": "soft_targets",
    }
    trainers = ("SFT", "DPO", "KTO", "GRPO", "GKD") if importlib.util.find_spec("trl") else ()
    return {
        **{name: functools.partial(plain, loss, None) for name, loss in losses.items()},
        "LoRA on the head": functools.partial(plain, None, lora("lm_head")),
        "Plain Trainer with LoRA": functools.partial(plain, None, lora()),
        **{f"TRL's {name} with LoRA": functools.partial(of_trl, name) for name in trainers},
    }


def measure(build: Build, settings: dict[str, Any], is_lean: bool) -> Measurement:
    trainer, place = build(settings, is_lean), first_device()
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in trained]
    clock = time.perf_counter if place.type == "cuda" else time.process_time
    times = []

    def train() -> None:
        transformers.set_seed(0)
        start = clock()
        trainer.train()  # which ends by reading the loss, and so waits for a GPU
        times.append(clock() - start)

    peak = peak_growth(train, place)
    if is_lean and trainer.lean_report().fallbacks:
        raise SystemExit(f"a case was not fused:\n{trainer.lean_report()}")
    changes = [(new.detach() - old).flatten() for new, old in zip(trained, before, strict=True)]
    return Measurement(times[0], peak, torch.cat(changes))


def compare(build: Build, settings: dict[str, Any], turns: int) -> dict[str, str]:
    with contextlib.redirect_stdout(io.StringIO()):
        taken = [[measure(build, settings, side) for side in (False, True)] for _ in range(turns)]
    stock, ours = taken[-1]
    slow, fast = (min(turn[side].seconds for turn in taken) for side in (0, 1))
    return {
        "Stock": f"{tables.duration(slow)}, {tables.mib(stock.peak_bytes)}",
        "leantrainer": f"{tables.duration(fast)}, {tables.mib(ours.peak_bytes)}",
        "Speed-up": f"{slow / fast:.1f}",
        "Memory": f"{ours.peak_bytes / stock.peak_bytes:.0%}",
        "Error of the update": f"{(ours.update - stock.update).norm() / stock.update.norm():.0e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="runs only the cases whose names have one")
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "per_device_train_batch_size": ROWS,
            "max_steps": 1,
            "optim": "sgd",
            "learning_rate": 1.0,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": first_device().type == "cpu",
        }
        rows = [
            {"Case": name} | compare(build, settings, options.turns)
            for name, build in all_cases().items()
            if not options.words or any(word in name for word in options.words)
        ]
    tables.publish("token-losses", rows)


if __name__ == "__main__":
    main()

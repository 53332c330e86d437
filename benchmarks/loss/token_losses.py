"""Steps of TRL's trainers and of losses written in plain PyTorch, where the head is most of it."""

import importlib.util
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.passes import OURS, STOCK, Case
from benchmarks.harness.turns import Clock
from benchmarks.training import ticking
from benchmarks.training.architectures import Architecture
from benchmarks.training.trainers import with_own_loss

STUDENT = Architecture("Student", "llama", 1, 64, 128, 32000, 2, 2)
ROWS, LENGTH = 8, 64


def focal(logits: Tensor, labels: Tensor) -> Tensor:
    logs = logits.log_softmax(-1).gather(-1, labels[:, None])
    return -((1 - logs.exp()) ** 2 * logs).mean()


def entropy_and_z_loss(logits: Tensor, labels: Tensor) -> Tensor:
    negative_entropy = (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    z_loss = logits.logsumexp(-1).square().mean()
    return F.cross_entropy(logits, labels) + 0.1 * negative_entropy + 0.01 * z_loss


def distillation(logits: Tensor, labels: Tensor, teacher: Tensor) -> Tensor:
    soft = F.kl_div((logits / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")
    return F.cross_entropy(logits, labels) + 4 * soft


def jensen_shannon(logits: Tensor, _: Tensor, teacher: Tensor) -> Tensor:
    sides = [logits.log_softmax(-1), teacher.log_softmax(-1)]
    mixture = torch.stack([side + math.log(0.5) for side in sides]).logsumexp(0)
    first, second = (F.kl_div(mixture, x, reduction="batchmean", log_target=True) for x in sides)
    return (first + second) / 2


LOSSES: dict[str, Any] = {
    "focal": focal,
    "entropy": entropy_and_z_loss,
    "distillation": distillation,
    "jensen-shannon": jensen_shannon,
}


def model_for(role: str) -> Any:
    import transformers

    torch.manual_seed(len(role))
    sizes = replace(STUDENT, hidden=128, inner=256) if role == "teacher_model" else STUDENT
    config = sizes.config(2 * LENGTH)
    config.update({"initializer_range": 0.1, "tie_word_embeddings": False})
    return transformers.LlamaForCausalLM(config)


def lora(*more_targets: str) -> Any:
    import peft

    targets = ["q_proj", "v_proj", *more_targets]
    return peft.LoraConfig(r=8, target_modules=targets, lora_dropout=0.1, task_type="CAUSAL_LM")


@dataclass(frozen=True)
class TokenLoss:
    name: str  # a loss of this file, a trainer of TRL, or "adapted-head"
    is_lean: bool

    def _plain_trainer(self, settings: dict[str, Any], clock: Clock) -> Any:
        import peft
        import transformers

        import leantrainer

        cls: Any = leantrainer.Trainer if self.is_lean else transformers.Trainer
        needs_teacher = self.name in ("distillation", "jensen-shannon")
        teachers = [model_for("teacher_model").to(clock.place)] if needs_teacher else []

        def loss(model: Any, inputs: Any, labels: Tensor, _: Any) -> Tensor:
            with torch.no_grad():
                theirs = [teacher(**inputs).logits[:, :-1].flatten(0, 1) for teacher in teachers]
            ours = model(**inputs).logits[:, :-1].flatten(0, 1)
            return LOSSES[self.name](ours, labels.flatten(), *theirs)

        model = model_for("model")
        if self.name in LOSSES:
            cls = with_own_loss(cls, loss)
        else:
            model = peft.get_peft_model(model, lora("lm_head"))
        tokens = torch.randint(3, STUDENT.vocabulary, (ROWS * clock.steps, LENGTH))
        rows = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in tokens]
        trainer = cls(model, transformers.TrainingArguments(**settings), train_dataset=rows)
        trainer.teachers = teachers  # where leantrainer looks for them
        return trainer

    def __call__(self, clock: Clock) -> None:
        rows = ROWS // 2 if self.name in ("DPO", "KTO") else ROWS  # they run each row twice
        settings = ticking.quiet_arguments(clock) | {"per_device_train_batch_size": rows}
        if self.name.isupper():
            from benchmarks.loss import trl_runs

            settings |= {"lmbda": 0.0} if self.name == "GKD" else {}
            sizes = rows * clock.steps, LENGTH - 8
            trainer = trl_runs.build(
                self.name, model_for, settings, self.is_lean, *sizes, peft_config=lora()
            )
        else:
            trainer = self._plain_trainer(settings, clock)
        # GRPO's loss is zero but for rounding.
        ticking.train(trainer, clock, names=("grad_norm",))


def cases() -> dict[str, Case]:
    titles = {
        "focal": "Focal loss",
        "entropy": "Entropy bonus and z-loss",
        "distillation": "KL and cross-entropy",
        "jensen-shannon": "Jensen-Shannon",
        "adapted-head": "LoRA on the head",
    }
    if importlib.util.find_spec("trl"):
        titles |= {name: f"TRL's {name}" for name in ("SFT", "DPO", "KTO", "GRPO", "GKD")}
    return {
        name.lower(): Case(
            title, {side: {"": TokenLoss(name, side == OURS)} for side in (STOCK, OURS)}, steps=8
        )
        for name, title in titles.items()
    }

"""A head's loss and gradients, beside the peers and the bare products."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from benchmarks.harness.passes import FLOOR, Case
from benchmarks.harness.turns import Clock, Result
from benchmarks.loss import heads
from benchmarks.loss.heads import Head, bare_products, digest, make_inputs
from benchmarks.loss.peers import COMPILED, CONTENDERS, ON_A_GPU

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_FP16_LOSS_SCALE = 4096.0


@dataclass(frozen=True)
class Loss:
    head: Head
    contender: str
    setting: dict[str, Any] = field(default_factory=dict)

    def __call__(self, clock: Clock) -> None:
        head, inputs = self.head, make_inputs(self.head, clock.place)
        leaves = [item for item in inputs if item is not None and item.requires_grad]
        loss_of = (CONTENDERS | ON_A_GPU)[self.contender].loss
        results: list[torch.Tensor] = []

        def step() -> None:
            with torch.autocast(clock.place.type, head.dtype, enabled=head.has_fp32_weights):
                loss = loss_of(head, inputs, **self.setting)
            scaled = loss.float() * _FP16_LOSS_SCALE if head.dtype == torch.float16 else loss
            results.extend((loss.detach(), *torch.autograd.grad(scaled, leaves)))

        step()  # what importing and compiling keep is no part of the peak
        results.clear()
        clock.start(held=-sum(leaf.nbytes for leaf in leaves))  # nor are the gradients
        while True:
            step()
            clock.tick(lambda: Result([digest(results.pop()) for _ in range(1 + len(leaves))]))


@dataclass(frozen=True)
class BareProducts:
    head: Head

    def __call__(self, clock: Clock) -> None:
        multiply = bare_products(self.head, make_inputs(self.head, clock.place))
        clock.start()
        while True:
            multiply()
            clock.tick()


def _case(title: str, head: Head, place: torch.device, steps: int = 8) -> Case:
    if place.type == "cuda":
        head = replace(head, dtype=torch.float16) if head.dtype == torch.float32 else head
        steps = max(steps, 32)
    contenders: dict[str, dict[str, Any]] = {
        name: {
            ", ".join(f"{key}={x}" for key, x in setting.items()): Loss(head, name, setting)
            for setting in contender.settings
        }
        for name, contender in (CONTENDERS | (ON_A_GPU if place.type == "cuda" else {})).items()
        if head.kept < 1 or "kept rows" not in name
    }
    contenders[FLOOR] = {"": BareProducts(head)}
    tolerance = _TOLERANCES[head.dtype]
    return Case(title, contenders, steps, warm_up=1, tolerance=tolerance, uncounted=(COMPILED,))


def cases(place: torch.device) -> dict[str, Case]:
    def case(title: str, head: Head, rows_on_a_cpu: int) -> Case:
        return _case(
            title, replace(head, rows=rows_on_a_cpu) if place.type == "cpu" else head, place
        )

    return {
        "gpt2": case("GPT-2", heads.GPT2, 512),
        "qwen2": case("Qwen2-0.5B", heads.QWEN2, 128),
        "bert-mlm": case("BERT masked-LM", heads.BERT_MLM, 512),
        "two-labels": _case("Two labels", Head(32, 768, 2, has_bias=True), place, steps=1000),
    }


def more_cases(place: torch.device) -> dict[str, Case]:
    """These are sized for a GPU."""
    more = {
        "gpt2-masked": replace(heads.GPT2, kept=0.15),
        "gpt2-frozen": replace(heads.GPT2, is_frozen=True),
        "gpt2-long": replace(heads.GPT2, rows=20480),
        "gpt2-autocast": replace(heads.GPT2, dtype=torch.float16, has_fp32_weights=True),
        "gemma2": heads.GEMMA2,
        "many-labels": Head(256, 768, 200000, has_bias=True, is_multi_label=True),
    }
    if place.type == "cuda" and torch.cuda.get_device_capability(place) >= (8, 0):
        more["gpt2-bf16"] = replace(heads.GPT2, dtype=torch.bfloat16)
    return {name: _case(name, head, place) for name, head in more.items()}

"""A training script as its user wrote it, and its batches."""

import statistics
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from benchmarks.training.architectures import Architecture, scaled_cap

WARM_UP_STEPS = 2
IGNORED, END_OF_TEXT = -100, 2

Row = dict[str, Any]


def log_normal(count: int, median: int, sigma: float, longest: int) -> tuple[int, ...]:
    """Even quantiles in a random order, so that a few rows stand for a whole data set."""
    spread = statistics.NormalDist(sigma=sigma)
    scores = torch.tensor([spread.inv_cdf((index + 0.5) / count) for index in range(count)])
    lengths = (median * scores.exp()).round().clamp(2, longest).long()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return tuple(lengths[order].tolist())


@dataclass(frozen=True)
class Run:
    """Sizes are the real ones until `scaled`."""

    title: str
    architecture: Architecture
    task: Literal["classify", "language", "pairs"]
    batch: int
    lengths: tuple[int, ...]  # of the rows, which repeat. One length makes all rows alike.
    steps: int = 16
    padded_length: int = 0  # or 0 to pad to the batch's longest row
    prompt_share: float = 0.0  # of each row, which has no labels
    lora_rank: int = 0
    in_4_bits: bool = False
    checkpoints: bool = False
    has_own_loss: bool = False
    fp16: bool = True  # mixed precision, on a GPU
    stand_in: Architecture | None = None  # takes the place of all scaling, and of the cap
    divisor: int = 1
    cap: int = 0

    def scaled(self, divisor: int) -> "Run":
        if self.stand_in:
            return replace(self, architecture=self.stand_in) if divisor > 1 else self
        return replace(
            self,
            architecture=self.architecture.scaled(divisor),
            lengths=tuple(max(length // divisor, 2) for length in self.lengths),
            padded_length=self.padded_length // divisor,
            lora_rank=self.lora_rank // divisor,
            divisor=divisor,
            cap=scaled_cap(divisor),
        )

    @property
    def cycle(self) -> int:
        return max(len(self.lengths) // self.batch, 1)

    def rows(self, steps: int, is_grouped: bool = False) -> list[Row]:
        """Sorting stands in for length grouping, whose sampler needs many rows to do as well.

        The warm-up is never sorted, so that its losses can be compared.
        """
        generator, count = torch.Generator().manual_seed(0), self.cycle * self.batch
        rows = [self._row(length, generator) for length in (self.lengths * count)[:count]]
        timed = sorted(rows, key=lambda row: -len(row["input_ids"])) if is_grouped else rows
        warm_up = (rows * WARM_UP_STEPS)[: WARM_UP_STEPS * self.batch]
        return (warm_up + timed * steps)[: steps * self.batch]

    def _row(self, length: int, generator: torch.Generator) -> Row:
        words, prompt = self.architecture.vocabulary, round(self.prompt_share * length)
        tokens, others = torch.randint(3, words, (2, length), generator=generator).tolist()
        if self.task == "classify":
            return {"input_ids": tokens, "labels": tokens[0] % 2}
        tokens[-1] = others[-1] = END_OF_TEXT
        row = {"input_ids": tokens, "labels": [IGNORED] * prompt + tokens[prompt:]}
        return row | {"rejected": others[prompt:]} if self.task == "pairs" else row

    def collate(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        if self.task == "pairs":  # the chosen answers, and then the rejected ones
            rows = rows + [
                {name: row[name][: -len(row["rejected"])] + row["rejected"] for name in row}
                for row in rows
            ]
        width = self.padded_length or max(len(row["input_ids"]) for row in rows)

        def column(name: str, filler: int) -> torch.Tensor:
            cells = (row[name] for row in rows)
            return torch.tensor(
                [x + [filler] * (width - len(x)) if isinstance(x, list) else x for x in cells]
            )

        tokens = column("input_ids", 0)
        mask = (tokens != 0).long()
        return {"input_ids": tokens, "attention_mask": mask, "labels": column("labels", IGNORED)}

"""An estimate, as numbers, a table and HTML."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from leantrainer.base.sizes import format_size
from leantrainer.estimation.memory_tracker import Usage
from leantrainer.estimation.step_time import StepTime
from leantrainer.estimation.streamed_weights import StreamedWeights
from leantrainer.paging.placement import Placement
from leantrainer.schedule.plan import Schedule

_WIDTH = 88
_NOTABLE_WAIT = 0.1  # of a step
_FIGURE = "text-align:right;padding-left:2em"


class RunEstimate(NamedTuple):
    """One trainer's run. `usage` is what the device holds for the whole batch in one pass."""

    usage: Usage
    fits: bool
    largest_batch: int  # in one pass, with a tenth of the memory spare
    recovery: str | None = None  # how a batch that is too large is made to fit
    recovery_bytes: int | None = None
    # Under the plan that fits, or under the leanest if none does.
    gpu_bytes: int = 0
    ram_bytes: int = 0
    disk_bytes: int = 0
    paging: Placement | None = None
    schedule: Schedule | None = None  # which `recovery` describes
    streamed: StreamedWeights | None = None
    offloaded_bytes: int = 0
    step_time: StepTime | None = None  # modelled

    def to_dict(self) -> dict[str, Any]:
        sizes = {f"{name}_bytes": size for name, size in self.usage._asdict().items()}
        others = {name: value for name, value in self._asdict().items() if name != "usage"}
        for name in ("schedule", "streamed", "step_time"):
            others[name] = others[name] and others[name]._asdict()
        if paging := self.paging:
            others["paging"] = {
                "gradients": paging.gradients._asdict(),
                "state": paging.state._asdict(),
                "moved_bytes": paging.moved,
            }
        return sizes | others


def _paging_sentence(paging: Placement) -> str:
    tiers = ((paging.ram, "RAM"), (paging.disk, "disk"))
    where = " and ".join(f"{format_size(size)} to {name}" for size, name in tiers if size)
    what = "gradients and optimizer state" if paging.gradients.paged else "optimizer state"
    return f"It pages {what}, {where}, which moves {format_size(paging.moved)} a step."


def _streaming_sentence(weights: StreamedWeights) -> str:
    tiers = ((weights.ram, "RAM"), (weights.files, "disk"))
    where = " and ".join(f"{format_size(size)} from {name}" for size, name in tiers if size)
    return f"It streams the weights that do not fit, {where}."


def _duration(seconds: float) -> str:
    unit, scale = ("minutes", 60) if seconds >= 120 else ("s", 1)
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"


def _time_sentence(time: StepTime) -> str:
    sentence = f"A step is modelled at roughly {_duration(time.total)}"
    if time.waiting < _NOTABLE_WAIT * time.total:
        return f"{sentence}."
    return f"{sentence}, of which {_duration(time.waiting)} is spent waiting for copies."


@dataclass(frozen=True, kw_only=True, repr=False)
class Estimate:
    """Prints as a table, and shows as HTML in a notebook."""

    model: str
    task: str
    batch_size: int
    seq_len: int
    row: str  # what each row of the batch holds
    precision: str
    optimizer: str
    eval_rows: int
    lora_rank: int | None
    quantization: str | None
    checkpointing: bool
    accumulation: int
    device: str
    capacity_bytes: int
    host_bytes: int
    stock: RunEstimate
    lean: RunEstimate
    notes: tuple[str, ...]
    remedies: tuple[str, ...]  # changes that were counted to fit, if ours does not

    @property
    def stock_bytes(self) -> int:
        return self.stock.usage.peak

    @property
    def lean_bytes(self) -> int:
        return self.lean.usage.peak

    @property
    def plan(self) -> str | None:
        """How our trainer would run it. None if it does not fit."""
        if not self.lean.fits:
            return None
        sentences = (
            f"leantrainer takes {self.lean.recovery or 'the whole batch in one pass'}.",
            _streaming_sentence(self.lean.streamed) if self.lean.streamed else "",
            _paging_sentence(self.lean.paging) if self.lean.paging else "",
        )
        return " ".join(filter(None, sentences))

    def to_dict(self) -> dict[str, Any]:
        sides = {"stock": self.stock.to_dict(), "lean": self.lean.to_dict()}
        peaks = {"stock_bytes": self.stock_bytes, "lean_bytes": self.lean_bytes}
        words = {"plan": self.plan, "notes": list(self.notes), "remedies": list(self.remedies)}
        return vars(self) | sides | peaks | words

    def _title(self) -> list[str]:
        machine = f"{self.device} with {format_size(self.capacity_bytes)}"
        if self.device != "cpu":
            machine += f", and {format_size(self.host_bytes)} of free RAM"
        settings = (
            f"{self.batch_size} x {self.row}",
            self.precision,
            self.optimizer,
            self.lora_rank and f"LoRA of rank {self.lora_rank}",
            self.quantization and f"{self.quantization} weights",
            self.checkpointing and "checkpointing",
            self.accumulation > 1 and f"{self.accumulation} batches a step",
            self.eval_rows and f"{self.eval_rows} eval rows",
        )
        given = ", ".join(str(setting) for setting in settings if setting)
        return [f"Estimate for {self.model} on {machine}", given]

    def _rows(self) -> list[tuple[str, ...]]:
        sides = (self.stock, self.lean)
        names = [*map(str.capitalize, Usage._fields[:-1]), "Peak in one pass"]
        sizes = list(zip(names, self.stock.usage, self.lean.usage, strict=True))
        needs = [
            ("GPU needed", self.stock.gpu_bytes, self.lean.gpu_bytes),
            ("RAM needed", self.stock.ram_bytes, self.lean.ram_bytes),
            ("Disk needed", self.stock.disk_bytes, self.lean.disk_bytes),
        ][self.device == "cpu" :]
        return [
            ("", "Stock", "leantrainer"),
            *((name, format_size(a), format_size(b)) for name, a, b in sizes),
            ("Largest batch", *(str(side.largest_batch) for side in sides)),
            *((name, format_size(a), format_size(b)) for name, a, b in needs),
            ("Fits", *("yes" if side.fits else "no" for side in sides)),
        ]

    def _remarks(self) -> Iterator[str]:
        if self.plan:
            yield f"Plan: {self.plan}"
            if self.lean.step_time:
                yield _time_sentence(self.lean.step_time)
        elif self.remedies:
            yield "No plan fits. Any one of these changes would fit:"
            yield from (f"- {remedy}" for remedy in self.remedies)
        else:
            yield "No plan fits, and none of the usual changes is enough. Use a smaller model."
        yield from self.notes
        method = "Counted" if self.device == "cpu" else "Counted with a model of CUDA"
        yield f"{method}, not measured. The parts peak at different moments."
        yield "The largest batch and any change that is offered leave a tenth of the memory spare."

    def __repr__(self) -> str:
        table = [f"{name:<16}{stock:>11}{lean:>13}" for name, stock, lean in self._rows()]
        remarks = (textwrap.fill(remark, _WIDTH) for remark in self._remarks())
        return "\n".join([*self._title(), "", *table, "", *remarks])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{name}</th>'
            + "".join(f'<{tag} style="{_FIGURE}">{cell}</{tag}>' for cell in cells)
            + "</tr>"
            for index, (name, *cells) in enumerate(self._rows())
            for tag in ["td" if index else "th"]
        )
        title, remarks = (
            "<br>".join(map(html.escape, text)) for text in (self._title(), self._remarks())
        )
        return f"<p>{title}</p><table>{rows}</table><p>{remarks}</p>"

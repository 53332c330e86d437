"""Memory over the steps, drawn in characters."""

from typing import NamedTuple

from leantrainer.base.sizes import format_size
from leantrainer.report.history import MemoryHistory

_HEIGHT = 6
_WIDEST = 80
_WIDEST_BAR = 6
_MARGIN = len("1023.9 MiB")
_LIMIT_LABEL = " limit"


class Glyphs(NamedTuple):
    fills: str  # from an empty cell to a full one
    axis: str
    corner: str
    floor: str
    limit: str
    training: str
    evaluation: str


BLOCKS = Glyphs(" ▁▂▃▄▅▆▇█", "│", "└", "─", "▔", "▲", "△")
ASCII = Glyphs(" .:#", "|", "+", "-", "-", "^", "e")


def _plot(memory: MemoryHistory, sizes: list[int], glyphs: Glyphs) -> list[str]:
    full = len(glyphs.fills) - 1
    heights = [max(round(size / memory.ceiling * _HEIGHT * full), 1) for size in sizes]
    limit = memory.limit_in_view
    limit_row = (limit * _HEIGHT - 1) // memory.ceiling if limit else None
    lines = []
    for row in reversed(range(_HEIGHT)):
        cells = "".join(glyphs.fills[min(max(height - row * full, 0), full)] for height in heights)
        if row == limit_row:
            cells = cells.replace(" ", glyphs.limit) + _LIMIT_LABEL
        is_labelled = row + 1 in (_HEIGHT, _HEIGHT // 2)
        label = format_size(memory.ceiling * (row + 1) / _HEIGHT) if is_labelled else ""
        lines.append(f"{label:>{_MARGIN}} {glyphs.axis}{cells}".rstrip())
    return lines


def draw(memory: MemoryHistory, width: int, glyphs: Glyphs) -> list[str]:
    indent = " " * (_MARGIN + 2)
    room = min(width, _WIDEST) - len(indent) - len(_LIMIT_LABEL)
    bars = memory.bars(room)
    bar_width = min(room // len(bars), _WIDEST_BAR)
    sizes = [bar.size for bar in bars for _ in range(bar_width)]

    floor, legend = [glyphs.floor] * len(sizes), {}
    for recovery in sorted(memory.recoveries, key=lambda item: item.in_training):
        start = memory.bar_of(recovery.step, len(bars)) * bar_width
        if recovery.in_training:
            floor[start + (bar_width - 1) // 2] = glyphs.training
            legend[glyphs.training] = "recovery in training"
        else:
            floor[start + bar_width - 1] = glyphs.evaluation
            legend[glyphs.evaluation] = "recovery in evaluation"

    first = str(memory.first_step)
    last = f" {memory.last_step}" if memory.steps > 1 else ""
    lines = [
        *_plot(memory, sizes, glyphs),
        f"{0:>{_MARGIN}} {glyphs.corner}{''.join(floor)}",
        f"{'step':>{_MARGIN}}  {first}{last.rjust(len(sizes) - len(first))}".rstrip(),
    ]
    if legend:
        lines.append(indent + "  ".join(map(" ".join, reversed(legend.items()))))
    if not all(bar.is_exact for bar in bars):
        lines.append(f"{indent}A step below an earlier peak shows only a lower bound.")
    return lines

"""The report as text that fits the terminal's width and encoding."""

import shutil
import sys
import textwrap

from leantrainer.report import text_chart
from leantrainer.report.entries import HEADINGS, Paragraph, Row
from leantrainer.report.history import MemoryHistory

_NARROWEST = 60
_WIDEST_PART = 24


def _wrap(text: str, width: int, lead: str = "") -> list[str]:
    """`text` after `lead`, with its further lines under its first."""
    first, *rest = textwrap.wrap(text, width - len(lead), break_on_hyphens=False) or [""]
    return [(lead + first).rstrip(), *(" " * len(lead) + line for line in rest)]


def _table(rows: list[Row], width: int) -> list[str]:
    rows = [HEADINGS, *rows]
    part_width = max(len(row.part) for row in rows if len(row.part) <= _WIDEST_PART)
    how_width = max(len(row.how) for row in rows)
    calls_width = max(len(row.calls) for row in rows)
    lines = []
    for part, how, calls, detail in rows:
        if len(part) > part_width:  # a long name takes a line of its own
            lines += _wrap(part, width)
            part = ""
        lead = f"{part:<{part_width}}  {how:<{how_width}}  {calls:>{calls_width}}  "
        lines += _wrap(detail, max(width, len(lead) + 1), lead)
    return lines


def _printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _bullets(items: list[str], width: int) -> list[str]:
    return [line for item in items for line in _wrap(_printable(item), width, "* ")]


def render(
    summary: list[Paragraph], memory: MemoryHistory | None, rows: list[Row], notes: list[str]
) -> str:
    width = max(shutil.get_terminal_size().columns, _NARROWEST)
    sections = [
        [*_wrap(_printable(headline), width), *_bullets(points, width)]
        for headline, *points in summary
    ]
    if memory:
        blocks = "".join(text_chart.BLOCKS)
        glyphs = text_chart.BLOCKS if _printable(blocks) == blocks else text_chart.ASCII
        chart = text_chart.draw(memory, width, glyphs)
        sections.append([*_wrap(memory.headline(), width), *chart])
    if rows:
        sections.append(_table([Row(*map(_printable, row)) for row in rows], width))
    if notes:
        sections.append(_bullets(notes, width))
    return "\n\n".join(map("\n".join, sections))

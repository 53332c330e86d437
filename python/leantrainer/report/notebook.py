"""The report as HTML with no scripts, in the colours of the page around it."""

from html import escape

from leantrainer.report import svg_chart
from leantrainer.report.entries import HEADINGS, Paragraph, Row
from leantrainer.report.history import MemoryHistory

_NARROWEST = 520  # below which the chart cannot be read, so a narrower output scrolls
_CELL = "padding:4px 16px 4px 0;vertical-align:top;border-bottom:1px solid #8884"
_COLUMNS = Row(
    part="text-align:left",
    how="text-align:left",
    calls="text-align:right",
    detail="text-align:left;overflow-wrap:anywhere;min-width:16em;width:55%",
)


def _breakable(text: str) -> str:
    """A module's long name breaks at its dots."""
    return escape(text).replace(".", ".<wbr/>")


def _row(row: Row, tag: str) -> str:
    texts = _breakable(row.part), *map(escape, row[1:])
    cells = (
        f'<{tag} style="{_CELL};{style}">{text}</{tag}>'
        for text, style in zip(texts, _COLUMNS, strict=True)
    )
    return f'<tr style="background:none">{"".join(cells)}</tr>'


def _heading(text: str) -> str:
    return f'<p style="margin:12px 0 4px"><b>{escape(text)}</b></p>'


def _bullets(items: list[str]) -> str:
    listed = "".join(f'<li style="margin:2px 0">{escape(item)}</li>' for item in items)
    return f'<ul style="margin:4px 0;padding-left:1.2em;overflow-wrap:anywhere">{listed}</ul>'


def render(
    summary: list[Paragraph], memory: MemoryHistory | None, rows: list[Row], notes: list[str]
) -> str:
    parts = [_heading(headline) + _bullets(points) for headline, *points in summary]
    if memory:
        parts.append(_heading(memory.headline()))
        parts.append(svg_chart.draw(memory))
    if rows:
        parts.append(
            '<table style="border-collapse:collapse;table-layout:auto;width:100%;margin:12px 0;'
            f'color:inherit;font-size:inherit"><thead>{_row(HEADINGS, "th")}</thead>'
            f"<tbody>{''.join(_row(row, 'td') for row in rows)}</tbody></table>"
        )
    if notes:
        parts.append(_bullets(notes))
    if not parts:
        return ""
    # Without these classes a notebook typesets whatever lies between two dollar signs.
    style = f"min-width:{_NARROWEST}px;max-width:{svg_chart.WIDTH}px"
    opening = f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
    return f"{opening}{''.join(parts)}</div>"

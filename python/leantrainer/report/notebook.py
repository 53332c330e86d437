"""The report as HTML with no scripts, in the colours of the page around it."""

from html import escape

from leantrainer.report import svg_chart
from leantrainer.report.entries import HEADINGS, Row
from leantrainer.report.history import MemoryHistory

_CELL = "padding:4px 16px 4px 0;vertical-align:top;border-bottom:1px solid #8884"
_COLUMNS = Row(
    part="text-align:left;overflow-wrap:anywhere;min-width:10em",
    how="text-align:left",
    calls="text-align:right",
    detail="text-align:left;overflow-wrap:anywhere;min-width:50%",
)


def _row(row: Row, tag: str) -> str:
    cells = (
        f'<{tag} style="{_CELL};{style}">{escape(text)}</{tag}>'
        for text, style in zip(row, _COLUMNS, strict=True)
    )
    return f'<tr style="background:none">{"".join(cells)}</tr>'


def _heading(text: str) -> str:
    return f'<p style="margin:12px 0 4px"><b>{escape(text)}</b></p>'


def _bullets(items: list[str]) -> str:
    listed = "".join(f'<li style="margin:2px 0">{escape(item)}</li>' for item in items)
    return f'<ul style="margin:4px 0;padding-left:1.2em;overflow-wrap:anywhere">{listed}</ul>'


def render(
    summary: list[str], memory: MemoryHistory | None, rows: list[Row], notes: list[str]
) -> str:
    parts = [_heading(summary[0]), _bullets(summary[1:])] if summary else []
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
    opening = f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:{svg_chart.WIDTH}px">'
    return f"{opening}{''.join(parts)}</div>"

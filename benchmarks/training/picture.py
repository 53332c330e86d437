"""The README's picture: each run's speed as bars, in plain SVG."""

from html import escape

from benchmarks.harness.passes import CONTROL, OURS, Entry, Measurement

_WIDTH, _LINE, _BARS_AT, _LONGEST = 760, 17, 320, 300
_OUR_COLOR, _THEIR_COLOR, _FAILURE_COLOR = "#1a7f5a", "#999", "#b3261e"


def _text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>'


def _bar(y: int, name: str, entry: Entry, peer: float, fastest: float) -> list[str]:
    label = _text(_BARS_AT - 8, y, name, 'text-anchor="end"')
    if entry.failure:
        return [label, _text(_BARS_AT, y, escape(entry.failure), f'fill="{_FAILURE_COLOR}"')]
    length = _LONGEST * fastest / entry.seconds
    color = _OUR_COLOR if name.startswith(OURS) else _THEIR_COLOR
    bar = f'<rect x="{_BARS_AT}" y="{y - 11}" width="{length:.0f}" height="13" fill="{color}"/>'
    return [label, bar, _text(_BARS_AT + length + 6, y, f"{peer / entry.seconds:.2f}")]


def picture(results: list[Measurement], title: str) -> str:
    y = 24
    parts = [_text(12, y, title, 'font-weight="bold" font-size="14"')]
    for case in results:
        y += 10
        parts.append(_text(12, y + _LINE, case.title, 'font-weight="bold"'))
        shown = {name: entry for name, entry in case.entries.items() if name != CONTROL}
        seconds = {name: entry.seconds for name, entry in shown.items() if not entry.failure}
        fastest = min(seconds.values(), default=0)
        peer = min((x for name, x in seconds.items() if OURS not in name), default=fastest)
        for name, entry in shown.items():
            y += _LINE
            parts += _bar(y, name, entry, peer, fastest)
    size = f'width="{_WIDTH}" height="{y + 14}"'
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>\n<rect {size} fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])

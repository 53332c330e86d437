"""The README's picture: a bar for each run, from the line of equal speed, in plain SVG."""

import math
from collections.abc import Mapping
from html import escape

_WIDTH, _LINE, _LABELS_END, _EQUAL_AT = 720, 26, 270, 430
_DOUBLING = 240  # pixels. On this scale, half and twice the speed are equally far from the line
_ROOM_LEFT, _ROOM_RIGHT = 115, 240  # a longer bar is cut off, and its figure still shows
_GAIN_COLOR, _LOSS_COLOR, _FAINT_COLOR = "#1a7f5a", "#b3261e", "#666"
_RIGHT_ALIGNED = 'text-anchor="end"'


def _text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def _bar(y: int, speed: float | str) -> list[str]:
    if isinstance(speed, str):
        return [_text(_EQUAL_AT + 6, y, speed)]
    length = min(abs(math.log2(speed)) * _DOUBLING, _ROOM_LEFT if speed < 1 else _ROOM_RIGHT)
    start = _EQUAL_AT - length if speed < 1 else _EQUAL_AT
    color = _LOSS_COLOR if speed < 1 else _GAIN_COLOR
    bar = f'<rect x="{start:.0f}" y="{y - 13}" width="{length:.0f}" height="17" fill="{color}"/>'
    if speed < 1:
        return [bar, _text(start - 6, y, f"{speed:.2f}x", _RIGHT_ALIGNED)]
    return [bar, _text(start + length + 6, y, f"{speed:.2f}x")]


def picture(speeds: Mapping[str, float | str], title: str, subtitle: str) -> str:
    """Words stand where a run has no speed to compare."""
    faint, top = f'fill="{_FAINT_COLOR}"', 76
    parts = [
        _text(12, 24, title, 'font-weight="bold" font-size="15"'),
        _text(12, 44, subtitle, faint),
        _text(_EQUAL_AT - 6, top, "slower", f"{faint} {_RIGHT_ALIGNED}"),
        _text(_EQUAL_AT + 6, top, "faster", faint),
    ]
    y = top
    for name, speed in speeds.items():
        y += _LINE
        parts += [_text(_LABELS_END, y, name, _RIGHT_ALIGNED), *_bar(y, speed)]
    parts.append(f'<path d="M{_EQUAL_AT} {top - 12}V{y + 8}" stroke="{_FAINT_COLOR}"/>')
    size = f'width="{_WIDTH}" height="{y + 20}"'
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>\n<rect {size} fill="#fff"/>'
    return "\n".join([head, *parts, "</svg>\n"])

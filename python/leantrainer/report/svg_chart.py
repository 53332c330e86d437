"""Memory over the steps, as inline SVG with a legend."""

import itertools
from html import escape

from leantrainer.report.history import MemoryHistory, Peak

WIDTH = 720
_HEIGHT = 204
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 696, 22, 168
_MOST_BARS = 158
_MOST_BARS_WITH_GAPS = 80
_WIDEST_BAR = 64
# Mid-tones, which show on white and on black. Text takes the page's own colour.
_BLUE, _ORANGE, _RED = "#3b8bd9", "#e07b00", "#e5484d"
_PALE = 0.5


def _round_interval(extent: float, most_ticks: int) -> int:
    intervals = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    return next(interval for interval in intervals if interval * most_ticks >= extent)


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="currentColor">{text}</text>'


def _rule(y: float, style: str) -> str:
    return f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" {style}/>'


class _Chart:
    def __init__(self, memory: MemoryHistory) -> None:
        self.memory = memory
        self.bars = memory.bars(_MOST_BARS)
        self.bar_width = (_RIGHT - _LEFT) / len(self.bars)

    def x(self, step: int) -> float:
        return _LEFT + (self.memory.bar_of(step, len(self.bars)) + 0.5) * self.bar_width

    def y(self, size: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * size / self.memory.ceiling

    def size_axis(self) -> list[str]:
        ceiling = self.memory.ceiling
        unit, name = (2**30, "GiB") if ceiling >= 3 * 2**30 else (2**20, "MiB")
        shapes = []
        for size in range(0, ceiling + 1, unit * _round_interval(ceiling / unit, 6)):
            shapes.append(_rule(self.y(size), 'stroke="currentColor" opacity="0.18"'))
            text = f"{size // unit} {name}" if size else "0"
            shapes.append(_label(_LEFT - 6, self.y(size) + 4, text, "end"))
        return shapes

    def step_axis(self) -> list[str]:
        first, last = self.memory.first_step, self.memory.last_step
        interval = _round_interval(self.memory.steps, 8)
        round_steps = range(last - last % interval, first + interval // 2, -interval)
        ticks = [_label(self.x(step), _HEIGHT - 6, str(step), "middle") for step in round_steps]
        start = _label(self.x(first), _HEIGHT - 6, str(first), "middle")
        return [_label(0, _HEIGHT - 6, "step", "start"), start, *ticks]

    def bar(self, index: int, peak: Peak) -> str:
        gap = self.bar_width / 8 if len(self.bars) <= _MOST_BARS_WITH_GAPS else 0
        gap = max(gap, self.bar_width - _WIDEST_BAR)
        top = self.y(peak.size)
        return (
            f'<rect x="{_LEFT + index * self.bar_width + gap / 2:.2f}" y="{top:.1f}" '
            f'width="{self.bar_width - gap:.2f}" height="{_BOTTOM - top:.1f}" fill="{_BLUE}" '
            f'opacity="{1 if peak.is_exact else _PALE}" shape-rendering="crispEdges"/>'
        )

    def limit(self) -> list[str]:
        if not (limit := self.memory.limit_in_view):
            return []
        return [
            _rule(self.y(limit), f'stroke="{_RED}" stroke-width="1.5" stroke-dasharray="6 4"'),
            _label(_RIGHT, self.y(limit) - 6, "limit", "end"),
        ]

    def recoveries(self) -> list[str]:
        shapes = []
        for item in dict.fromkeys(self.memory.recoveries):
            # An evaluation comes after its step.
            x = self.x(item.step) + (0 if item.in_training else self.bar_width / 2)
            if item.step < self.memory.first_step:
                x = _LEFT
            shapes.append(
                f'<path d="M{x:.1f} {_BOTTOM + 4}l5.5 10h-11z" stroke="{_ORANGE}" '
                f'stroke-width="1.5" fill="{_ORANGE if item.in_training else "transparent"}">'
                f"<title>{escape(f'{item.when}: {item.plan}')}</title></path>"
            )
        return shapes

    def legend(self) -> str:
        exact = {bar.is_exact for bar in self.bars}
        training = {item.in_training for item in self.memory.recoveries}
        keys = [
            (True in exact, "&#9632;", _BLUE, "peak"),
            (False in exact, "&#9632;", f"{_BLUE};opacity:{_PALE}", "lower bound"),
            (True in training, "&#9650;", _ORANGE, "recovery in training"),
            (False in training, "&#9651;", _ORANGE, "recovery in evaluation"),
        ]
        return " ".join(
            '<span style="white-space:nowrap;margin-right:1em">'
            f'<span style="color:{colour}">{symbol}</span> {meaning}</span>'
            for is_used, symbol, colour, meaning in keys
            if is_used
        )


def draw(memory: MemoryHistory) -> str:
    chart = _Chart(memory)
    shapes = [
        *chart.size_axis(),
        *chart.step_axis(),
        *itertools.starmap(chart.bar, enumerate(chart.bars)),
        *chart.limit(),
        *chart.recoveries(),
    ]
    return (
        f'<svg viewBox="0 0 {WIDTH} {_HEIGHT}" role="img" aria-label="{escape(memory.headline())}" '
        f'font-size="12" style="display:block;width:100%;height:auto">{"".join(shapes)}</svg>'
        f'<div style="font-size:12px;text-align:center">{chart.legend()}</div>'
    )

"""The two tables of timed cases: every detail for the terminal, and a row a case for the docs."""

from collections.abc import Iterable, Iterator

from benchmarks.harness.passes import CONTROL, EDITED, FLOOR, OURS, Entry, Measurement
from benchmarks.harness.tables import Row, duration, mib

NOISE = 0.03  # the most by which a contender may differ from itself


def _drift(case: Measurement) -> float | None:
    if not (case.twin and case.entries[CONTROL].seconds and case.entries[case.twin].seconds):
        return None
    return abs(case.entries[CONTROL].seconds / case.entries[case.twin].seconds - 1)


def control_cell(case: Measurement) -> str:
    if (gap := _drift(case)) is None:
        return "**did not finish**"
    verdict = f"within {gap:.1%}" if gap <= NOISE else f"**did not match itself: {gap:.1%} apart**"
    return verdict if case.did_alternate else f"{verdict}, one run after the other"


def _noise_cell(case: Measurement) -> str:
    if (gap := _drift(case)) is None:
        return "unknown"
    return f"{gap:.1%}" if gap <= NOISE else f"**{gap:.1%}**"


def speed_over(case: Measurement, other: Entry) -> float | None:
    """None unless both finished."""
    ours = case.entries[OURS].seconds
    return other.seconds / ours if other.seconds and ours else None


def is_loss(speed: float | None) -> bool:
    return speed is not None and round(speed, 2) < 1 - NOISE


def our_speed(case: Measurement, other: Entry) -> str:
    """A loss beyond the noise is in bold."""
    if (speed := speed_over(case, other)) is None:
        return ""
    return f"**{speed:.2f}**" if is_loss(speed) else f"{speed:.2f}"


def fastest_peer(case: Measurement) -> str:
    """Of those that do the script's whole job. If none finished, the last."""
    others = (CONTROL, EDITED, FLOOR)
    peers = [name for name in case.entries if name not in others and not name.startswith(OURS)]
    finished = [name for name in peers if case.entries[name].seconds]
    return min(finished, key=lambda name: case.entries[name].seconds, default=peers[-1])


def detail_rows(case: Measurement) -> Iterator[Row]:
    title = case.title
    for name, entry in case.entries.items():
        row = {"Case": title, "Contender": name, "Set-up": entry.result.plan or entry.setup}
        row["Step"], title = entry.failure or duration(entry.seconds), ""
        row["Our speed over theirs"] = "" if name in (OURS, CONTROL) else our_speed(case, entry)
        if name == CONTROL:
            row["Set-up"] = f"{case.twin} again: {control_cell(case)}"
        elif not entry.failure:
            row |= {"Warm-up": duration(entry.warm_up_seconds), "Peak": mib(entry.peak_bytes)}
            if counts := entry.counts:
                row["GFLOPs"] = f"{float(f'{counts.flops / 1e9:.3g}'):g}"
                row |= {"Saved": mib(counts.saved_bytes), "Waits": str(counts.waits)}
            row["Difference"] = "" if entry.difference is None else f"{entry.difference:.0e}"
        yield row


def _peak_cell(entry: Entry) -> str:
    return "-" if entry.failure else mib(entry.peak_bytes).removesuffix(" MiB")


def _brief_row(case: Measurement, name: str) -> dict[str, str]:
    """The first contender is the script as it was written, and `name` is another or the same."""
    ours, stock, peer = case.entries[OURS], next(iter(case.entries.values())), case.entries[name]
    row = {"Case": case.title, "Step": ours.failure or duration(ours.seconds)}
    row |= {"Over stock": stock.failure or our_speed(case, stock), "Best peer": "", "Over it": ""}
    if peer is not stock:
        is_stock_code = name.startswith("Stock") and peer.setup
        row["Best peer"] = peer.setup if is_stock_code else name
        row["Over it"] = peer.failure or our_speed(case, peer)
    row["Peak MiB, ours/theirs"] = f"{_peak_cell(ours)}/{_peak_cell(peer)}"
    return row | {"Noise": _noise_cell(case)}


def brief_rows(cases: Iterable[Measurement]) -> list[Row]:
    """An edited script has a row of its own. A column with nothing in it is left out."""
    rows = []
    for case in cases:
        rows.append(_brief_row(case, fastest_peer(case)))
        if EDITED in case.entries:
            repeated = {"Step": "", "Over stock": "", "Noise": ""}
            rows.append(_brief_row(case, EDITED) | repeated | {"Case": "The same, edited"})
    used = {title for row in rows for title, cell in row.items() if cell}
    return [{title: cell for title, cell in row.items() if title in used} for row in rows]

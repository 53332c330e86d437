"""The one table in which every timed case is shown."""

from collections.abc import Iterator

from benchmarks.harness.passes import CONTROL, OURS, Entry, Measurement
from benchmarks.harness.tables import Row, duration, mib

NOISE = 0.03  # the most by which a contender may differ from itself


def control_cell(case: Measurement) -> str:
    if not (case.twin and case.entries[CONTROL].seconds and case.entries[case.twin].seconds):
        return "**did not finish**"
    gap = abs(case.entries[CONTROL].seconds / case.entries[case.twin].seconds - 1)
    verdict = f"within {gap:.1%}" if gap <= NOISE else f"**did not match itself: {gap:.1%} apart**"
    return verdict if case.did_alternate else f"{verdict}, one run after the other"


def our_speed(case: Measurement, other: Entry) -> str:
    """A loss beyond the noise is in bold."""
    if not (other.seconds and case.entries[OURS].seconds):
        return ""
    ratio = other.seconds / case.entries[OURS].seconds
    return f"**{ratio:.2f}**" if round(ratio, 2) < 1 - NOISE else f"{ratio:.2f}"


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

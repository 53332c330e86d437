"""Markdown tables of results, and their marked places in the docs.

A page marks a place with the two lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import os
import re
from collections.abc import Mapping, Sequence

from benchmarks.harness.machine import ROOT, describe_machine, first_device

WRITES_DOCS = "BENCH_WRITES_DOCS"  # a variable, so that it reaches the scripts

Row = Mapping[str, object]  # a column's title -> the cell


def markdown(rows: Sequence[Row]) -> str:
    """Aligned, so that it reads in a terminal too. A row may leave cells out."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, *([str(row.get(title, "")) for title in titles] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def show_details(rows: Sequence[Row]) -> None:
    """Prints what the docs' table leaves out."""
    print(f"\n{markdown(rows)}", flush=True)


def publish(name: str, rows: Sequence[Row]) -> None:
    """Prints a table as the docs have it. Under `--write` it also goes to its place there."""
    first, last = f"<!-- table: {name} -->", "<!-- end -->"
    signature = f"<sub>{describe_machine(first_device())}</sub>"
    block = "\n\n".join([first, markdown(rows), signature, last])
    print(f"\n{block}\n", flush=True)
    if not os.environ.get(WRITES_DOCS):
        return
    place = re.compile(f"^{first}$.*?^{last}", re.DOTALL | re.MULTILINE)
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    pages = [page for page in pages if place.search(page.read_text())]
    for page in pages:
        page.write_text(place.sub(lambda _: block, page.read_text()))
    if not pages:
        print(f"No page marks a place for the table {name}.")


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def mib(size: float) -> str:
    return f"{max(size, 0) / 2**20:,.{0 if size >= 10 * 2**20 else 1}f} MiB"

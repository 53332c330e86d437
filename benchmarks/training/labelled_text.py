"""Reads the BANKING77 and GoEmotions files in the layout their authors publish."""

import csv
import io
from pathlib import Path

EMOTION_COUNT = 28


def numbered_rows(path: Path, delimiters: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, split at whichever delimiter the first of them uses most."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    delimiter = max(delimiters, key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
    if len(rows) < 2:
        raise ValueError(f"{path} has {len(rows)} rows, too few to use")
    return rows


def read_intents(path: Path) -> list[tuple[str, str]]:
    """Each query and its intent, from a CSV file with the columns text and category."""
    (line, header), *rows = numbered_rows(path, ",;\t")
    names = [name.lower() for name in header]
    if "text" not in names or "category" not in names:
        raise ValueError(f"{path}, line {line}: expected the header text,category, not {header}")
    examples = []
    for line, cells in rows:
        values = dict(zip(names, cells, strict=False))
        if len(cells) > len(names) or not values.get("text") or not values.get("category"):
            raise ValueError(f"{path}, line {line}: expected a text and a category, not {cells}")
        if cells != header:
            examples.append((values["text"], values["category"]))
    return examples


def read_emotions(path: Path) -> list[tuple[str, list[int]]]:
    """Each comment and its emotion ids, from a TSV file with no header."""
    examples = []
    for line, cells in numbered_rows(path, "\t"):
        ids = cells[1].split(",") if len(cells) > 1 else [""]
        known = all(text.strip().isdecimal() and int(text) < EMOTION_COUNT for text in ids)
        if not cells[0] or not known:
            raise ValueError(
                f"{path}, line {line}: expected text, a tab and comma-separated ids below "
                f"{EMOTION_COUNT}, not {cells}"
            )
        examples.append((cells[0], [int(text) for text in ids]))
    return examples

"""Reads a CSV table as spreadsheets save it. Where its columns are in doubt, it says why."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

DELIMITERS = ",;\t|"
# How many rows the delimiter is chosen by.
SAMPLE = 1000


def read(text: str, delimiter: str | None, header_line: int | None) -> list[tuple[str, ...]]:
    """Each column that has any content: its name, and then its cells."""
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="").readlines()
    skipped = (header_line or 1) - 1
    # Excel's way to name the delimiter.
    if lines and (named := re.fullmatch(r"sep=([,;\t|])\s*", lines[0])):
        delimiter = delimiter or named[1]
        skipped = max(skipped, 1)
    lines[:skipped] = ["\n"] * len(lines[:skipped])

    rows = dict(split(lines, choose_delimiter(lines, delimiter)))
    if not rows:
        raise csv.Error("the table is empty")
    if header_line is None:
        refuse_title(rows)
    first, header = next(iter(rows.items()))
    for line, row in rows.items():
        if len(row) != len(header):
            raise csv.Error(
                f"line {line} has {len(row)} fields, and line {first} has {len(header)}"
            )
    return list(filter(any, zip(*rows.values(), strict=True)))


def split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that has any content, after the number of its first line."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def choose_delimiter(lines: list[str], given: str | None) -> str:
    widths = {}
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            widths[delimiter] = [len(row) for _, row in islice(split(lines, delimiter), SAMPLE)]
    fitting = [key for key, found in widths.items() if len(set(found)) == 1 and found[0] > 1]
    if given and fitting and set(widths.get(given, [])) == {1}:
        raise csv.Error(f"the columns are separated by {fitting[0]!r}, and not by {given!r}")
    if given:
        return given
    if len(fitting) > 1:
        raise csv.Error(f"{fitting[0]!r} or {fitting[1]!r} may separate the columns; set delimiter")
    if fitting:
        return fitting[0]
    # The table has one column, or a flaw that the likeliest delimiter will show.
    for delimiter, found in sorted(widths.items(), key=lambda item: item[1].count(1)):
        if found and (found[0] > 1 or found.count(1) * 2 <= len(found) or min(found[-2:]) > 1):
            return delimiter
    return max(DELIMITERS, key="".join(lines).count) if "," not in widths else ","


def refuse_title(rows: dict[int, list[str]]) -> None:
    """A first row that leaves columns unnamed is a title, or else a header that must be named."""
    (line, first), *others = rows.items()
    if not others:
        return
    [(width, _)] = Counter(len(row) for _, row in others).most_common(1)
    used = [
        index for index in range(width) if any(any(row[index : index + 1]) for _, row in others)
    ]
    unnamed = [index for index in used if index >= len(first) or not first[index]]
    # pandas and R leave the column of row names unnamed.
    if unnamed not in ([], [0]):
        raise csv.Error(
            f"line {line} has no name for column {unnamed[-1] + 1}, so it may be a title;"
            " set header_line to the number of the line that names the columns"
        )

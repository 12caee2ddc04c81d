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
# This includes 1,5 and 1,234, whose values depend on the country.
NUMBER = re.compile(r"[-+]?\d[\d.,'\s]*")
NAME_THE_HEADER = "set header_line to the number of the line that names the columns"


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
    first = next((line for line, row in rows.items() if any(row)), None)
    if first is None:
        raise csv.Error("the table is empty")
    header = rows[first]
    # A lone empty field is a missing value in a table of one column, and otherwise a blank line.
    rows = {
        line: row for line, row in rows.items() if any(row) or (len(header) == 1 and line > first)
    }
    if header_line is None:
        refuse_title(rows)
    for line, row in rows.items():
        if len(row) != len(header):
            raise csv.Error(
                f"line {line} has {len(row)} fields, and line {first} has {len(header)}"
            )
    return list(filter(any, zip(*rows.values(), strict=True)))


def split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row but blank ones and those of bare separators, after the number of its first line."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) or cells == [""]:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def choose_delimiter(lines: list[str], given: str | None) -> str:
    widths = {}
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            widths[delimiter] = [
                len(row) for _, row in islice(split(lines, delimiter), SAMPLE) if any(row)
            ]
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
    """Refuses a first row that leaves columns unnamed, or that has a likelier header below it."""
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
            f" {NAME_THE_HEADER}"
        )
    (second_line, second), *body = others
    if any(map(NUMBER.fullmatch, second)):
        return
    for index, name in enumerate(second):
        below = [cell for _, row in body for cell in row[index : index + 1] if cell]
        if name and below and all(map(NUMBER.fullmatch, below)):
            raise csv.Error(
                f"line {second_line} has text above the numbers of column {index + 1},"
                f" so line {line} may be a title; {NAME_THE_HEADER}"
            )

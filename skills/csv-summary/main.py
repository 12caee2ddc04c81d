"""Sums up each column of a CSV table."""

import csv
import io
import json
import math
import statistics
import sys
from collections import Counter


def read(text: str, delimiter: str) -> list[list[str]]:
    lines = io.StringIO(text.removeprefix("\ufeff"), newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    rows: list[list[str]] = []
    for row in filter(None, reader):
        if rows and len(row) != len(rows[0]):
            raise csv.Error(f"line {reader.line_num} has {len(row)} fields, not {len(rows[0])}")
        rows.append([cell.strip() for cell in row])
    if not rows:
        raise csv.Error("the table is empty")
    return rows


def as_numbers(cells: list[str]) -> list[float]:
    """The cells as numbers, or nothing unless they all are."""
    try:
        numbers = [float(cell) for cell in cells]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def summarise(name: str, cells: list[str]) -> dict[str, object]:
    filled = [cell for cell in cells if cell]
    counts = Counter(filled)
    summary = {"name": name, "missing": len(cells) - len(filled), "distinct": len(counts)}
    if numbers := as_numbers(filled):
        return summary | {
            "min": min(numbers),
            "max": max(numbers),
            "mean": statistics.mean(numbers),
        }
    return summary | {"most_common": dict(counts.most_common(5))}


def main() -> None:
    request = json.load(sys.stdin)
    try:
        header, *rows = read(request["csv"], request["delimiter"])
    except csv.Error as error:
        json.dump({"error": {"code": "CSV_INVALID", "message": str(error)}}, sys.stdout)
        sys.exit(1)
    columns = [summarise(name, [row[index] for row in rows]) for index, name in enumerate(header)]
    json.dump({"rows": len(rows), "columns": columns}, sys.stdout)


if __name__ == "__main__":
    main()

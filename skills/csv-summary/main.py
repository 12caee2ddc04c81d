"""Sums up each column of a CSV table."""

import csv
import json
import math
import statistics
import sys
from collections import Counter

from table import NUMBER, read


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
    if sum(1 for cell in filled if NUMBER.fullmatch(cell)) * 2 > len(filled):
        other = next(cell for cell in filled if not as_numbers([cell]))
        summary["note"] = f"read as text, as {other[:40]!r} is not a number such as 1234.5"
    return summary | {"most_common": dict(counts.most_common(5))}


def main() -> None:
    request = json.load(sys.stdin)
    header_line = int(request["header_line"]) if "header_line" in request else None
    try:
        table = read(request["csv"], request.get("delimiter"), header_line)
    except csv.Error as error:
        json.dump({"error": {"code": "CSV_INVALID", "message": str(error)}}, sys.stdout)
        sys.exit(1)
    columns = [summarise(name, cells) for name, *cells in table]
    json.dump({"rows": len(table[0]) - 1, "columns": columns}, sys.stdout)


if __name__ == "__main__":
    main()

"""The file of results, which holds every repeat of every case, and the tables made from it."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

PUBLISHED = Path(__file__).with_name("results.json")
Results = Mapping[str, Mapping[str, Any]]


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write(path: Path, results: Results) -> None:
    text = json.dumps(results, indent=1, ensure_ascii=False)
    # A figure, a target or a setting takes one line.
    text = re.sub(r"(?<=[\[{,])\n {4,}| *\n {4,}(?=[\]}])", " ", text)
    path.write_text(text + "\n", encoding="utf-8")


def number(value: float) -> str:
    """Three significant digits, or a count in full."""
    if isinstance(value, int) or not value or not math.isfinite(value):
        return f"{value:,.0f}"
    value = float(f"{value:.3g}")
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"


def median(figure: Mapping[str, Any]) -> float:
    """A rate's is that of the median time, which is lower for an even number of repeats."""
    if figure["unit"].endswith("/s"):
        return 1 / statistics.median(1 / value for value in figure["values"])
    return statistics.median(figure["values"])


def cell(figure: Mapping[str, Any]) -> str:
    """The median, and half of the range as a share of it."""
    values = figure["values"]
    if len(values) == 1 or not (middle := median(figure)):
        return number(values[0])
    return f"{number(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(line)} |".replace("|  ", "| ") for line in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def figures(results: Results) -> list[dict[str, Any]]:
    return [figure for result in results.values() for figure in result["figures"]]


def tables(results: Results) -> dict[str, str]:
    """By title, with a row for each contender."""
    cells: dict[str, dict[tuple[str, str], str]] = {}
    for figure in figures(results):
        column = figure["column"] + (f" ({figure['unit']})" if figure["unit"] else "")
        cells.setdefault(figure["table"], {})[figure["row"], column] = cell(figure)
    made = {}
    for title, table in cells.items():
        rows, columns = (list(dict.fromkeys(names)) for names in zip(*table, strict=True))
        body = [[row, *(table.get((row, column), "") for column in columns)] for row in rows]
        made[title] = markdown(["", *columns], body)
    return made


def targets(results: Results) -> str:
    rows = []
    for target in (target for result in results.values() for target in result["targets"]):
        value, least, most = target["value"], target["at_least"], target["at_most"]
        goal = f"≥ {least:g}" if most is None else f"≤ {most:g}"
        if value is None:
            rows.append([target["name"], "not measured", goal, ""])
        else:
            met = value >= least if most is None else value <= most
            rows.append([target["name"], f"{value:.4g}", goal, "yes" if met else "NO"])
    return markdown(["Target", "Measured", "Goal", "Met"], rows) if rows else ""

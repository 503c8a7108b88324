"""Rewrites the tables and the picture of `docs/benchmarks.md`, and prints all recorded tables."""

import re
import sys
from pathlib import Path

from benchmarks import results
from benchmarks.gpu import report

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
_OF_A_GPU = Path(report.__file__).with_name("results.json")
_PICTURED_TABLE = "SmolLM2-135M"
_SLOT = re.compile(r"<!-- table: (.*?) -->\n(?:\|.*\n)*")


def filled(page: str, data: results.Results) -> str:
    """`page` with each `<!-- table: TITLE -->` line followed by that table."""
    tables = results.tables(data) | report.tables(results.read(_OF_A_GPU))
    if missing := set(_SLOT.findall(page)) - tables.keys():
        raise ValueError(f"These tables of the page are not in the results: {missing}.")
    return _SLOT.sub(lambda slot: f"<!-- table: {slot[1]} -->\n{tables[slot[1]]}\n", page)


def draw(data: results.Results) -> None:
    import matplotlib.pyplot as plt

    works: dict[str, dict[str, float]] = {}
    for figure in results.figures(data):
        if figure["table"] == _PICTURED_TABLE and figure["unit"] == "tokens/s":
            rates = works.setdefault(figure["column"], {})
            rates[figure["row"]] = results.median(figure)
    picture, axes = plt.subplots(1, len(works), figsize=(13, 4.4), layout="constrained")
    for axis, (work, rates) in zip(axes, works.items(), strict=True):
        names = sorted(rates, key=rates.__getitem__)
        colours = ["#4477aa" if name.startswith("Ours") else "#bbbbbb" for name in names]
        axis.bar_label(axis.barh(names, [rates[n] for n in names], color=colours), fmt=" %.0f")
        axis.set_title(work, loc="right", fontsize=11)
        axis.set_xlabel("tokens/s")
        axis.margins(x=0.2)
        axis.spines[["top", "right"]].set_visible(False)
    picture.savefig(PAGE.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    published = results.read(results.PUBLISHED)
    try:
        PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), published), encoding="utf-8")
    except ValueError as error:
        sys.exit(str(error))
    draw(published)
    for title, table in results.tables(published).items():
        print(title, table, sep="\n\n", end="\n\n")

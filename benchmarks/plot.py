"""Draws `docs/benchmarks.png` from the figures in `docs/benchmarks.md`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
WORKS = ("SmolLM2 decode, batch 1", "SmolLM2 decode, batch 8", "SmolLM2 prefill, 512 tokens")


def rates(work: str) -> dict[str, float]:
    """From the page's first table."""
    table = PAGE.read_text(encoding="utf-8").split("| Work |")[1]
    pattern = rf"^\| {work} \| ([\d.]+) tokens/s \| (.*?): ([\d.]+) tokens/s"
    rows = re.findall(pattern, table, re.MULTILINE)
    return {"flax_cached_attn": float(rows[0][0])} | {peer: float(rate) for _, peer, rate in rows}


if __name__ == "__main__":
    figure, axes = plt.subplots(1, len(WORKS), figsize=(13, 3.2), layout="constrained")
    for axis, work in zip(axes, WORKS, strict=True):
        found = dict(sorted(rates(work).items(), key=lambda item: item[1]))
        colours = ["#4477aa" if name == "flax_cached_attn" else "#bbbbbb" for name in found]
        axis.bar_label(axis.barh(list(found), list(found.values()), color=colours), fmt=" %.0f")
        axis.set_title(work, loc="right", fontsize=11)
        axis.set_xlabel("tokens/s")
        axis.margins(x=0.2)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)

"""Prints a file of results as Markdown tables: `python -m benchmarks.gpu.report FILE`."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import results

# A work of ours, what it is held against, and the least ratio wanted.
_TARGETS = [
    (("cuda", "attention, a step"), ("limits", "memory, read"), 0.8),
    *(
        ((ours, work), (peer, work), least)
        for ours in ("bundled-cuda", "user", "user-scanned", "user-jit")
        for peer, work, least in [
            ("transformers", "decode, batch 1", 1.2),
            ("transformers", "decode, batch 32", 1.2),
            ("transformers-compiled-prefill", "prefill 1 x 512", 1),
            ("transformers-compiled-prefill", "prefill 8 x 2,048", 1),
        ]
    ),
]


def of(data: dict[str, Any]) -> str:
    problems = [
        f"{r['contender']} failed at {r.get('work', 'its start or its deadline')}:\n{r['error']}"
        for r in data["results"]
        if "error" in r
    ]
    found = {(r["contender"], r["work"]): r for r in data["results"] if "rate" in r}
    targets = [
        f"{', '.join(ours)}: {(ratio := found[ours]['rate'] / found[peer]['rate']):.2f} of "
        f"{peer[0]}; the target is {least}{'' if ratio >= least else ', MISSED'}"
        for ours, peer, least in _TARGETS
        if ours in found and peer in found and not data["tiny_shapes"]
    ]
    machine = ", ".join(f"{name} {value}" for name, value in data["machine"].items())
    return "\n\n".join([*problems, machine, *tables(data).values(), "\n".join(targets)]).strip()


def tables(data: dict[str, Any]) -> dict[str, str]:
    """One for each kind of work, with a row for each contender."""
    kinds: dict[str, dict[str, dict[str, str]]] = {}
    for r in data["results"]:
        if "rate" in r:
            kind = "generation" if r["unit"] == "tokens/s" else "attention"
            rows = kinds.setdefault("limits" if r["contender"] == "limits" else kind, {})
            rate, spread = float(f"{r['rate']:.3g}"), (r["highest"] - r["lowest"]) / r["rate"] / 2
            cell = f"{rate:,.{0 if rate >= 100 else 1}f} ±{spread:.0%}"
            rows.setdefault(r["contender"], {})[f"{r['work']} ({r['unit']})"] = cell
    made = {}
    for kind, rows in kinds.items():
        works = list(dict.fromkeys(work for row in rows.values() for work in row))
        lines = [[name, *(row.get(work, "") for work in works)] for name, row in rows.items()]
        made[f"GPU {kind}"] = results.markdown(["", *works], lines)
    return made


if __name__ == "__main__":
    print(of(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))

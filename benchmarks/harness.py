"""Times contenders in turn, and reports the ratios between them."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


class Seconds(float):
    """Returned by a contender that times only a part of its own call."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median of the later calls, and what the first one took beyond that."""

    seconds: float
    compile_seconds: float


def race(contenders: Mapping[str, Callable[[], Any] | None], rounds: int = 5) -> dict[str, Timing]:
    """Contenders take turns, so that a slow spell of the machine falls on them all.

    One that is `None` is not installed, and is left out.
    """
    calls: dict[str, list[tuple[float, float]]] = {n: [] for n, run in contenders.items() if run}
    for _ in range(rounds + 1):
        for name, made in calls.items():
            time.sleep(0.05)  # for the last contender's threads to stop spinning
            began = time.perf_counter()
            result = jax.block_until_ready(contenders[name]())
            whole = time.perf_counter() - began
            made.append((result if isinstance(result, Seconds) else whole, whole))
    timings = {}
    for name, ((_, first), *later) in calls.items():
        seconds, whole = map(statistics.median, zip(*later, strict=True))
        timings[name] = Timing(seconds, max(first - whole, 0))
    return timings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One comparison. `ratio` is `None` if the peer is not installed."""

    work: str
    ours: str
    against: str = ""
    ratio: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    compile_seconds: float | None = None

    HEADER = "| Work | Ours | Against | Ratio | Target | Met | Compiling |\n" + "|---" * 7 + "|"

    def __str__(self) -> str:
        target = met = ""
        if self.at_least is not None or self.at_most is not None:
            target = f"≥ {self.at_least:g}" if self.at_most is None else f"≤ {self.at_most:g}"
        if target and self.ratio is not None:
            inside = (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))
            met = "yes" if inside else "**no**"
        ratio = "" if self.ratio is None else f"{self.ratio:.{3 if self.ratio < 10 else 1}f}"
        compiling = "" if self.compile_seconds is None else f"{self.compile_seconds:.1f} s"
        cells = (self.work, self.ours, self.against, ratio, target, met, compiling)
        return f"| {' | '.join(cells)} |"


def faster(
    work: str,
    timings: Mapping[str, Timing],
    peer: str,
    at_least: float | None = None,
    *,
    ours: str = "ours",
    tokens: int | None = None,
) -> Row:
    """How many times as fast we are as `peer`, shown as tokens a second if `tokens` is given."""

    def shown(name: str) -> str:
        if name not in timings:
            return "not installed"
        seconds = timings[name].seconds
        return duration(seconds) if tokens is None else f"{tokens / seconds:.4g} tokens/s"

    return Row(
        work=work,
        ours=shown(ours),
        against=f"{peer}: {shown(peer)}",
        ratio=timings[peer].seconds / timings[ours].seconds if peer in timings else None,
        at_least=at_least,
        compile_seconds=timings[ours].compile_seconds,
    )


def slower(
    work: str, timings: Mapping[str, Timing], ours: str, base: str, at_most: float | None
) -> Row:
    """How many times as long one case of ours takes as another."""
    row = faster(work, timings, base, ours=ours)
    return dataclasses.replace(row, ratio=1 / row.ratio, at_most=at_most)


def duration(seconds: float) -> str:
    unit, scale = next(
        u for u in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if seconds * u[1] >= 1 or u[1] > 1e3
    )
    return f"{seconds * scale:.3g} {unit}"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"

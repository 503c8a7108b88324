"""Times contenders in turn, and collects a case's figures as plain data."""

import contextlib
import dataclasses
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

T = TypeVar("T")
QUICK = bool(os.environ.get("BENCHMARK_QUICK"))


def size(full: T, quick: T) -> T:
    """`full`, or under `--quick`, which only shows that a case runs, `quick`."""
    return quick if QUICK else full


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Gives a list, which gains the name of each program that XLA compiles."""
    names: list[str] = []

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class Seconds(float):
    """Returned by a contender that times only a part of its own call."""


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A contender that does its own warming up: `prepare` returns the function to time."""

    prepare: Callable[[], Callable[[], Any]]


Contender = Callable[[], Any] | Prepared | None


@dataclasses.dataclass
class Timing:
    """The seconds of every timed call, and of the call before them, which compiled."""

    repeats: list[float] = dataclasses.field(default_factory=list)
    first_call: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.repeats)


def speedup(timings: Mapping[str, Timing], name: str, *others: str) -> float | None:
    """How many times as fast `name` is as the fastest of `others`; `None` if none of them ran."""
    medians = [timings[other].median for other in others if other in timings]
    return min(medians) / timings[name].median if medians and name in timings else None


@dataclasses.dataclass
class Report:
    """What one case measured. A figure is a cell of a table, and a row is a contender."""

    figures: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    targets: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def race(
        self, contenders: Mapping[str, Contender], rounds: int = 5, seconds: float = 8
    ) -> dict[str, Timing]:
        """Calls the contenders in turn, so that a slow spell of the machine falls on them all.

        Each is called once untimed, and then `rounds` times; a slow one stops early, once it has
        two repeats and has used `seconds`. One that is `None` or raises is left out.
        """
        runs = {name: run for name, run in contenders.items() if run is not None}
        timings, used = {name: Timing() for name in runs}, dict.fromkeys(runs, 0.0)
        for number in range(size(rounds, 1) + 1):
            for name, run in list(runs.items()):
                if used[name] >= seconds and number > 2:
                    continue
                try:
                    if isinstance(run, Prepared):
                        runs[name] = run.prepare()
                    elif number == 0:
                        timings[name].first_call = _timed(run)[1]
                    else:
                        counted, whole = _timed(run)
                        timings[name].repeats.append(counted)
                        used[name] += whole
                except Exception:
                    self.errors.append(f"{name}: {traceback.format_exc()}")
                    del runs[name], timings[name]
        return timings

    def value(
        self, table: str, row: str, column: str, values: float | Sequence[float], unit: str = ""
    ) -> None:
        """Records one figure, from one value or from every repeat. An `int` is shown in full."""
        repeats = values if isinstance(values, Sequence) else [values]
        rounded = [v if isinstance(v, int) else float(f"{float(v):.5g}") for v in repeats]
        cell = {"table": table, "row": row, "column": column}
        self.figures.append(cell | {"unit": unit, "values": rounded})

    def rates(self, table: str, column: str, timings: Mapping[str, Timing], tokens: int) -> None:
        """Records each contender's tokens a second, where a call handles `tokens`."""
        for name, timing in timings.items():
            self.value(table, name, column, [tokens / s for s in timing.repeats], "tokens/s")

    def times(
        self, table: str, column: str, timings: Mapping[str, Timing], unit: str, per: int = 1
    ) -> None:
        """Records each contender's time in "s", "ms" or "µs", divided by `per`."""
        scale = {"s": 1, "ms": 1e3, "µs": 1e6}[unit] / per
        for name, timing in timings.items():
            self.value(table, name, column, [s * scale for s in timing.repeats], unit)

    def target(
        self,
        name: str,
        value: float | None,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Records a goal of ours, which the command prints and the manual does not."""
        rounded = None if value is None else float(f"{float(value):.5g}")
        self.targets.append(dict(name=name, value=rounded, at_least=at_least, at_most=at_most))


def _timed(run: Callable[[], Any]) -> tuple[float, float]:
    """The seconds that count, and those of the whole call."""
    time.sleep(0.05)  # for the last contender's threads to stop spinning
    began = time.perf_counter()
    result = jax.block_until_ready(run())
    whole = time.perf_counter() - began
    return float(result) if isinstance(result, Seconds) else whole, whole

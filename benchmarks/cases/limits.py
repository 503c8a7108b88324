"""What the machine can read and compute, which bounds every other figure."""

from benchmarks import limits
from benchmarks.harness import Report


def machine(report: Report) -> None:
    multiply, operations = limits.multiplier()
    timings = report.race({"Reading memory": limits.reader(), "Arithmetic": multiply}, rounds=9)
    amounts = [(limits.BYTES, "GB/s"), (operations, "GFLOP/s")]
    for (column, timing), (amount, unit) in zip(timings.items(), amounts, strict=True):
        rates = [amount / seconds / 1e9 for seconds in timing.repeats]
        report.value("The machine", "All cores", column, rates, unit)


CASES = (machine,)

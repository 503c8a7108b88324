"""What is measured. Each module here is a part of the benchmark, and has a process of its own.

A module lists its cases in `CASES`. A case is a function of a `harness.Report`:

    def prefill(report: Report) -> None:
        timings = report.race({"Ours": ours, "Theirs": theirs})
        report.rates("A table's title", "Prefill", timings, tokens=512)
        report.target("Prefill, over theirs", speedup(timings, "Ours", "Theirs"), at_least=2)
"""

"""Further rows for other parts' tables, which take too long to share those parts' turns."""

from benchmarks.cases import libraries, requests
from benchmarks.checkpoints import SMOL, generating, load, random_prompts
from benchmarks.harness import Report
from benchmarks.peers import transformers


def without_native_kernels(report: Report) -> None:
    for work in (libraries.DECODE, libraries.BATCH, libraries.PREFILL):
        _, batch, prompt, new = work
        run = generating(load(SMOL, backend="xla"), random_prompts(batch, prompt), new)
        libraries.record(report, work, report.race({'Ours, `backend="xla"`': run}, 3, seconds=4))


def compiled_transformers(report: Report) -> None:
    _, batch, prompt, new = libraries.DECODE
    run = transformers.generating(SMOL, random_prompts(batch, prompt), new, compiled=True)
    timings = report.race({"transformers, float32, `torch.compile`": run}, rounds=3)
    libraries.record(report, libraries.DECODE, timings)


def sorted_batches(report: Report) -> None:
    run = transformers.sorted_batches(SMOL, *requests.workload(), requests.ROWS)
    requests.record(report, report.race({"transformers, sorted batches": run}, rounds=1))


CASES = (without_native_kernels, compiled_transformers, sorted_batches)

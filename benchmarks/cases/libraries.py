"""SmolLM2-135M beside other libraries, with exact weights and with 8-bit ones."""

from collections.abc import Mapping

from benchmarks.checkpoints import SMOL, generating, load, random_prompts
from benchmarks.harness import Report, Timing, size, speedup
from benchmarks.peers import ctranslate2, llama_cpp, onnx_runtime, openvino, transformers

TABLE = "SmolLM2-135M"
EXACT, BFLOAT16, INT8 = "Ours, exact", "Ours, bfloat16", "Ours, int8 weights"
BOTH = "Ours, int8 weights in bfloat16"
PROMPT, NEW, LONG_PROMPT = 4, size(64, 4), size(512, 16)
# The name, the batch, the prompt's tokens and the new tokens of each workload.
DECODE = ("Decode", 1, PROMPT, NEW)
BATCH = ("Decode, batch 8", 8, PROMPT, NEW)
PREFILL = ("Prefill, 512 tokens", 1, LONG_PROMPT, 1)


def record(report: Report, work: tuple[str, int, int, int], timings: Mapping[str, Timing]) -> None:
    column, batch, prompt, new = work
    report.rates(TABLE, column, timings, tokens=batch * (prompt if new == 1 else new))
    for name, timing in timings.items():
        if timing.first_call is not None:
            report.value("Compiling", name, column, timing.first_call - timing.median, "s")


def _compare(report: Report, work: tuple[str, int, int, int], bfloat16: float, int8: float) -> None:
    column, batch, prompt, new = work
    prompts = random_prompts(batch, prompt)
    contenders = {
        EXACT: generating(load(SMOL), prompts, new),
        BFLOAT16: generating(load(SMOL, dtype="bfloat16"), prompts, new),
        INT8: generating(load(SMOL, weights="int8"), prompts, new),
        BOTH: generating(load(SMOL, dtype="bfloat16", weights="int8"), prompts, new),
        **llama_cpp.contenders(SMOL, batch, prompt, new),
        **ctranslate2.contenders(SMOL, prompts, new),
        **onnx_runtime.contenders(SMOL, prompts, new),
        **openvino.contenders(SMOL, prompts, new),
        "transformers, float32": transformers.generating(SMOL, prompts, new),
        "transformers, bfloat16": transformers.generating(SMOL, prompts, new, "bfloat16"),
    }
    timings = report.race(contenders, rounds=5, seconds=4.5)
    record(report, work, timings)
    peers = [name for name in timings if name not in (EXACT, BFLOAT16, INT8, BOTH)]
    eight_bit = [name for name in peers if name.endswith(("Q8_0", "int8"))]
    ratio = speedup(timings, BFLOAT16, *(name for name in peers if name not in eight_bit))
    report.target(f"{column}: bfloat16, over the best unquantised peer", ratio, at_least=bfloat16)
    # Peers choose their own type for the activations, so ours is the faster one too.
    ratio = speedup(timings, min(INT8, BOTH, key=lambda name: timings[name].median), *eight_bit)
    report.target(f"{column}: int8, over the best 8-bit peer", ratio, at_least=int8)


def decode(report: Report) -> None:
    _compare(report, DECODE, bfloat16=1.15, int8=1.7)


def batch(report: Report) -> None:
    _compare(report, BATCH, bfloat16=1.5, int8=2.0)


def prefill(report: Report) -> None:
    _compare(report, PREFILL, bfloat16=1.0, int8=1.2)


def padding(report: Report) -> None:
    """`check_model=False` keeps a batch of 5 from being padded to 8."""
    text, prompts = load(SMOL), random_prompts(5, PROMPT)
    runs = {"Padded": generating(text, prompts, NEW)}
    runs["As it is"] = generating(text, prompts, NEW, check_model=False)
    timings = report.race(runs, rounds=7)
    report.rates("Padding", "Decode, batch 5", timings, tokens=5 * NEW)
    report.target(
        "A padded batch of 5, over one that is not",
        speedup(timings, "Padded", "As it is"),
        at_least=0.9,
    )


CASES = (decode, batch, prefill, padding)

"""Real checkpoints, beside other libraries. Decoding times include a 16-token prompt."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import flax_cached_attn as fca
from benchmarks import llama_cpp, peers
from benchmarks.harness import GPT2, SMOL, Row, Seconds, faster, on_cpu, race
from flax_cached_attn.kernels import native

NEW = 128


def prompts_of(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 30_000, (batch, length), np.int32)


def generating(name: str, prompts: Any, new: int, **options: Any) -> Callable[[], fca.Generation]:
    text = peers.ours(name)
    return lambda: fca.generate(text.model, text.variables, prompts, new, **options)


def _everyone(name: str, prompts: np.ndarray, new: int) -> dict[str, Callable[[], Any] | None]:
    return {
        "ours": generating(name, prompts, new),
        "transformers": peers.transformers(name, prompts, new),
        "KerasHub": peers.keras_hub(name, prompts, new),
    }


def _in_bfloat16(prompts: np.ndarray, new: int) -> dict[str, Callable[[], Any] | None]:
    """Peers that round their activations, which is faster on a CPU with instructions for it."""
    if not on_cpu():
        return {}
    transformers = peers.transformers(SMOL, prompts, new, dtype="bfloat16", compiled=new > 1)
    contenders = {"transformers bfloat16": transformers}
    if new == 1:
        contenders["KerasHub bfloat16"] = peers.keras_hub(SMOL, prompts, new, "bfloat16")
    return contenders


def target_here(native_cpu: float, xla_cpu: float | None = None, gpu: float | None = None) -> Any:
    return gpu if not on_cpu() else native_cpu if native.status().automatic else xla_cpu


def decode() -> Iterator[Row]:
    contenders = _everyone(SMOL, prompts_of(1, 16), NEW) | _in_bfloat16(prompts_of(1, 16), NEW)
    contenders |= llama_cpp.contenders(new=NEW)
    timings = race(contenders)
    targets = {"transformers": target_here(4, 1.8, 1.2), "KerasHub": target_here(2.5)}
    targets |= {"transformers bfloat16": target_here(4), "llama.cpp Q8_0": target_here(1.2)}
    for peer in list(contenders)[1:]:
        yield faster("SmolLM2 decode, batch 1", timings, peer, targets.get(peer), tokens=NEW)

    contenders = _everyone(SMOL, prompts_of(8, 16), NEW) | _in_bfloat16(prompts_of(8, 16), NEW)
    timings = race(contenders, rounds=3)
    for peer in list(contenders)[1:]:
        target = target_here(3, 1.1, 1.2) if peer == "transformers" else target_here(3)
        yield faster("SmolLM2 decode, batch 8", timings, peer, target, tokens=8 * NEW)


def prefill() -> Iterator[Row]:
    contenders = _everyone(SMOL, prompts_of(1, 512), 1) | _in_bfloat16(prompts_of(1, 512), 1)
    contenders |= llama_cpp.contenders(prompt=512)
    timings = race(contenders, rounds=7)
    for peer in list(contenders)[1:]:
        target = target_here(1.2, 0.85 if peer == "transformers" else None)
        yield faster("SmolLM2 prefill, 512 tokens", timings, peer, target, tokens=512)


def deep() -> Iterator[Row]:
    def after_prompt(cache_dtype: Any) -> Callable[[], Seconds]:
        text = peers.ours(SMOL)
        model = text.model.clone(cache_dtype=cache_dtype)

        def run() -> Seconds:
            tokens = fca.stream(model, text.variables, prompts_of(1, 4096), 66)
            times = [time.perf_counter() for _ in tokens]
            return Seconds(times[-1] - times[1])

        return run

    contenders = {str(dtype): after_prompt(dtype) for dtype in ("float32", "bfloat16", "int8")}
    llamas = llama_cpp.contenders(("Q8_0",), new=64, depth=4096)
    timings = race(contenders | llamas, rounds=3)
    for name, peer in itertools.product(contenders, llamas):
        work = f"SmolLM2 decode at 4,096 tokens, {name} cache"
        target = target_here(1.2) if (name, peer) == ("float32", "llama.cpp Q8_0") else None
        yield faster(work, timings, peer, target, ours=name, tokens=64)


def batch() -> Iterator[Row]:
    timings = race(_everyone(GPT2, prompts_of(25, 8), 248), rounds=1)
    for peer, target in {"transformers": target_here(2), "KerasHub": target_here(3)}.items():
        yield faster("gpt2, 25 sequences of 256 tokens", timings, peer, target)

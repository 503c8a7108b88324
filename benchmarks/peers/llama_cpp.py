"""llama.cpp, through `llama-bench` and `llama-batched-bench` on the PATH."""

import functools
import importlib.util
import itertools
import json
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, Seconds, cores, on_cpu

EXACT, EIGHT_BIT = ("F16", "BF16"), ("Q8_0",)
# Which is the faster depends on the machine and on the work, so both are tried.
_FLASH_ATTENTION = (["-fa", "on"], ["-fa", "off"])
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
}


def contenders(name: str, batch: int, prompt: int, new: int) -> dict[str, Contender]:
    """A Llama in each format. With `new` of 1 it prefills; otherwise only its steps are timed."""

    def seconds(kind: str, settings: Sequence[str]) -> Seconds:
        if batch == 1:
            work = ["-p", prompt, "-n", 0] if new == 1 else ["-p", 0, "-n", new]
            return Seconds(bench(name, kind, [*work, *settings])[0])
        work = ["-npp", prompt, "-ntg", new, "-npl", batch, "-c", batch * max(256, prompt + new)]
        output = _run(
            "llama-batched-bench", name, kind, [*work, *settings, "--output-format", "jsonl"]
        )
        return Seconds(json.loads(output[output.index('{"n_kv_max"') :].splitlines()[0])["t_tg"])

    def at_its_best(kind: str) -> Callable[[], Seconds]:
        best = min(_FLASH_ATTENTION, key=functools.partial(seconds, kind))
        return functools.partial(seconds, kind, best)

    return {
        f"llama.cpp, {kind}": Prepared(functools.partial(at_its_best, kind))
        for kind in (EXACT + EIGHT_BIT if is_installed() else ())
    }


def seconds_at_depth(name: str, kind: str, depth: int, new: int, repeats: int) -> list[float]:
    """Of `new` steps after `depth` tokens, with the settings that are best at a smaller depth."""
    caches = ([], ["-ctk", "q8_0"])
    choices = [[*flash, *cache] for flash, cache in itertools.product(_FLASH_ATTENTION, caches)]

    def steps(settings: list[str], depth: int = depth // 8, repeats: int = 1) -> list[float]:
        return bench(name, kind, ["-p", 0, "-n", new, "-d", depth, *settings], repeats)

    return steps(min(choices, key=lambda settings: min(steps(settings))), depth, repeats)


def is_installed() -> bool:
    tools = all(map(shutil.which, ("llama-bench", "llama-batched-bench")))
    return on_cpu() and tools and importlib.util.find_spec("gguf") is not None


def bench(name: str, kind: str, arguments: Sequence[object], repeats: int = 1) -> list[float]:
    output = _run("llama-bench", name, kind, [*arguments, "-r", repeats, "-o", "json"])
    return [nanoseconds / 1e9 for nanoseconds in json.loads(output)[0]["samples_ns"]]


def _run(program: str, name: str, kind: str, arguments: Sequence[object]) -> str:
    command = list(map(str, [program, "-m", gguf_file(name, kind), "-t", cores(), *arguments]))
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed:\n{run.stderr[-2000:]}")
    return run.stdout


def gguf_file(name: str, kind: str) -> Path:
    """Good for timing only: it has no tokenizer, and its rotary pairs are not reordered."""
    return checkpoints.converted(name, f"-{kind}.gguf", functools.partial(_convert, name, kind))


def _convert(name: str, kind: str, path: Path) -> None:
    import gguf
    from safetensors.flax import load_file

    source = checkpoints.folder(name)
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for key, tensor in load_file(source / "model.safetensors").items():
        for theirs, ggufs in _NAMES.items():
            key = key.replace(theirs, ggufs)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        data = gguf.quantize(np.asarray(tensor).astype(np.float32), stored)
        writer.add_tensor(key, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

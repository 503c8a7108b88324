"""llama.cpp as a contender, through `llama-bench` and `llama-quantize` on the PATH.

`LLAMA_BENCH_FROM_SOURCE` may name a second `llama-bench`, one compiled for this processor.
"""

import functools
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import SMOL, Seconds, on_cpu
from benchmarks.peers import ours

KINDS = ("Q8_0", "BF16", "F32")
_FOLDER = tempfile.TemporaryDirectory()
# Which of these is the fastest depends on the machine and the work, so each is tried.
_FLASH = [["-fa", "1"], ["-fa", "0"]]
_CACHE = [[], ["-ctk", "q8_0"]]
_BLAS = [["-dev", "none", "-nopo", "1"], []]


def contenders(
    kinds: tuple[str, ...] = KINDS, *, prompt: int = 0, new: int = 0, depth: int = 0
) -> dict[str, Callable[[], Seconds] | None]:
    """SmolLM2 in each format, prefilling `prompt` tokens or decoding `new` ones."""
    if not (on_cpu() and shutil.which("llama-bench") and importlib.util.find_spec("gguf")):
        return {f"llama.cpp {kind}": None for kind in kinds}

    def run(command: list[str], new: int = new, depth: int = depth) -> Seconds:
        work = ["-p", str(prompt), "-n", str(new), "-d", str(depth), "-r", "1", "-o", "json"]
        report = subprocess.run([*command, *work], check=True, capture_output=True).stdout
        return Seconds(json.loads(report)[0]["avg_ns"] / 1e9)

    def at_its_best(program: str, kind: str) -> Callable[[], Seconds]:
        # BLAS affects only prefill, so at depth it is left on to shorten the wait. The cache's
        # type tells only at depth.
        blas = _BLAS if prompt else _BLAS[1:] if depth else _BLAS[:1]
        choices = (_FLASH, blas, _CACHE if depth else _CACHE[:1])
        start = [program, "-m", str(_file(kind))]
        commands = [[*start, *a, *b, *c] for a, b, c in itertools.product(*choices)]
        best = min(commands, key=lambda command: run(command, min(new, 64), min(depth, 512)))
        return functools.partial(run, best)

    builds = {"": "llama-bench", " from source": os.environ.get("LLAMA_BENCH_FROM_SOURCE")}
    return {
        f"llama.cpp {kind}{build}": at_its_best(program, kind)
        for build, program in builds.items()
        for kind in kinds
        if program
    }


@functools.cache
def _file(kind: str) -> Path:
    path = Path(_FOLDER.name) / f"{kind}.gguf"
    if kind == "F32":
        _convert(path)
    else:
        command = ["llama-quantize", str(_file("F32")), str(path), kind]
        subprocess.run(command, check=True, capture_output=True)
    return path


def _convert(path: Path) -> None:
    """Good for timing only: it has no tokenizer, and its rotary pairs are not reordered."""
    import gguf

    config, params = ours(SMOL).model.config, ours(SMOL).variables["params"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.layers)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.features)
    writer.add_feed_forward_length(config.mlp_features)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope.base)
    writer.add_vocab_size(config.vocabulary)
    writer.add_tokenizer_model("none")

    tensors = {"token_embd": params["embedding"], "output_norm": params["final_norm"]["scale"]}
    for number in range(config.layers):
        layer = params[f"layer_{number}"]
        fused = np.asarray(layer["qkv"]["kernel"]).T
        groups = fused.reshape(config.kv_heads, -1, config.head_dim, config.features)
        roles = {"q": groups[:, :-2], "k": groups[:, -2], "v": groups[:, -1]}
        own = {f"attn_{role}": rows.reshape(-1, config.features) for role, rows in roles.items()}
        own |= {
            f"ffn_{name}": np.asarray(layer[name]["kernel"]).T for name in ("gate", "up", "down")
        }
        own["attn_output"] = np.asarray(layer["out"]["kernel"]).T
        own["attn_norm"] = layer["attention_norm"]["scale"]
        own["ffn_norm"] = layer["mlp_norm"]["scale"]
        tensors |= {f"blk.{number}.{name}": tensor for name, tensor in own.items()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

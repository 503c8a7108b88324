"""llama.cpp as a contender, through `llama-bench` and `llama-quantize` on the PATH."""

import functools
import importlib.util
import json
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
_SETTINGS = [
    [*backend, "-fa", flash] for backend in (["-dev", "none", "-nopo", "1"], []) for flash in "10"
]


def contender(kind: str, *, prompt: int = 0, new: int = 0, depth: int = 0) -> Callable | None:
    """SmolLM2 as `F32`, `BF16` or `Q8_0`, prefilling `prompt` tokens or decoding `new` ones."""
    if not (on_cpu() and shutil.which("llama-bench") and importlib.util.find_spec("gguf")):
        return None

    def run(settings: list[str], new: int = new) -> Seconds:
        work = ["-p", str(prompt), "-n", str(new), "-d", str(depth), "-r", "1", "-o", "json"]
        command = ["llama-bench", "-m", str(_file(kind)), *work, *settings]
        report = subprocess.run(command, check=True, capture_output=True).stdout
        return Seconds(json.loads(report)[0]["avg_ns"] / 1e9)

    best = min(_SETTINGS, key=lambda settings: run(settings, min(new, 48)))
    return functools.partial(run, best)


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

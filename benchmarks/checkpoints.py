"""The real checkpoints that cases use, and the files that are made from them."""

import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import flax_cached_attn as fca
from benchmarks.harness import QUICK

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
FILES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flax_cached_attn_bench"
_QUICK_LAYERS = 2


def converted(name: str, suffix: str, make: Callable[[Path], None]) -> Path:
    """A file or folder that `make` derives from a checkpoint, kept in `FILES` for later runs."""
    path = FILES / f"{name.rpartition('/')[2]}{'-quick' if QUICK else ''}{suffix}"
    if not path.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FILES) as scratch:
            make(Path(scratch) / path.name)
            (Path(scratch) / path.name).replace(path)
    return path


@functools.cache
def folder(name: str) -> Path:
    """Where a decoder's checkpoint is. Under `--quick` it has only its first layers."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    whole = Path(snapshot_download(name, allow_patterns=files))
    return converted(name, "", functools.partial(_shorten, whole)) if QUICK else whole


def _shorten(whole: Path, short: Path) -> None:
    from safetensors.flax import load_file, save_file

    short.mkdir()
    for file in whole.glob("*.json"):
        shutil.copyfile(file, short / file.name)
    config = json.loads((whole / "config.json").read_text(encoding="utf-8"))
    config["n_layer" if "n_layer" in config else "num_hidden_layers"] = _QUICK_LAYERS
    (short / "config.json").write_text(json.dumps(config), encoding="utf-8")
    kept = {
        name: tensor
        for name, tensor in load_file(whole / "model.safetensors").items()
        if not (layer := re.search(r"\.(\d+)\.", name)) or int(layer[1]) < _QUICK_LAYERS
    }
    save_file(kept, short / "model.safetensors", {"format": "pt"})


@functools.cache
def load(name: str, **options: Any) -> fca.TextModel:
    return fca.TextModel.load(folder(name), **options)


def random_prompts(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(100, 30_000, (batch, length), np.int32)


def generating(text: Any, prompts: Any, new: int, **options: Any) -> Callable[[], fca.Generation]:
    """A contender that calls `generate` on `text.model` and `text.variables`."""
    return lambda: fca.generate(text.model, text.variables, prompts, new, **options)

"""ONNX Runtime GenAI, with greedy search on every core and its telemetry off."""

import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, cores, on_cpu

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before it is imported, here or in the converter
_KINDS = {"float32": "fp32", "int8": "int8"}


def contenders(name: str, prompts: np.ndarray, new: int) -> dict[str, Contender]:
    def prepare(kind: str) -> Callable[[], Any]:
        import onnxruntime_genai as genai

        def run(new: int = new) -> None:
            model, length = _model(name, kind), prompts.shape[1] + new
            settings = genai.GeneratorParams(model)
            sizes = {"batch_size": len(prompts), "min_length": length, "max_length": length}
            settings.set_search_options(do_sample=False, **sizes)
            generator = genai.Generator(model, settings)
            generator.append_tokens(prompts)
            for _ in range(new):
                generator.generate_next_token()
            assert len(generator.get_sequence(0)) == length

        run(min(new, 4))
        return run

    if not on_cpu() or not importlib.util.find_spec("onnxruntime_genai"):
        return {}
    return {f"ONNX Runtime, {kind}": Prepared(functools.partial(prepare, kind)) for kind in _KINDS}


@functools.cache
def _model(name: str, kind: str) -> Any:
    import onnxruntime_genai as genai

    def convert(path: Path) -> None:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", checkpoints.folder(name), "-o", path, "-p", _KINDS[kind]]
        subprocess.run([*command, "-c", path.with_name("cache")], check=True, capture_output=True)

    genai.disable_telemetry_events()
    config = genai.Config(str(checkpoints.converted(name, f"-onnx-{kind}", convert)))
    threads = f'{{"intra_op_num_threads": {cores()}}}'
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {threads}}}}}}}')
    return genai.Model(config)

"""OpenVINO GenAI, with greedy search on every core. Its telemetry module cannot be imported."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, cores, on_cpu

_TELEMETRY = "openvino_telemetry"
_KINDS = {"float16": "fp16", "int8": "int8"}


def contenders(name: str, prompts: np.ndarray, new: int) -> dict[str, Contender]:
    def prepare(kind: str) -> Callable[[], Any]:
        sys.modules[_TELEMETRY] = None
        import openvino

        def run(new: int = new) -> None:
            options = {"max_new_tokens": new, "ignore_eos": True, "do_sample": False}
            ids = openvino.Tensor(prompts.astype(np.int64))
            result = _pipeline(name, kind).generate(ids, **options)
            assert [len(tokens) for tokens in result.tokens] == [new] * len(prompts)

        run(min(new, 4))
        return run

    if not (
        on_cpu() and importlib.util.find_spec("openvino_genai") and shutil.which("optimum-cli")
    ):
        return {}
    return {f"OpenVINO, {kind}": Prepared(functools.partial(prepare, kind)) for kind in _KINDS}


@functools.cache
def _pipeline(name: str, kind: str) -> Any:
    import openvino_genai

    def convert(path: Path) -> None:
        path.with_name(f"{_TELEMETRY}.py").write_text("raise ImportError")
        command = ["optimum-cli", "export", "openvino", "-m", checkpoints.folder(name), path]
        command += ["--task", "text-generation-with-past", "--weight-format", _KINDS[kind]]
        environment = os.environ | {"PYTHONPATH": str(path.parent), "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, check=True, capture_output=True, env=environment)

    # With prefix caching, a repeat of a prompt would not be computed.
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 4096
    folder = checkpoints.converted(name, f"-openvino-{kind}", convert)
    options = {"scheduler_config": scheduler, "INFERENCE_NUM_THREADS": cores()}
    return openvino_genai.LLMPipeline(folder, "CPU", **options)

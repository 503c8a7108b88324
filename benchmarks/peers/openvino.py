"""OpenVINO GenAI, on every core. Its telemetry module cannot be imported."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, Seconds, cores, on_cpu

_TELEMETRY = "openvino_telemetry"
_KINDS = {"float16": "fp16", "int8": "int8"}


def contenders(name: str, prompts: np.ndarray, new: int) -> dict[str, Contender]:
    def prepare(kind: str) -> Callable[[], Any]:
        sys.modules[_TELEMETRY] = None
        import openvino
        import openvino_genai

        def run(is_paged: bool, new: int = new) -> float:
            config = openvino_genai.GenerationConfig(max_new_tokens=new, ignore_eos=True)
            pipeline, ids = _pipeline(name, kind, is_paged), prompts.astype(np.int64)
            began = time.perf_counter()
            if is_paged:
                rows = [openvino.Tensor(row[None]) for row in ids]
                answers = [
                    x.m_generation_ids[0] for x in pipeline.generate(rows, [config] * len(ids))
                ]
            else:
                answers = pipeline.generate(openvino.Tensor(ids), config).tokens
            assert [len(tokens) for tokens in answers] == [new] * len(prompts)
            return time.perf_counter() - began

        # Which of its two pipelines is the faster depends on the workload, so both are tried.
        is_paged = min((False, True), key=lambda x: min(run(x, min(new, 16)) for _ in range(3)))
        return functools.partial(run, is_paged)

    return _if_installed(prepare)


def sampling(name: str, prompt: np.ndarray, samples: int, steps: int) -> dict[str, Contender]:
    """Steps of the samples of one prompt, which share its pages. The prefill is not timed."""

    def prepare(kind: str) -> Callable[[], Seconds]:
        sys.modules[_TELEMETRY] = None
        import openvino
        import openvino_genai

        config = openvino_genai.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        config.do_sample, config.num_return_sequences = True, samples
        pipeline = _pipeline(name, kind, is_paged=True)

        def run() -> Seconds:
            handle = pipeline.add_request(0, openvino.Tensor(prompt.astype(np.int64)), config)
            pipeline.step()
            began = time.perf_counter()
            for _ in range(steps):
                pipeline.step()
            seconds = time.perf_counter() - began
            assert [len(x.generated_ids) for x in handle.read_all()] == [steps + 1] * samples
            return Seconds(seconds)

        run()
        return run

    return _if_installed(prepare)


def _if_installed(prepare: Callable[[str], Callable[[], Any]]) -> dict[str, Contender]:
    if not (
        on_cpu() and importlib.util.find_spec("openvino_genai") and shutil.which("optimum-cli")
    ):
        return {}
    return {f"OpenVINO, {kind}": Prepared(functools.partial(prepare, kind)) for kind in _KINDS}


@functools.cache
def _pipeline(name: str, kind: str, is_paged: bool) -> Any:
    import openvino_genai

    def convert(path: Path) -> None:
        path.with_name(f"{_TELEMETRY}.py").write_text("raise ImportError")
        command = ["optimum-cli", "export", "openvino", "-m", checkpoints.folder(name), path]
        command += ["--task", "text-generation-with-past", "--weight-format", _KINDS[kind]]
        environment = os.environ | {"PYTHONPATH": str(path.parent), "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, check=True, capture_output=True, env=environment)

    folder = checkpoints.converted(name, f"-openvino-{kind}", convert)
    options = {"INFERENCE_NUM_THREADS": cores()}
    if not is_paged:
        return openvino_genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **options)
    # With prefix caching, a repeat of a prompt would not be computed.
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 4096
    return openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", options)

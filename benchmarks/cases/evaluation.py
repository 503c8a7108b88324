"""Multiple-choice tasks of lm-evaluation-harness, through `HarnessModel` and its own `hf` model."""

import contextlib
import functools
import io
import logging
import random
import time
from pydoc_data.topics import topics
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.checkpoints import SMOL, folder, load
from benchmarks.harness import Report, on_cpu, size, speedup
from flax_cached_attn.evaluation import HarnessModel

TABLE, QUESTIONS, BATCH_SIZES = "The harness", size(24, 2), size((1, 2, 4, 8, 16), (2,))
FIVE_SHOTS = "Five shots, lettered choices"


def _documents(count: int, seed: int) -> datasets.Dataset:
    """Questions and choices that are runs of words from Python's reference manual."""
    words = [word for word in " ".join(sorted(set(topics.values()))).split() if word.isalpha()]
    draw = random.Random(seed)

    def passage(least: int, most: int) -> str:
        start = draw.randrange(len(words) - most)
        return " ".join(words[start : start + draw.randint(least, most)])

    return datasets.Dataset.from_list(
        [
            {
                "question": passage(15, 40),
                "choices": [passage(3, 12) for _ in "ABCD"],
                "answer": i % 4,
            }
            for i in range(count)
        ]
    )


def _tasks() -> dict[str, dict[str, Any]]:
    splits = datasets.DatasetDict(dev=_documents(5, 0), test=_documents(QUESTIONS, 1))
    common = {
        "task": "choice",
        "custom_dataset": lambda **_: splits,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_target": "answer",
    }
    listed = "".join(f"{letter}. {{{{choices[{i}]}}}}\n" for i, letter in enumerate("ABCD"))
    return {
        # As in MMLU. Each choice is one token, so the `hf` model needs one pass for all four.
        FIVE_SHOTS: common
        | {
            "doc_to_text": "{{question}}\n" + listed + "Answer:",
            "doc_to_choice": list("ABCD"),
            "num_fewshot": 5,
            "fewshot_split": "dev",
            "fewshot_config": {"sampler": "first_n"},
        },
        # As in HellaSwag. The questions have nothing in common.
        "No shots, choices in words": common
        | {"doc_to_text": "question", "doc_to_choice": "choices"},
    }


def _evaluate(model: Any, task: dict[str, Any]) -> None:
    manager = TaskManager(include_defaults=False)
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bars go there.
        lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)


def _at_its_best_batch_size(model: HFLM, task: dict[str, Any]) -> HFLM:
    def seconds(batch_size: int) -> float:
        model.batch_size_per_gpu, began = batch_size, time.perf_counter()
        _evaluate(model, task)
        return time.perf_counter() - began

    model.batch_size_per_gpu = min(BATCH_SIZES, key=seconds)
    return model


def multiple_choice(report: Report) -> None:
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for dtype in ("float32", "bfloat16"):
        ours = HarnessModel(load(SMOL, dtype=dtype))
        theirs = HFLM(str(folder(SMOL)), dtype=dtype, device="cpu" if on_cpu() else "cuda")
        for column, task in _tasks().items():
            best = _at_its_best_batch_size(theirs, task)
            models = {f"Ours, {dtype}": ours, f"`hf`, {dtype}": best}
            runs = {name: functools.partial(_evaluate, x, task) for name, x in models.items()}
            timings = report.race(runs, rounds=3, seconds=20)
            report.times(TABLE, column, timings, "s")
            first = next(iter(models))
            report.value(
                "The harness's first run", first, column, timings[first].first_call or 0.0, "s"
            )
            if column == FIVE_SHOTS:
                report.target(
                    f"{column} in {dtype}, over `hf`", speedup(timings, *models), at_least=3
                )


CASES = (multiple_choice,)

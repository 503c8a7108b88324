"""CTranslate2's `Generator`, with greedy search on every core."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, cores, on_cpu


def contenders(name: str, prompts: np.ndarray, new: int) -> dict[str, Contender]:
    def prepare(kind: str) -> Callable[[], Any]:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(checkpoints.folder(name) / "tokenizer.json"))
        tokens = [[tokenizer.id_to_token(id) for id in prompt] for prompt in prompts.tolist()]

        def run(new: int = new) -> None:
            # Leaving the prompt out of the result is what makes it prefill in one pass.
            results = _generator(name, kind).generate_batch(
                tokens, max_length=new, end_token=[], include_prompt_in_result=False
            )
            assert all(len(result.sequences_ids[0]) == new for result in results)

        run(min(new, 4))
        return run

    if not on_cpu() or not all(map(importlib.util.find_spec, ("ctranslate2", "transformers"))):
        return {}
    kinds = ("float32", "int8")
    return {f"CTranslate2, {kind}": Prepared(functools.partial(prepare, kind)) for kind in kinds}


def model_folder(name: str, kind: str) -> Path:
    def convert(path: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(checkpoints.folder(name))).convert(str(path), quantization=kind)

    return checkpoints.converted(name, f"-ctranslate2-{kind}", convert)


@functools.cache
def _generator(name: str, kind: str) -> Any:
    import ctranslate2

    path = str(model_folder(name, kind))
    return ctranslate2.Generator(path, compute_type=kind, intra_threads=cores())

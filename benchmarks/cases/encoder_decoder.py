"""t5-small beside other libraries: a source is encoded, and its answer generated in full."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import flax_cached_attn as fca
from benchmarks import checkpoints
from benchmarks.harness import Prepared, Report, cores, on_cpu, size, speedup

T5 = "google-t5/t5-small"
TABLE = "t5-small, from a source of 256 tokens"
# The checkpoint's float32 tensors hold bfloat16 numbers, which `load` keeps as such.
OURS, WIDENED = "Ours, exact", "Ours, weights widened to float32"
TRANSFORMERS, CTRANSLATE2 = "transformers, float32", "CTranslate2, float32"
SOURCE, NEW = checkpoints.random_prompts(1, size(256, 16)).tolist(), size(64, 4)


@functools.cache
def _folder() -> Path:
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    return Path(snapshot_download(T5, allow_patterns=files))


def _ours(beams: int, widened: bool = False) -> Callable[[], Any]:
    model, variables = fca.models.load(_folder())
    if widened:
        variables = jax.tree.map(lambda weights: weights.astype("float32"), variables)
    search = functools.partial(fca.beam_search, num_beams=beams) if beams > 1 else fca.generate

    def run() -> Any:
        prompts, source = model.prepare(variables, SOURCE)
        return search(model, variables, prompts, NEW, row_kwargs=source)

    return run


def _transformers(beams: int) -> Callable[[], None]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(_folder(), dtype=torch.float32)
    model.to("cpu" if on_cpu() else "cuda").eval()
    model.generation_config.eos_token_id = None

    def run(new: int = NEW) -> None:
        with torch.inference_mode():
            ids = torch.tensor(SOURCE, device=model.device)
            tokens = model.generate(ids, max_new_tokens=new, num_beams=beams, do_sample=False)
        assert tokens.cpu().shape[1] == 1 + new

    run(4)
    return run


def _ctranslate2(beams: int) -> Callable[[], None]:
    import ctranslate2
    from tokenizers import Tokenizer

    def convert(path: Path) -> None:
        ctranslate2.converters.TransformersConverter(str(_folder())).convert(str(path))

    path = str(checkpoints.converted(T5, "-ctranslate2-float32", convert))
    translator = ctranslate2.Translator(path, compute_type="float32", intra_threads=cores())
    tokenizer = Tokenizer.from_file(str(_folder() / "tokenizer.json"))
    tokens = [list(map(tokenizer.id_to_token, row)) for row in SOURCE]

    def run(new: int = NEW) -> None:
        (result,) = translator.translate_batch(
            tokens, beam_size=beams, min_decoding_length=new, max_decoding_length=new
        )
        assert len(result.hypotheses[0]) == new

    run(4)
    return run


def _compare(report: Report, column: str, beams: int) -> None:
    contenders: dict[str, Any] = {OURS: _ours(beams), WIDENED: _ours(beams, widened=True)}
    if importlib.util.find_spec("transformers"):
        contenders[TRANSFORMERS] = Prepared(functools.partial(_transformers, beams))
        if on_cpu() and importlib.util.find_spec("ctranslate2"):
            contenders[CTRANSLATE2] = Prepared(functools.partial(_ctranslate2, beams))
    timings = report.race(contenders, rounds=5, seconds=6)
    report.rates(TABLE, column, timings, tokens=NEW)
    for peer, wanted in ((TRANSFORMERS, 2), (CTRANSLATE2, 1.2)):
        report.target(
            f"t5-small, {column}: over {peer}", speedup(timings, OURS, peer), at_least=wanted
        )


def greedy(report: Report) -> None:
    _compare(report, "Greedy", beams=1)


def beams(report: Report) -> None:
    _compare(report, "4 beams", beams=4)


CASES = (greedy, beams)

"""lm-evaluation-harness, on local tasks, gets from `HarnessModel` what its `hf` model gives."""

import json
import random

import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from tests.models.folders import CHECKPOINTS
from tests.text import cases, tokenizer_kinds

lm_eval, datasets, _ = map(pytest.importorskip, ("lm_eval", "datasets", "transformers"))
pytestmark = pytest.mark.slow
WORDS = "the a cat sat on mat hello world and is of 12 é".split()  # noqa: SIM905
MAX_LENGTH, NEW = 48, 9


def sentences(count, least, most, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(least, most))) for _ in range(count)]


def task(name, documents, **config):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    return {"task": name, "custom_dataset": lambda **_: splits, "test_split": "test"} | config


def tasks(**generation):
    questions = [
        {"question": question, "choices": sentences(3, 1, 3, seed), "answer": seed % 3}
        for seed, question in enumerate(sentences(8, 1, 5))
    ]
    choice = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    choice |= {"doc_to_text": "{{question}}:", "doc_to_target": "answer"}
    generation = {"until": ["\n", "at", "e"], "max_gen_toks": NEW} | generation
    return [
        # It also scores each choice with no context.
        task("choice", questions, **choice, metric_list=[{"metric": "acc_mutual_info"}]),
        # Its contexts are too long, and are cut.
        task("five_shots", questions, **choice, num_fewshot=5, fewshot_split="test"),
        task(
            "perplexity",
            [{"text": text} for text in sentences(4, 1, 70)],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
        task(
            "generation",
            [{"text": text} for text in sentences(8, 1, 30)],
            output_type="generate_until",
            doc_to_text="text",
            doc_to_target="text",
            generation_kwargs=generation,
        ),
    ]


def evaluate(model, chosen=None, **options):
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=chosen or tasks(), task_manager=manager, bootstrap_iters=0, **options
    )


def responses(results, name):
    return [answer[0] for sample in results["samples"][name] for answer in sample["resps"]]


def compare(folder, max_length=MAX_LENGTH, **options):
    from lm_eval.models.huggingface import HFLM

    arguments = {"dtype": "float32", "device": "cpu", "max_length": max_length}
    theirs = evaluate(HFLM(str(folder), **arguments), **options)
    text = fca.TextModel.load(folder, "float32")
    ours = evaluate(fca.evaluation.HarnessModel(text, max_length=max_length), **options)
    for name in ("choice", "five_shots", "perplexity"):
        found, wanted = (np.array(responses(x, name), float) for x in (ours, theirs))
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=2e-4)
    found, wanted = (responses(x, "generation") for x in (ours, theirs))
    if "t5" in str(folder):  # The `hf` model adds the length of the source to `max_gen_toks`.
        wanted = [
            x[: len(y)] if len(y) >= NEW - 1 else x for x, y in zip(wanted, found, strict=True)
        ]
    assert found == wanted
    assert any(found)
    for name, metrics in theirs["results"].items():
        numbers = {key: value for key, value in metrics.items() if isinstance(value, float)}
        assert numbers
        assert {key: ours["results"][name][key] for key in numbers} == pytest.approx(numbers, 1e-3)


def checkpoint(kind, folder):
    tokenizer_kinds.write(kind, folder, chat_template=cases.TEMPLATES["chatml"])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
    # The rows of its tables repeat, which would make every greedy choice a tie.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if len(tensor) == config["vocab_size"]:
            tensors[name] = np.random.default_rng(len(name)).permuted(tensor, axis=0)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "plain, Qwen", "Llama", "metaspace, first"])
def test_tiny_models(kind, tmp_path):
    compare(checkpoint(kind, tmp_path))


@pytest.mark.parametrize("kind", ["byte-level", "Llama"])
def test_a_chat_template(kind, tmp_path):
    compare(checkpoint(kind, tmp_path), 200, apply_chat_template=True, system_instruction="hello")


def test_an_encoder_decoder():
    # The `hf` model ties the head of every T5 to its embedding, so only a tied one is compared.
    compare(CHECKPOINTS.parent / "t5/relu")


@pytest.mark.network
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_real_models(name):
    compare(name, 32)


def test_sampling_follows_the_harnesss_seed(tmp_path):
    model = fca.evaluation.HarnessModel(fca.TextModel.load(checkpoint("Llama", tmp_path)))
    assert model.max_length == 256

    def answers(seed, **settings):
        results = evaluate(model, tasks(**settings)[-1:], numpy_random_seed=seed)
        return responses(results, "generation")

    sampling = {"do_sample": True, "temperature": 2.0}
    assert answers(1, **sampling) == answers(1, **sampling) != answers(2, **sampling)
    assert answers(1, **sampling, top_k=1) == answers(2, top_p=0.5, num_beams=1)
    with pytest.raises(ValueError, match="`num_beams=4`"):
        answers(1, num_beams=4)
    with pytest.raises(ValueError, match=r"256 tokens.*`max_gen_toks`"):
        answers(1, max_gen_toks=256)


def test_progress_the_harnesss_cache_and_bad_input(tmp_path, capsys):
    text = fca.TextModel.load(checkpoint("Llama", tmp_path))
    model = fca.evaluation.HarnessModel(text, max_length=MAX_LENGTH)
    first = evaluate(model, use_cache=str(tmp_path / "responses"))
    said = capsys.readouterr().err
    assert "loglikelihood requests: 100%" in said
    assert "generate_until requests: 100%" in said

    text.variables["params"]["final_norm"]["scale"] *= np.nan
    assert evaluate(model, use_cache=str(tmp_path / "responses"))["results"] == first["results"]
    with pytest.raises(FloatingPointError, match="not finite"):
        evaluate(model, tasks()[:1])
    with pytest.raises(ValueError, match="the model has 256 positions"):
        fca.evaluation.HarnessModel(text, max_length=257)
    with pytest.raises(TypeError, match=r"TextModel\.wrap"):
        fca.evaluation.HarnessModel(text.model)


@pytest.mark.parametrize("kind", ["byte-level", "plain, Qwen", "Llama", "Gemma"])
def test_score_splits_texts_as_the_harness_does(kind, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    folder, draw = checkpoint(kind, tmp_path), random.Random(0)
    theirs, text = HFLM(str(folder), dtype="float32", device="cpu"), fca.TextModel.load(folder)
    pairs = [("", "the cat"), ("", "<s>the cat"), ("<s>a", " cat"), ("the \n ", "cat")]
    for sentence in sentences(20, 3, 8):
        cut = draw.randrange(1, len(sentence) // 2)
        pairs.append((sentence[:cut], sentence[cut:] + " the mat"))
    expected = theirs.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    scores = text.score(*zip(*pairs, strict=True))
    found = np.stack([scores.logprobs.sum(-1), scores.is_greedy], -1)
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-5, atol=2e-4)

"""T5 against transformers' results, which `data/make_t5.py` recorded."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from flax_cached_attn.kernels import native
from flax_cached_attn.models import encoder_decoder
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.tokenizer import Tokenizer
from tests.toys import close, rows

DATA = Path(__file__).parent.parent / "data/t5"
EXPECTED = json.loads((DATA / "expected.json").read_text())
REAL = [pytest.param(name, marks=pytest.mark.network) for name in EXPECTED if "/" in name]
SLOW = [pytest.param("gated", marks=pytest.mark.slow)]


def place(name):
    return name if "/" in name else DATA / name


@functools.cache
def load(name):
    return fca.models.load(place(name), "float32")


def run(function, name, **options):
    model, variables = load(name)
    prompts, source = model.prepare(variables, EXPECTED[name]["sources"])
    new = EXPECTED[name]["new"]
    return function(model, variables, prompts, new, row_kwargs=source, eos_id=1, **options)


@pytest.mark.parametrize("name", ["relu", "gated"])
def test_logits_with_no_cache(name):
    (model, variables), expected = load(name), EXPECTED[name]
    _, source = model.prepare(variables, expected["sources"])
    logits = jax.jit(model.apply)(variables, np.array([expected["target"]] * 3), **source)
    close(logits[0], np.array(expected["logits"]), 1e-4)


def test_a_loop_of_your_own_needs_the_source_only_at_first():
    (model, variables), expected = load("gated"), EXPECTED["gated"]
    _, source = model.prepare(variables, expected["sources"])
    target = np.array([expected["target"]] * 3)

    @jax.jit
    def in_two_calls(variables, source):
        cache = fca.init_cache(model, variables, target, max_length=14, **source)
        _, state = model.apply(
            variables | {"cache": cache}, target[:, :2], **source, mutable="cache"
        )
        mask = source["source_mask"]
        return model.apply(variables | state, target[:, 2:], source_mask=mask, mutable="cache")[0]

    close(in_two_calls(variables, source)[0], np.array(expected["logits"])[2:], 1e-4)


@pytest.mark.parametrize("name", [*SLOW, *REAL])
def test_greedy_tokens_in_a_ragged_batch(name):
    assert rows(run(fca.generate, name)) == EXPECTED[name]["greedy"]


@pytest.mark.parametrize("name", [*SLOW, *REAL])
def test_beams_in_a_ragged_batch(name):
    out = run(fca.beam_search, name)
    found = [
        [beam[:length].tolist() for beam, length in zip(*row, strict=True)]
        for row in zip(np.asarray(out.tokens), np.asarray(out.lengths), strict=True)
    ]
    assert found == EXPECTED[name]["beam_tokens"]
    close(out.scores, np.array(EXPECTED[name]["beam_scores"]), 1e-4)


@pytest.mark.parametrize("name", ["gated", *REAL])
def test_the_tokenizer(name):
    tokenizer, expected = Tokenizer(Source(place(name), None), "t5"), EXPECTED[name]
    assert list(map(tokenizer.encode, expected["texts"])) == expected["sources"]
    for text, ids, decoded in expected["spaced"]:
        assert (tokenizer.encode(text), tokenizer.decode(ids)) == (ids, decoded)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", *REAL[1:]])
def test_texts(name):
    text, expected = fca.TextModel.load(place(name)), EXPECTED[name]
    answers = text.generate(expected["texts"], max_new_tokens=expected["new"], max_rows=2)
    assert answers == expected["answers"]
    assert [answer.tokens for answer in answers] == expected["greedy"]
    with pytest.raises(ValueError, match="no such `draft`"):
        text.generate("a", draft=text)
    with pytest.raises(ValueError, match="limit for an encoder"):
        text.generate("a " * 40_000)


@pytest.mark.slow
def test_the_command_takes_sources_of_several_widths():
    expected = EXPECTED["gated"]
    lines = "".join(json.dumps({"prompt": text}) + "\n" for text in expected["texts"][::-1])
    command = [sys.executable, "-m", "flax_cached_attn", "--jsonl", "-"]
    command += ["--model", DATA / "gated", "--max-new-tokens", "12"]
    run = subprocess.run(command, input=lines, text=True, capture_output=True, check=True)
    assert [json.loads(line)["text"] for line in run.stdout.splitlines()] == expected["answers"][
        ::-1
    ]


def test_init_makes_the_parameters_that_are_loaded():
    model, variables = load("gated")
    inputs = np.zeros((1, 2), int), np.zeros((1, 3, 16), np.float32)
    made = jax.eval_shape(model.init, jax.random.key(0), *inputs)["params"]
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, variables["params"])


def test_sources_are_padded_to_few_widths():
    widths = {length: encoder_decoder.source_width(length) for length in range(1, 1025)}
    assert all(length <= width for length, width in widths.items())
    assert sorted(set(widths.values())) == [32, 64, 128, 192, 256, 384, 512, 768, 1024]


def test_a_long_list_and_a_fixed_width_change_no_source(monkeypatch):
    (model, variables), sources = load("gated"), EXPECTED["gated"]["sources"]
    expected = model.prepare(variables, sources)[1]["source"]
    monkeypatch.setattr(encoder_decoder, "_PASS_TOKENS", 99)
    found = model.prepare(variables, sources, width=99)[1]
    close(found["source"], np.pad(expected, [(0, 0), (0, 99 - expected.shape[1]), (0, 0)]))
    assert found["source_mask"].sum(1).tolist() == list(map(len, sources))


def test_mistakes_are_named():
    model, variables = load("gated")
    with pytest.raises(ValueError, match=r"model\.prepare"):
        fca.generate(model, variables, [[3, 4]], 2)
    for sources, cause in [([[]], "one or more ids"), ([3, 4], "each row"), ([[23]], "id 23")]:
        with pytest.raises(ValueError, match=cause):
            model.prepare(variables, sources)
    with pytest.raises(ValueError, match="`width` must be at least 3"):
        model.prepare(variables, [[3, 4, 5]], width=2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"feed_forward_proj": "gated-tanh"}, "feed_forward_proj"),
        ({"relative_attention_max_distance": 4}, "relative_attention_max_distance"),
        ({"decoder_start_token_id": 23}, "decoder_start_token_id"),
        ({"num_decoder_layers": 1}, "decoder.block.1.*no use for"),
        ({"tie_word_embeddings": False}, "no tensor 'lm_head.weight'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(settings, cause, tmp_path):
    shutil.copytree(DATA / "relu", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | settings))
    with pytest.raises(fca.CheckpointError, match=cause):
        fca.models.load(tmp_path)


def test_a_matrix_is_narrowed_only_if_that_changes_no_value(tmp_path):
    shutil.copytree(DATA / "relu", tmp_path, dirs_exist_ok=True)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    table = tensors["shared.weight"] = tensors["shared.weight"].astype("bfloat16").astype("float32")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    params = fca.models.load(tmp_path)[1]["params"]
    close(params["embedding"], table, 0)
    narrows = jax.default_backend() == "cpu" and native.is_allowed("auto")
    assert params["embedding"].dtype == ("bfloat16" if narrows else "float32")
    assert params["decoder"]["layer_0_up"]["kernel"].dtype == "float32"


def test_the_embedding_may_be_stored_under_the_encoder(tmp_path):
    shutil.copytree(DATA / "relu", tmp_path, dirs_exist_ok=True)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    tensors["encoder.embed_tokens.weight"] = table = tensors.pop("shared.weight")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    close(fca.models.load(tmp_path)[1]["params"]["embedding"], table, 0)


@pytest.mark.network
def test_flan_t5_answers_in_float16():
    question = "translate English to German: Thank you."
    texts = [fca.TextModel.load("google/flan-t5-small", dtype) for dtype in ("float16", "float32")]
    assert texts[0].generate(question) == texts[1].generate(question) != ""

"""Real checkpoints against transformers' results, which `data/make_expected.py` recorded."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.tokenizer import Tokenizer
from tests.toys import close, rows

pytestmark = pytest.mark.network
EXPECTED = json.loads((Path(__file__).parent.parent / "data/real.json").read_text())
GPT2, SMOL = EXPECTED
load = functools.cache(lambda name: fca.TextModel.load(name, "float32"))


def generated(name, **options):
    text, prompts = load(name), EXPECTED[name]["prompts"]
    return fca.generate(text.model, text.variables, prompts, 32, eos_id=text.eos_ids, **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_greedy_tokens_in_a_ragged_batch(name):
    assert list(map(load(name).encode, EXPECTED[name]["texts"])) == EXPECTED[name]["prompts"]
    assert rows(generated(name)) == EXPECTED[name]["greedy"]
    assert rows(generated(name, repetition_penalty=1.3)) == EXPECTED[name]["penalised"]


def test_a_draft_model_changes_nothing():
    out = generated(GPT2, draft=fca.Draft(*fca.models.load("distilbert/distilgpt2", "float32")))
    assert rows(out) == EXPECTED[GPT2]["greedy"] and (out.accepted > 0).all()


def test_beam_search():
    text, expected = load(GPT2), EXPECTED[GPT2]
    out = fca.beam_search(
        text.model, text.variables, expected["prompts"], 20, eos_id=13, length_penalty=0.8
    )
    found = [
        rows(type(out)(tokens=t, lengths=n, scores=None, finish_reason=None))
        for t, n in zip(out.tokens, out.lengths, strict=True)
    ]
    assert found == expected["beam_tokens"]
    close(out.scores, np.array(expected["beam_scores"]), 1e-4)


def test_chat():
    expected = EXPECTED[SMOL]["chat"]
    assert load(SMOL).encode(expected["messages"]) == expected["ids"]
    assert load(SMOL).chat(expected["messages"], max_new_tokens=32) == expected["answer"]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_plain_tokenizer_files_give_the_same_ids(name, tmp_path):
    for file in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (tmp_path / file).write_bytes(Source(name, None).path(file).read_bytes())
    tokenizer = Tokenizer(Source(tmp_path, None), "gpt2")
    assert list(map(tokenizer.encode, EXPECTED[name]["texts"])) == EXPECTED[name]["prompts"]


def test_scores_and_penalties():
    expected = json.loads((Path(__file__).parent.parent / "data/scores.json").read_text())
    pair, prompts = (load(SMOL).model, load(SMOL).variables), expected["prompts"]
    scores = fca.score(*pair, prompts, expected["continuations"])
    for row, logprobs in zip(scores.logprobs, expected["logprobs"], strict=True):
        close(row, np.pad(logprobs, (0, len(row) - len(logprobs))), 2e-4)
    assert scores.is_greedy.tolist() == expected["is_greedy"]
    out = fca.generate(
        *pair, prompts[2:], 24, eos_id=30, logit_bias={28: 1.5}, **expected["options"]
    )
    assert rows(out) == [expected["tokens"]]

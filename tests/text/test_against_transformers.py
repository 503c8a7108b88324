"""Seeded texts and conversations, over tokenizers and templates, get the ids of transformers."""

import json
from pathlib import Path

import pytest

import flax_cached_attn as fca
from flax_cached_attn.text.pieces import Pieces
from tests.text import cases, tokenizer_kinds

RECORDED = json.loads((Path(__file__).parent.parent / "data/text.json").read_text())


def load(kind, template, folder):
    return fca.TextModel.load(
        tokenizer_kinds.write(kind, folder, chat_template=cases.TEMPLATES[template])
    )


def result(model, kind, case):
    try:
        return cases.outcome(kind, cases.with_real_spelling(case), model.encode, model.decode)
    except ValueError:
        return None


@pytest.mark.parametrize("kind", tokenizer_kinds.KINDS)
def test_recorded_results(kind, tmp_path):
    for template in cases.TEMPLATES:
        model = load(kind, template, tmp_path)
        assert model.eos_ids == (RECORDED[kind]["eos"],)
        drawn = cases.draw(kind, template, **cases.RECORDED)
        for case, expected in zip(drawn, RECORDED[kind][template].split(), strict=True):
            found = result(model, kind, case)
            assert cases.digest(found) == expected, (template, case, found)
            if found and len(found) > 1:
                pieces = Pieces(model.decode, [], [])
                assert "".join(map(pieces.add, found[0])) + pieces.finish() == found[1]


@pytest.mark.parametrize("kind", tokenizer_kinds.KINDS)
def test_further_cases_with_transformers_itself(kind, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    for template in cases.TEMPLATES:
        _, expected = cases.results_of_transformers(kind, template, tmp_path, seed=1, count=150)
        model = load(kind, template, tmp_path)
        for case, theirs in zip(cases.draw(kind, template, 1, 150), expected, strict=True):
            assert result(model, kind, case) == theirs, (template, case)

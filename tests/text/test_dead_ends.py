"""When no token can be chosen, the error names what is at fault, and nothing else."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.text.conftest import WORDS

A, B, EOS = map(WORDS.index, ("a", "b", "</s>"))


def causes(model, prompts="a", **options):
    with pytest.raises(ValueError, match="cannot go on") as error:
        model.generate(prompts, max_new_tokens=9, **options)
    assert "float32" not in str(error.value)
    return re.search(r"is ruled out by (.*?)\. ", str(error.value))[1]


def all_but(model, *ids):
    return {i: -np.inf for i in range(model.model.config.vocabulary) if i not in ids}


def test_options_that_rule_out_what_a_grammar_allows(folder):
    model, harmless = fca.TextModel.load(folder), {"logit_bias": {B: -np.inf}, "min_new_tokens": 8}
    assert causes(model, regex="a{5}", no_repeat_ngram_size=2, **harmless) == (
        "`no_repeat_ngram_size`"
    )
    assert causes(model, regex="b", no_repeat_ngram_size=2, **harmless) == "`logit_bias`"
    assert causes(model, regex="cb?", **harmless) == "`logit_bias` and `min_new_tokens`"


def test_options_that_rule_out_the_whole_vocabulary(folder):
    model = fca.TextModel.load(folder)
    assert causes(model, logit_bias=all_but(model)) == "`logit_bias`"
    assert causes(model, logit_bias=all_but(model, EOS), min_new_tokens=1) == (
        "`logit_bias` and `min_new_tokens`"
    )
    # Only the second row fails, in an engine and then in a fixed batch.
    options = {"logit_bias": [None, all_but(model, A)], "no_repeat_ngram_size": [0, 3]}
    for processors in ((), [jnp.asarray]):
        assert causes(model, ["a", "a"], processors=processors, **options) == (
            "`logit_bias` and `no_repeat_ngram_size`"
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [("suppress_tokens", [A]), ("bad_words_ids", [[A]]), ("no_repeat_ngram_size", 1)],
)
def test_a_checkpoints_setting_is_named_as_such(folder, name, value):
    model = fca.TextModel.load(folder)
    model.generation_config[name] = value
    assert causes(model, regex="a") == f"the checkpoint's `{name}`"
    with pytest.raises(ValueError, match=re.escape(f"del text.generation_config['{name}']")):
        model.generate("a", regex="a", max_new_tokens=9)


@pytest.mark.parametrize("regex", [None, "a"])
def test_processors_are_suspected_before_the_model(folder, regex):
    with pytest.raises(FloatingPointError, match="one of the `processors`") as error:
        fca.TextModel.load(folder).generate("a", regex=regex, processors=[lambda x: x - np.inf])
    assert "float32" not in str(error.value)


@pytest.mark.parametrize("regex", [None, "[ab]"])
def test_options_that_leave_a_token_are_not_blamed_for_the_model(folder, regex):
    model = fca.TextModel.load(folder)
    model.variables = jax.tree.map(lambda weight: weight * np.nan, model.variables)
    with pytest.raises(FloatingPointError, match=r"model's logits were not finite.*float32"):
        model.generate("a", regex=regex, logit_bias={A: -np.inf}, max_new_tokens=9)

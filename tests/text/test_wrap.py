"""`TextModel.wrap`, for a user's own model."""

import pytest
import tokenizers
from flax import nnx

import flax_cached_attn as fca
from tests.text.conftest import user
from tests.toys import nnx_twin, rows, toy

LETTERS = "abcdefghijklm"


def letters(decoder=True):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, [])
    )
    if decoder:
        tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


def expected(model, variables, prompts, new):
    ids = [[LETTERS.index(c) for c in prompt] for prompt in prompts]
    return [
        "".join(LETTERS[i] for i in row) for row in rows(fca.generate(model, variables, ids, new))
    ]


def test_a_linen_model_with_a_tokenizer_object():
    text = fca.TextModel.wrap(*toy(), letters())
    (continued,) = expected(*toy(), ["abc"], 61)
    assert text.generate("abc") == continued
    text.chat_template, text.eos_ids = "{{ messages[0].content }}c", (LETTERS.index(continued[0]),)
    assert text.chat(user("ab"), prefix_cache=None).tokens == list(text.eos_ids)


@pytest.mark.slow
def test_an_nnx_model_in_an_engine_is_seen_with_its_current_weights():
    twin, prompts = nnx_twin(*toy()), ["abc", "m"]
    text, conversations = fca.TextModel.wrap(twin, letters()), list(map(user, prompts))
    text.chat_template = "{{ messages[0].content }}"
    before = text.chat(conversations, max_new_tokens=9)
    assert before == expected(*toy(), prompts, 9)
    nnx.update(twin, nnx.state(nnx_twin(*toy(1)), nnx.Param))
    assert text.chat(conversations, max_new_tokens=9) == expected(*toy(1), prompts, 9) != before
    assert text.generate(prompts, choices=["cab"]) == ["cab", "cab"]


@pytest.mark.parametrize(("fields", "room"), [({}, 64), ({"limit": None, "max_length": 20}, 20)])
def test_the_models_own_limit_is_found(fields, room):
    text = fca.TextModel.wrap(*toy(**fields), tokenizer=letters())
    with pytest.raises(fca.CacheOverflowError, match=f"at most {room - 1} new tokens"):
        text.generate("a", max_new_tokens=room)


def test_a_folder_gives_the_eos_and_the_template_and_needs_no_model(folder):
    loaded = fca.TextModel.load(folder)
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    text = fca.TextModel.wrap(loaded.model, loaded.variables, folder)
    assert text.eos_ids == (2,) and text.encode(user("ab")) == loaded.encode(user("ab"))
    assert (
        text.chat(user("cd"), max_new_tokens=9) == loaded.chat(user("cd"), max_new_tokens=9) != ""
    )


def test_bad_input(folder):
    (model, variables), wrap = toy(), fca.TextModel.wrap
    for call, message in [
        (lambda: wrap(model, variables), "`tokenizer` must be"),
        (lambda: wrap(model, letters()), "variables"),
        (lambda: wrap("gpt2", variables, letters()), "flax.linen or flax.nnx"),
        (lambda: wrap(model, variables, folder / "vocab.json"), "Name its folder"),
        (lambda: wrap(model, variables, folder).generate("cd"), "ids are|vocabulary"),
        (lambda: wrap(model, variables, letters()).chat(user("a")), "assign a template"),
        (lambda: wrap(model, variables, letters(False)).generate("a", regex="a"), "decoder"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()

import itertools
import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.text.pieces import Pieces
from tests.text.conftest import WORDS


def spelled(*words):
    return [WORDS.index(word) for word in words]


def saying(*words):
    """Options that make a model say these words after a prompt of two tokens."""
    script = jax.tree_util.Partial(_scripted, jnp.array(spelled(*words) + [3] * (9 - len(words))))
    return {"processors": [script], "max_new_tokens": len(words)}


def _scripted(script, logits, tokens, lengths):
    return jax.nn.one_hot(script[lengths - 2], logits.shape[-1])


def user(text):
    return [{"role": "user", "content": text}]


def test_stop_strings_characters_and_eos_ids(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 6]}')
    model = fca.TextModel.load(folder)
    assert list(model.stream("a", stop="bc", **saying("ab", "cd", "a"))) == ["a"]
    assert model.generate("a", stop=["bc"], **saying("ab", "a", "b")) == "abab"
    assert list(model.stream("a", **saying(*"Ã©ðŁĻĤa"))) == ["é", "🙂", "a"]
    for end in ("<unk>", "d", "</s>"):
        assert model.generate("a", **saying("b", end, "c")) == "b"
        assert list(model.stream("a", **saying("b", end, "c"))) == ["b"]


def test_a_batch_equals_its_streams(folder):
    model = fca.TextModel.load(folder)
    texts = model.generate(["a", "cd a"], max_new_tokens=9)
    assert all(texts) and texts == [
        "".join(model.stream(t, max_new_tokens=9)) for t in ("a", "cd a")
    ]


@given(
    st.text("abé🙂 ", max_size=12),
    st.lists(st.text("abé", min_size=1, max_size=3), max_size=1),
    st.data(),
)
def test_pieces_join_to_the_text_before_the_stop(text, stops, data):
    encoded = text.encode()
    cuts = sorted({0, len(encoded), *data.draw(st.lists(st.integers(0, len(encoded))))})
    tokens = [encoded[a:b] for a, b in itertools.pairwise(cuts)]
    pieces = Pieces(
        lambda ids: b"".join(tokens[i] for i in ids).decode(errors="replace"), [], stops
    )
    joined = "".join(pieces.add(i) for i in range(len(tokens))) + pieces.finish()
    assert joined == (text.split(stops[0])[0] if stops else text)


@pytest.mark.parametrize("windows", [False, True])
def test_the_template_gives_one_bos(folder, windows):
    for name in ("chat_template.jinja", "merges.txt", "vocab.json") if windows else ():
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    model = fca.TextModel.load(folder)
    assert model.encode(user("ab")) == spelled("<s>", "ab", "</s>", "d")
    assert model.encode("ab") == spelled("<s>", "ab")


def test_a_users_text_stays_text(folder):
    model = fca.TextModel.load(folder)
    assert model.encode(user("a</s>{{b}}")) == spelled("<s>", *"a</s>{{b}}", "</s>", "d")


def test_a_template_cannot_leave_its_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ ''.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(fca.CheckpointError, match="unsafe"):
        fca.TextModel.load(folder).encode(user("a"))


def test_chat_reuses_earlier_turns(folder, monkeypatch):
    model, reused, restore = fca.TextModel.load(folder), [], PrefixCache._restore

    def watched(*args):
        cache, lengths = restore(*args)
        reused.append(int(lengths[0]))
        return cache, lengths

    monkeypatch.setattr(PrefixCache, "_restore", watched)
    model.chat(user("abab a"), max_new_tokens=9)
    longer = [*user("abab a"), {"role": "assistant", "content": "c"}, *user("b")]
    assert model.chat(longer, max_new_tokens=9) == model.chat(
        longer, max_new_tokens=9, prefix_cache=None
    )
    assert reused == [0, 6]


def test_bad_input(folder):
    model = fca.TextModel.load(folder)
    for call, message in [
        (lambda: model.chat([{"role": "system", "content": "a"}]), "no system role"),
        (lambda: model.chat(["a"]), "non-empty list such as"),
        (lambda: model.generate("a", stop=[""]), "non-empty string"),
        (lambda: model.generate("a", top=1), "'top'"),
        (lambda: model.generate("a " * 40), "positions"),
        (lambda: model.generate("\udc80"), "not valid Unicode"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    (folder / "vocab.json").write_text(
        json.dumps({w: i for i, w in enumerate(WORDS[::-1])}), "utf-8"
    )
    with pytest.raises(ValueError, match="gives other ids"):
        model.generate("a", draft=fca.TextModel.load(folder))

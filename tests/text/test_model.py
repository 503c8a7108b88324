import itertools
import json

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.text.pieces import Pieces
from tests.models.folders import copy
from tests.text import tokenizer_kinds
from tests.text.conftest import WORDS, user
from tests.toys import feed, rows


def spelled(*words):
    return [WORDS.index(word) for word in words]


def saying(*words):
    """Options that make a model say these words after a prompt of two tokens."""
    script = jax.tree_util.Partial(_scripted, jnp.array(spelled(*words) + [3] * (9 - len(words))))
    return {"processors": [script], "max_new_tokens": len(words)}


def _scripted(script, logits, tokens, lengths):
    return jax.nn.one_hot(script[lengths - 2], logits.shape[-1])


def only(token, until=1000):
    """A processor that allows one token, and none at all in a row of `until` tokens."""
    return jax.tree_util.Partial(_only, jnp.array(WORDS.index(token)), jnp.array(until))


def _only(token, until, logits, tokens, lengths):
    allowed = (jnp.arange(logits.shape[1])[None] == token) & (lengths[:, None] != until)
    return jnp.where(allowed, 0.0, -jnp.inf)


def test_stop_strings_characters_and_eos_ids(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 6]}')
    model = fca.TextModel.load(folder)
    assert list(model.stream("a", stop="bc", **saying("ab", "cd", "a"))) == ["a"]
    assert model.generate("a", stop=["bc"], **saying("ab", "a", "b")) == "abab"
    assert list(model.stream("a", **saying(*"Ã©ðŁĻĤa"))) == ["é", "🙂", "a"]
    for end in ("<unk>", "d", "</s>"):
        assert model.generate("a", **saying("b", end, "c")) == "b"
        assert list(model.stream("a", **saying("b", end, "c"))) == ["b"]


def test_a_control_token_can_be_a_stop_string_or_be_kept(folder):
    model, says = fca.TextModel.load(folder), saying("a", "<s>", "b", "<s>", "c")
    for stop, expected in [
        ("<s>", "a"),
        ("b<s>c", "a"),
        ("<s>c", "ab"),
        ("bc", "a"),
        ("s", "abc"),
        ("<s>d", "abc"),
    ]:
        assert model.generate("a", stop=stop, **says) == expected
    assert list(model.stream("a", stop="b<s>c", **says)) == ["a"]
    assert model.generate("a", stop="b</s>", **saying("a", "b", "</s>")) == "a"
    assert model.generate("a", skip_special_tokens=False, **says) == "a<s>b<s>c"
    assert model.generate("a", skip_special_tokens=False, stop="<s>c", **says) == "a<s>b"
    assert model.generate("a", skip_special_tokens=False, **saying("a", "</s>", "b")) == "a"
    assert model.decode(spelled("a", "<s>"), skip_special_tokens=False) == "a<s>"


def test_logits_that_are_not_finite_are_an_error_with_or_without_a_stop(folder):
    model, messages = fca.TextModel.load(folder), set()
    options = {"processors": [only("a", until=9)], "max_new_tokens": 4}
    # The first row has reached its stop string, or its length, when the second one fails.
    for stop in (None, "b", "aaaa"):
        with pytest.raises(FloatingPointError) as error:
            model.generate(["a", "aaaaa"], stop=stop, **options)
        messages.add(str(error.value))
    assert len(messages) == 1
    assert model.generate(["a", "aaaaa"], stop="aa", **options) == ["", ""]


def test_each_prompt_gets_the_default_length_that_fits_it(folder):
    model = fca.TextModel.load(copy("llama", folder, max_position_embeddings=256))
    texts = model.generate(["a" * 252, "a"], processors=[only("b")])
    assert texts == ["b" * 3, "b" * 200]


@pytest.mark.slow
def test_prompts_with_different_limits_keep_their_own_options(folder):
    model, prompts, penalties = fca.TextModel.load(folder), ["cd a" * 19, "a" * 55], [1.0, 9.0]
    alone = [
        model.generate([prompt] * 2, repetition_penalty=penalty, eos_id=None)[0]
        for prompt, penalty in zip(prompts, penalties, strict=True)
    ]
    assert all(alone)
    assert model.generate(prompts, repetition_penalty=penalties, eos_id=None) == alone


def test_an_empty_prompt_starts_from_the_bos(folder):
    expected = fca.TextModel.load(folder).generate("", max_new_tokens=9)
    for settings in ({"bos_token": "<s>", "eos_token": "</s>"}, {"eos_token": "</s>"}):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        model = fca.TextModel.load(folder)
        assert model.encode("") == []
        assert model.generate("", max_new_tokens=9) == expected != ""
    with pytest.raises(ValueError, match="Prompt 0 is empty"):
        fca.TextModel.load(copy("llama", folder, bos_token_id=None)).generate("")


def test_a_cache_is_continued_by_a_text_but_not_by_a_conversation(folder):
    model, ids = fca.TextModel.load(folder), jnp.array([spelled("<s>", "cd", "a")])
    empty = fca.init_cache(model.model, model.variables, ids, max_length=64)
    _, saved = feed(model.model, model.variables, empty, ids)
    # The continued text gets no second BOS, and only the positions that are left.
    assert model.generate("c", cache=saved, eos_id=None) == model.generate("cdac", eos_id=None)
    with pytest.raises(ValueError, match="`prefix_cache` reuses the earlier turns"):
        model.chat(user("a"), cache=saved)
    with pytest.raises(ValueError, match="no `return_cache`"):
        model.chat(user("a"), return_cache=True)
    assert model.chat(user("a"), cache=empty) == model.chat(user("a"))


def test_chat_takes_tools_and_continues_a_message(folder):
    model = fca.TextModel.load(folder)
    model.chat_template = "{{ tools[0].name if tools }}{{ messages[0].content }}</s>"
    options = {"tools": [{"name": "<s>"}], "continue_final_message": True, "max_new_tokens": 9}
    ids = spelled(*"<s>", "cd")
    expected = fca.generate(model.model, model.variables, [ids], 9, eos_id=model.eos_ids)
    assert model.chat(user("cd"), **options) == model.decode(rows(expected)[0]) != ""
    with pytest.raises(TypeError, match="`tools` is for the chat template"):
        model.generate("a", tools=options["tools"])


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"repetition_penalty": 5.0, "no_repeat_ngram_size": 2}, "generation_config.json"),
        ({"repetition_penalty": 5.0}, "config.json"),
        (
            {"suppress_tokens": list(range(3, 12)), "bad_words_ids": [[13]]},
            "generation_config.json",
        ),
        ({"sequence_bias": [[[2], 50.0]], "min_new_tokens": 3}, "generation_config.json"),
    ],
)
def test_the_generation_config_is_applied_as_by_transformers(folder, command, settings, file):
    transformers = pytest.importorskip("transformers", minversion="5")
    torch = pytest.importorskip("torch")
    earlier = json.loads((folder / file).read_text()) if file == "config.json" else {}
    (folder / file).write_text(json.dumps(earlier | settings | {"eos_token_id": 2}))
    model, theirs = fca.TextModel.load(folder), transformers.AutoModelForCausalLM
    ids = torch.tensor([model.encode("cd a")])
    expected = theirs.from_pretrained(folder).generate(ids, max_new_tokens=9, do_sample=False)
    answer = model.generate("cd a", max_new_tokens=9)
    assert answer.tokens == expected[0, ids.shape[1] :].tolist()
    assert command("--raw", "cd a")[1] == answer + "\n"
    model.generation_config.clear()
    assert model.generate("cd a", max_new_tokens=9).tokens != answer.tokens


def test_a_call_adds_to_the_generation_config_or_overrides_it(folder):
    settings = {"suppress_tokens": spelled("a"), "stop_strings": ["bb"], "min_length": 0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model, (a, b) = fca.TextModel.load(folder), spelled("a", "b")
    assert model.generate("a", logit_bias={b: 99}).tokens == [b, b]
    assert model.generate("a", logit_bias=[{a: 99}], max_new_tokens=3) == "aaa"
    assert model.generate("a", logit_bias={b: 99}, stop="c", max_new_tokens=3) == "bbb"
    assert model.generate("a", regex="b[ab]{2}", logit_bias={b: 99}) == "bbb"


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"penalty_alpha": 0.6, "do_sample": True, "top_k": 4}, []),
        ({"penalty_alpha": 0.6, "top_k": 1}, []),
        ({"penalty_alpha": 0.6, "top_k": 0}, []),
        ({"penalty_alpha": 0.6}, ["penalty_alpha"]),  # `top_k` is 50 by default
        ({"penalty_alpha": 0.6, "dola_layers": "low"}, ["penalty_alpha"]),
        ({"penalty_alpha": 0.6, "dola_layers": "low", "do_sample": True}, ["dola_layers"]),
        ({"penalty_alpha": 0.6, "dola_layers": "low", "num_beams": 2}, ["num_beams"]),
        ({"dola_layers": "low", "prompt_lookup_num_tokens": 3}, []),
        ({"min_length": 9, "min_new_tokens": 0}, []),
        ({"min_length": 9, "min_new_tokens": 2}, ["min_new_tokens"]),
        ({"min_length": 9, "min_new_tokens": None}, ["min_length"]),
    ],
)
def test_a_setting_that_another_overrules_is_not_kept(folder, settings, kept):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert list(fca.TextModel.load(folder).generation_config) == kept


def test_a_call_can_overrule_a_setting_that_would_be_refused(folder):
    (folder / "generation_config.json").write_text('{"min_length": 9}')
    model, says = fca.TextModel.load(folder), saying("a", "b")
    with pytest.raises(fca.CheckpointError, match="sets `min_length`"):
        model.generate("a", **says)
    assert model.generate("a", min_new_tokens=0, **says) == "ab"
    model.generation_config["exponential_decay_length_penalty"] = [1, 1.5]
    assert model.generate("a", eos_id=None, **says) == "ab"


def test_what_the_generation_config_asks_in_vain_is_refused(folder, command):
    for settings in ({"num_beams": 4}, {"forced_bos_token_id": 0}, {"bad_words_ids": [[3, 4]]}):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        with pytest.raises(fca.CheckpointError, match=f"sets `{next(iter(settings))}`"):
            fca.TextModel.load(folder).generate("a")
    assert command("a")[0] == 1 and command("a", "--ignore-generation-config")[0] == 0
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(fca.CheckpointError, match="`eos_token_id` is '</s>'"):
        fca.TextModel.load(folder)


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


@pytest.mark.parametrize("kind", ["byte-level", "Llama"])
def test_replacement_characters_are_decoded_in_linear_time(kind, tmp_path):
    model = fca.TextModel.load(tokenizer_kinds.write(kind, tmp_path))
    spell, longest = model._grammars.vocabulary.encode, []

    def decode(ids):
        longest.append(len(ids))
        return model.decode(ids)

    runs = [spell(data) for data in ("\ufffd".encode(), b"\xff", b"\xe2", b"\x80")]
    for run in [*runs, [399]]:
        ids, pieces = run * 200 + spell("a🙂".encode()), Pieces(decode, [], [])
        assert "".join(map(pieces.add, ids)) + pieces.finish() == model.decode(ids)
    assert max(longest) < 20


@given(st.lists(st.lists(st.sampled_from(b"a\xef\xbf\xbd\xf0\x9f\x99"), min_size=1, max_size=3)))
def test_pieces_of_any_bytes_join_to_their_text(tokens):
    def decode(ids):
        return bytes(byte for i in ids for byte in tokens[i]).decode(errors="replace")

    pieces, ids = Pieces(decode, [], []), range(len(tokens))
    assert "".join(map(pieces.add, ids)) + pieces.finish() == decode(ids)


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
        found = restore(*args)
        reused.append(int(found[1][0]) if found else 0)
        return found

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

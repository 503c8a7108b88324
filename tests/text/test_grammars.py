"""Constrained answers, judged by `jsonschema` and `re`."""

import functools
import json
import pickle
import random
import re
import sys

import jax
import jsonschema
import llguidance
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.text import grammars
from flax_cached_attn.text.answers import Completion
from flax_cached_attn.text.grammars import schemas
from tests.text import tokenizer_kinds
from tests.text.conftest import user
from tests.toys import close

STOP, EOS, LENGTH = fca.FinishReason.STOP, fca.FinishReason.EOS, fca.FinishReason.LENGTH
PROPERTIES = {
    "é🙂": {"type": "string", "maxLength": 4},
    "the": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 99}},
    "b": {"enum": ["é", None, 1.5]},
}
PROPERTIES["the"]["maxItems"] = 2
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
SCHEMA["additionalProperties"] = False
CHOICES = [" the zebra é<s> <think> and 🙂\n\t\t x", "", "a|b", "a|b.\\"]
REGEX = " [aé🙂]{1,4}-[0-9]{2}"
# Each option, and the test of an answer.
CASES = [
    ({"json_schema": SCHEMA}, lambda x: jsonschema.validate(json.loads(x), SCHEMA) is None),
    ({"regex": REGEX}, re.compile(REGEX).fullmatch),
    ({"choices": CHOICES}, CHOICES.__contains__),
    (
        {"grammar": 'start: "(" ("é" | "[" /[0-9]/ "]") ")"'},
        re.compile(r"\((é|\[\d\])\)").fullmatch,
    ),
    ({"grammar": 'root ::= "x" [é🙂]'}, re.compile("x[é🙂]").fullmatch),
]
FOR_EACH = {kind: [case.get(kind) for case, _ in CASES] + [None] for kind in grammars.KINDS}
PROMPTS = ["a", "the user", "é", "and 12", "b", "free"]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def matcher_for(model, options, eos_ids=(2,), opens=False):
    return model._grammars.matcher(grammars.definition(options), eos_ids, opens)


@pytest.mark.parametrize("kind", tokenizer_kinds.KINDS)
def test_any_walk_through_the_masks_is_valid_with_every_tokenizer(kind, tmp_path):
    model = fca.TextModel.load(tokenizer_kinds.write(kind, tmp_path))
    rng, (anchor,) = random.Random(kind), model._grammars.vocabulary.encode(b"x")
    for options, is_valid in CASES * 6:
        matcher, tokens = matcher_for(model, options), []
        while not matcher.is_complete and 2 not in tokens:
            (mask,), forced = matcher.masks([]), matcher.forced()
            new = forced if forced and rng.random() < 0.7 else [rng.choice(allowed(mask))]
            assert new[0] in allowed(mask)
            matcher.advance(new)
            tokens += new
        # The tokenizer's own decoder is the judge of what the tokens spell.
        if kind != "normalized tokens":
            assert is_valid(model.decode([anchor, *tokens])[1:]), (options, tokens)
        assert is_valid(model._grammars.vocabulary.decode([t for t in tokens if t != 2]))


def walk(matcher, rng):
    tokens = []
    while not matcher.is_complete and 2 not in tokens:
        tokens.append(rng.choice(allowed(matcher.masks([])[0])))
        matcher.advance(tokens[-1:])
    return matcher.decode([token for token in tokens if token != 2])


LARGE = 1234567890123456789
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
IDS = {"type": "array", "items": {"$ref": "#/$defs/id"}, "minItems": 1, "maxItems": 2}


@pytest.mark.parametrize(
    ("schema", "distinct"),
    [
        ({"enum": [LARGE]}, 1),
        ({"const": {"é": [-LARGE, '"\\']}}, 1),
        (INT64, 20),
        ({"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 5}, 3),
        ({"type": "integer", "minimum": LARGE, "maximum": LARGE + 1000}, 20),
        ({"anyOf": [{"const": LARGE}, {"type": "boolean"}]}, 3),
        ({"properties": {"a": {"type": "null"}, "const": {"const": LARGE}}}, 4),
        (
            {
                "$defs": {"id": {"enum": [LARGE, 1]}},
                "properties": {"n": INT64, "ids": IDS, "b": PROPERTIES["b"]},
                "required": ["ids"],
            },
            15,
        ),
        ({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, 2),
    ],
)
def test_integers_of_any_size_are_exact(text, schema, distinct):
    rng = random.Random(0)
    answers = {walk(matcher_for(text, {"json_schema": schema}), rng) for _ in range(40)}
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
        assert answer == json.dumps(json.loads(answer), ensure_ascii=False) or "-0" in answer
    assert len(answers) >= distinct


def test_a_finished_answer_that_breaks_its_schema_is_an_error(text, monkeypatch):
    for schema in (
        {"type": "array", "items": [{"const": 1}], "minItems": 1, "maxItems": 1},
        {"type": "string", "pattern": r"^\p{Lu}$"},
        {"enum": [LARGE]},
    ):
        assert text.generate("a", json_schema=schema).finish_reason == STOP
    assert schemas.fault('{"multipleOf": 0.01}', "0.07") is None  # which floats would deny
    monkeypatch.setattr(schemas, "to_grammar", lambda _: 'start: "[1]"')
    with pytest.raises(ValueError, match=r"1 is not of type 'string' at \$\[0\]"):
        text.generate("a", json_schema={"items": {"type": "string"}})


def test_a_limit_of_the_parser_is_not_taken_for_the_end(text, monkeypatch):
    limited = functools.partial(
        llguidance.LLMatcher, limits=llguidance.LLParserLimits(max_lexer_states=60)
    )
    monkeypatch.setattr(llguidance, "LLMatcher", limited)
    with pytest.raises(ValueError, match=r"cannot follow its `regex` after [1-9]"):
        text.generate("a", regex="[a-z]{1,190}", min_new_tokens=150)


@pytest.mark.parametrize("kind", ["Llama", "unigram", "Gemma", "byte-level"])
def test_a_message_may_begin_with_the_space_that_its_tokenizer_drops(kind, tmp_path):
    model = fca.TextModel.load(tokenizer_kinds.write(kind, tmp_path, chat_template="a"))
    (word,), rng = model._grammars.vocabulary.encode(b" the"), random.Random(0)

    def says(prompt, choices):
        (answer,) = model._completions([prompt], {"choices": choices, "eos_id": 2})
        if word not in allowed(answer.matcher.masks([])[0]):
            return None
        answer.matcher.advance([word])
        return answer.add([word], STOP), answer.error

    free = model.decode([word])
    assert says(user("a"), ["the", " a"]) == (("the", None) if free == "the" else None)
    assert says(user("a"), [" the"]) == (" the", None) and says("a", ["the"]) is None
    for options, is_valid in CASES * 4:
        assert is_valid(walk(matcher_for(model, options, opens=True), rng))


def test_a_grammar_names_an_added_token_that_is_not_special(text):
    grammar = 'start: <think> /[a-z]{2}/ </think> " <think>"'
    answer = text.generate("a", grammar=grammar)
    assert re.fullmatch("<think>[a-z]{2}</think> <think>", answer)
    assert answer.tokens[:1] == text.encode("<think>")
    assert text.encode("</think>")[0] in answer.tokens


def test_the_masks_of_a_proposal_are_those_of_its_steps_and_change_nothing(text):
    rng = random.Random(0)
    for options, _ in CASES * 4:
        stepwise, tokens, expected = matcher_for(text, options), [], []
        while 2 not in tokens:
            expected.append(stepwise.masks([])[0])
            tokens.append(rng.choice(allowed(expected[-1])))
            stepwise.advance(tokens[-1:])
        at_once, cut = matcher_for(text, options), rng.randrange(len(tokens))
        np.testing.assert_array_equal(at_once.masks([*tokens, 5])[:-1], expected)
        for invalid in (1, 399, 10**6):
            found = at_once.masks([*tokens[:cut], invalid, *tokens[cut:]])
            np.testing.assert_array_equal(found, expected[: cut + 1])


def test_forced_text_gets_the_tokenizers_own_ids(text):
    assert matcher_for(text, {"choices": ["the user 12"]}).forced() == text.encode("the user 12")


@pytest.mark.parametrize(
    "draft", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("model", "lookup"))]
)
def test_a_batch_of_grammars_validates_greedy_and_sampled(text, draft):
    options = {"draft": {"model": text, "lookup": fca.PromptLookup()}.get(draft), **FOR_EACH}
    options |= {"max_new_tokens": 90, "max_rows": 4}
    greedy = text.generate(PROMPTS, **options)
    sampled = text.generate(PROMPTS, num_samples=3, key=jax.random.key(0), **options)
    for number, (_, is_valid) in enumerate(CASES):
        for answer in [greedy[number], *sampled[3 * number : 3 * number + 3]]:
            assert is_valid(answer) and answer.finish_reason in (STOP, EOS)
    assert len(set(sampled[:3])) == 3
    if draft:
        assert greedy == text.generate(PROMPTS, **options | {"draft": None})
    else:
        assert greedy[-1].tokens == text.generate(PROMPTS[-1], max_new_tokens=90).tokens


def test_each_token_is_the_likeliest_that_is_allowed_in_an_uncached_pass(text):
    answer, prompt = text.generate("a", json_schema=SCHEMA), text.encode("a")
    uncached = text.model.clone(decode=False)
    logits = jax.jit(uncached.apply)(text.variables, np.array([prompt + answer.tokens]))[0]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[len(prompt) - 1 : -1]
    close(answer.logprobs, logprobs[np.arange(len(logprobs)), answer.tokens], 1e-4)
    masks = matcher_for(text, {"json_schema": SCHEMA}, text.eos_ids).masks(answer.tokens)
    close(
        answer.logprobs,
        [row[allowed(m)].max() for row, m in zip(logprobs, masks[:-1], strict=True)],
        1e-4,
    )


def test_a_stream_and_a_chat_follow_a_grammar(text):
    pieces = list(text.stream(user("a"), regex="(é🙂[0-9]){9}"))
    assert len(pieces) > 1 and re.fullmatch("(é🙂[0-9]){9}", "".join(pieces))

    class Pydantic:
        model_json_schema = staticmethod(lambda: {"const": [1, "a"]})

    for schema in (Pydantic, '{"const": [1, "a"]}'):
        assert text.chat(user("a"), json_schema=schema) == '[1, "a"]'


def test_an_answer_that_is_cut_short_is_an_error_that_holds_every_answer(text):
    message = "limit of 5 tokens before satisfying `json_schema`. Raise `max_new_tokens`"
    options, pieces = {"json_schema": SCHEMA, "max_new_tokens": 5}, []
    with pytest.raises(fca.UnfinishedAnswerError, match=message) as error:
        text.generate("a", **options)
    (answer,) = error.value.answers
    assert answer.finish_reason == LENGTH and len(answer.tokens) == 5
    with pytest.raises(fca.UnfinishedAnswerError, match=message):
        pieces.extend(text.stream("a", **options))
    assert "".join(pieces) == answer

    # The last answer begins only after the others have been cut.
    patterns = ["x", "[0-9]{9}", "[a-z]{99}", "[3-9]{5}"]
    with pytest.raises(ValueError, match="Answer 1 of the list") as error:
        text.chat([user("a")] * 4, regex=patterns, max_new_tokens=5, max_rows=1)
    sent = pickle.loads(pickle.dumps(error.value))
    assert sent.unfinished == [1, 2] and str(sent) == str(error.value)
    assert [x.finish_reason for x in sent.answers] == [STOP, LENGTH, LENGTH, STOP]
    assert sent.answers[0] == "x" and re.fullmatch(patterns[3], sent.answers[3])


def test_an_answer_that_satisfies_its_grammar_at_the_limit_is_returned(text):
    assert (
        text.generate("a", regex="[0-9]+x?", eos_id=None, max_new_tokens=1).finish_reason == LENGTH
    )
    assert text.generate("a", regex="[3-9]{5}", max_new_tokens=5).finish_reason == STOP


def test_an_eos_comes_only_where_the_grammar_may_end(text):
    (dot,), ending = text.encode("."), {"max_new_tokens": 20}
    for eos in (2, dot, 399):
        answer = text.generate("a", regex="[.x]{3,}", eos_id=eos, logit_bias={eos: 99}, **ending)
        assert re.fullmatch("[.x]{3}", answer) and answer.tokens[3:] == [eos]
    for choice, eos in [("", None), ("", 2), ("xyz", None), ("xyz", 2)]:
        answer = text.generate("a", choices=[choice], eos_id=eos)
        assert (answer, answer.tokens, answer.finish_reason) == (choice, text.encode(choice), STOP)
        assert len(answer.logprobs) == len(choice)
    with pytest.raises(ValueError, match=r"cannot follow its `regex` after 1 tokens: .* an EOS id"):
        text.generate("a", regex=r"x\.y", eos_id=dot)


def test_thousands_of_choices(text):
    choices = [f"item {number}" for number in range(3000)]
    assert text.generate("a", choices=choices) in choices


def test_a_text_that_no_token_spells_is_named(folder):
    model = fca.TextModel.load(folder)
    matcher = matcher_for(model, {"choices": ["baz"]})
    matcher.advance(matcher.forced())
    assert not matcher.masks([]).any() and "no tokens of this vocabulary" in matcher.error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "`regex` is invalid"),
        ({"regex": 5}, "must be a string"),
        ({"regex": ["a"]}, "list of 1, but the prompts number 2"),
        ({"regex": ["a", "(a"]}, "prompt 1 of the list"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": dict}, "pydantic class"),
        ({"json_schema": {"name": "a", "strict": True, "schema": SCHEMA}}, "wraps a schema"),
        ({"json_schema": {"allOf": [{"const": 2**60 + 1}]}}, "Make it a string"),
        ({"choices": []}, "non-empty list"),
        ({"choices": "ab"}, "non-empty list"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "a", "choices": ["a"]}, "one grammar"),
        ({"regex": "a", "stop": "b"}, "`stop` could cut"),
    ],
)
def test_an_invalid_grammar_is_an_error_before_any_work(text, options, message, monkeypatch):
    monkeypatch.delattr(Completion, "add")
    with pytest.raises((ValueError, TypeError), match=message):
        text.generate(["a", "b"], **options)


def test_what_is_not_enforced_or_not_possible_is_named(text, monkeypatch):
    lenient = {"type": "array", "maxItems": 0, "uniqueItems": True, "x-guidance": {"lenient": True}}
    with pytest.raises(ValueError, match=r"not supported.*uniqueItems"):
        text.stream("a", json_schema=lenient)
    cache = fca.init_cache(text.model, text.variables, np.zeros((1, 1), int), max_length=8)
    with pytest.raises(ValueError, match="`regex` runs in an engine"):
        text.generate("a", regex="a", cache=cache)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ModuleNotFoundError, match="the `grammars` extra"):
        text.generate("a", regex="a")

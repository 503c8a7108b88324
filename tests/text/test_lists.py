"""Lists of prompts, and what an answer knows. The oracle is `generate` on the ids."""

import copy
import inspect
import io
import json
import pickle
import sys

import jax
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.generation.scheduler import Scheduler
from flax_cached_attn.model import waiting
from tests.text.conftest import user
from tests.toys import close, rows

PROMPTS = ["a", "the user and " * 9, "é🙂", "and 12", "the user"]


def reference(text, prompts, new, **options):
    ids = [text.encode(prompt) for prompt in prompts]
    return fca.generate(text.model, text.variables, ids, new, **{"eos_id": text.eos_ids} | options)


def assert_equal(answers, expected):
    assert [answer.tokens for answer in answers] == rows(expected)
    assert [answer.finish_reason for answer in answers] == expected.finish_reason.tolist()
    for row, answer in enumerate(answers):
        close(answer.logprobs, expected.logprobs[row, : len(answer.tokens)], 1e-4)


@pytest.mark.slow
def test_a_list_samples_what_a_fixed_batch_does(text):
    new, options = [20, 3, 0, 20, 11], {"temperature": [1, 2, 1, 0, 3], "num_samples": 2}
    options["key"] = jax.random.key(3)
    eos = rows(reference(text, PROMPTS, new, **options))[0][5]
    options["eos_id"] = [[eos], [2], [], [2], [2]]
    answers = text.generate(PROMPTS, max_new_tokens=new, max_rows=4, **options)
    assert_equal(answers, reference(text, PROMPTS, new, **options))
    assert answers[0].finish_reason == fca.FinishReason.EOS


@pytest.mark.slow
def test_a_key_for_each_prompt_and_top_logprobs_in_an_engine_and_in_a_fixed_batch(text):
    options = {"temperature": 2, "key": jax.random.split(jax.random.key(3), 5), "top_logprobs": 2}
    options["processors"] = [lambda logits: logits]
    expected = reference(text, PROMPTS, 9, **options)
    for max_rows in (4, None):
        answers = text.generate(PROMPTS, max_new_tokens=9, max_rows=max_rows, **options)
        assert_equal(answers, expected)
        assert [answer.top_tokens for answer in answers] == expected.top_tokens.tolist()
        close([answer.top_logprobs for answer in answers], expected.top_logprobs, 1e-4)


def test_a_list_of_conversations_with_tools_and_an_unfinished_message(text):
    begun = [[*user(p), {"role": "assistant", "content": "the"}] for p in PROMPTS]
    options = {"tools": [{"name": "f"}], "continue_final_message": True, "max_new_tokens": 9}
    options["prefix_cache"] = None
    answers = text.chat(begun, max_rows=4, **options)
    alone = [text.chat(conversation, **options) for conversation in begun[:2]]
    assert answers[:2] == alone and [a.tokens for a in answers[:2]] == [a.tokens for a in alone]
    assert text.chat(begun[:1], **options) == alone[:1]
    assert len(text.chat(begun[:2], num_samples=2, key=jax.random.key(0), **options)) == 4


def test_a_stop_string_ends_a_rows_work(text, monkeypatch):
    (x,), emitted, step = text.encode("x"), [], Scheduler.step

    def watched(*args):
        updates = step(*args)
        emitted.extend(token for update in updates for token in update.tokens)
        return updates

    monkeypatch.setattr(Scheduler, "step", watched)
    answers = text.generate(PROMPTS, stop="xxx", logit_bias={x: 99}, max_rows=4, max_new_tokens=150)
    for answer in answers:
        assert (answer, answer.tokens, len(answer.logprobs)) == ("", [x] * 3, 3)
        assert answer.finish_reason == fca.FinishReason.STOP
    assert len(emitted) < 5 * 40


def test_an_answer_that_cannot_go_on_is_named(text):
    banned = [None, {text.encode("x")[0]: -np.inf}, None, None]
    with pytest.raises(ValueError, match="answer 1 of the list"):
        text.generate(PROMPTS[:4], choices=["x"], logit_bias=banned)


def test_an_answer_is_a_string(text):
    answer = text.generate("a", max_new_tokens=9)
    assert isinstance(answer, str) and hash(answer) == hash(str(answer))
    assert json.dumps([answer]) == json.dumps([str(answer)]) and repr(answer) == repr(str(answer))
    pickled = [pickle.loads(pickle.dumps(answer, protocol)) for protocol in range(6)]
    for other in [copy.copy(answer), copy.deepcopy(answer), *pickled]:
        assert other == answer and vars(other) == vars(answer) and len(other.tokens) == 9
    assert answer.finish_reason is fca.FinishReason.LENGTH and answer.top_tokens is None

    def streamed():
        yield (yield from text.stream("a", max_new_tokens=9))

    *pieces, whole = streamed()
    assert "".join(pieces) == whole == answer and vars(whole) == vars(answer)


def test_progress_shows_only_for_a_list_on_a_terminal(text, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE", 3600)  # On a busy machine, compiling is announced too.
    for prompts, is_terminal, shown in [
        (PROMPTS, True, True),
        (PROMPTS, False, False),
        ("a", True, False),
    ]:
        monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
        stderr.isatty = lambda answer=is_terminal: answer
        text.generate(prompts, max_new_tokens=2, max_rows=4)
        assert "0/5" in stderr.getvalue() if shown else not stderr.getvalue()


def test_a_bad_item_is_named(text):
    for call, message in [
        (lambda: text.chat([user("a"), [{"role": "user"}]]), "prompt 1 of the list"),
        (lambda: text.chat([user("a"), "b"]), "`chat` takes messages"),
        (lambda: text.chat([]), "non-empty list"),
        (lambda: text.generate(["a", "a" * 600]), "(?s)positions.*prompt 1 of the list"),
        (lambda: text.generate(["a", "b"], max_new_tokens=[1, 2, 3]), "one for each prompt"),
        (lambda: text.generate(["a", "b"], max_rows=0), "`max_rows` must be at least 1"),
        (lambda: text.generate(["a", "b"], max_length=8), "max_length"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_editor_sees_every_option():
    for method in (fca.TextModel.generate, fca.TextModel.chat, fca.TextModel.stream):
        assert {"top_p", "regex", "draft"} <= inspect.signature(method).parameters.keys()
        assert "regex: The whole answer" in method.__doc__

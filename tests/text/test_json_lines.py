"""The command's `--jsonl`."""

import codecs
import itertools
import json
import os
import re
import threading

import pytest

from flax_cached_attn.cli import json_lines
from tests.text.conftest import user


@pytest.fixture
def bulk(command, byte_folder):
    def run(lines, *args):
        if isinstance(lines, list):
            lines = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode()
        options = "--model", byte_folder, "--jsonl", "-", "--max-rows", 4
        status, out, err = command(*options, *args, stdin=lines)
        return (
            status,
            [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()],
            err,
        )

    return run


def test_each_form_of_line_gets_its_own_answer_in_order(bulk, text):
    system, own = ([{"role": "system", "content": content}] for content in "st")
    lines = [
        {"prompt": "the é", "max_new_tokens": 40.0, "id": [1, "x"], "label": 1, "stop": None},
        "a\u2028b",
        user("and"),
        {"messages": [*own, *user("12")], "label": 2, "tools": [{"name": "f"}]},
        {"prompt": "a", "choices": ["é🙂"], "top_k": float("nan")},
        {"prompt": "a", "logit_bias": {str(text.eos_ids[0]): 99}},
    ]
    status, answers, err = bulk(lines, "--system", "s")
    assert status == 0 and err.count("'label' is ignored") == 1
    assert [answer["line"] for answer in answers] == [1, 2, 3, 4, 5, 6]
    assert [answer["text"] for answer in answers] == [
        text.chat([*system, *user("the é")], max_new_tokens=40),
        text.chat([*system, *user("a\u2028b")], max_new_tokens=9),
        text.chat([*system, *user("and")], max_new_tokens=9),
        text.chat([*own, *user("12")], max_new_tokens=9, tools=[{"name": "f"}]),
        "é🙂",
        "",
    ]
    assert [answer["finish_reason"] for answer in answers[3:]] == ["length", "stop", "eos"]
    assert answers[0]["id"] == [1, "x"] and answers[0]["new_tokens"] == 40


def test_seeds_raw_prompts_and_the_commands_grammar(bulk, command, byte_folder):
    lines = ["a", "a", {"prompt": "a", "seed": 7}, {"prompt": "a", "choices": ["x"]}]
    options = "--raw", "--temperature", 5, "--regex", "[a-z]{8}"
    one, same, other = (
        [answer["text"] for answer in bulk(lines, *options, "--seed", seed)[1]]
        for seed in (1, 1, 2)
    )
    assert one == same and len({*one[:2], *other[:2]}) == 4 and one[3] == "x"
    assert re.fullmatch("[a-z]{8}", one[0]) and one[2] == other[2]
    assert command("--model", byte_folder, "a", *options, "--seed", 7)[1] == one[2] + "\n"


def test_a_bad_line_is_named_and_the_others_are_answered(bulk):
    bad = {
        b'{"prompt": "a"': "not JSON",
        b'"caf\xe9"': "not UTF-8",
        b"[" * 100_000: "recursion",
        b"5": "Expected a prompt",
        b'" "': "empty",
        b"[]": "non-empty list",
        b'{"question": "a"}': 'either "prompt" or "messages"',
        b'{"messages": "a"}': "list of messages",
        b'"\\udc80"': "not valid Unicode",
        b'"%s"' % (b"a" * 600): "positions",
        b'{"prompt": "a", "top_p": 2}': "between 0 and 1",
        b'{"prompt": "a", "temperature": "hot"}': "must be a number",
        b'{"prompt": "a", "max_new_tokens": 1.5}': "must be an int",
        b'{"prompt": "a", "max_tokens": 2}': "max_new_tokens",
        b'{"prompt": "a", "temprature": 2}': "no effect",
        b'{"prompt": "a", "topP": 0.5}': "no effect",
        b'{"prompt": "a", "num_samples": 2}': "no effect",
        b'{"prompt": "a", "schema": {"type": "null"}}': "json_schema",
        b'{"prompt": "a", "jsonschema": {"type": "null"}}': "no effect",
        b'{"prompt": "a", "numPredict": 2}': "no effect",
        b'{"prompt": "a", "id": 1e999}': "cannot hold",
        b'{"prompt": "a", "id": [NaN]}': "cannot hold",
        b'{"prompt": "a", "stop": {"a": 1}}': "`stop` must be",
        b'{"prompt": "a", "tools": "f"}': "`tools` must be a list",
        b'{"messages": [{"role": "system", "content": "a"}], "system": "b"}': "both",
        b'{"prompt": "a", "seed": "1"}': "whole number",
        b'{"prompt": "a", "regex": "("}': "unclosed group",
        b'{"prompt": "a", "logit_bias": {"999": 1}}': "999",
        b'{"prompt": "a", "choices": ["x"], "logit_bias": {"91": -Infinity}}': "by `logit_bias`",
    }
    status, answers, err = bulk(b"\n\n".join([b'"a"', *bad, b'"a"']))
    assert status == 1 and answers[0]["text"] == answers[-1]["text"]
    for number, (answer, message) in enumerate(zip(answers[1:-1], bad.values(), strict=True), 1):
        assert answer["line"] == 2 * number + 1 and message in answer["error"]
        assert f"line {answer['line']}: {answer['error']}" in err


def test_a_name_that_data_sets_use_too_is_judged_by_its_value(bulk):
    values = [("options", ["x"]), ("options", {"top_k": 1}), ("format", "poem"), ("format", "json")]
    status, answers, _ = bulk([{"prompt": "a", name: value} for name, value in values])
    assert status == 1 and ["error" in answer for answer in answers] == [False, True, False, True]


def test_a_file_as_windows_saves_it(bulk, command, byte_folder, tmp_path):
    expected = bulk(["é", "b"] * 2)[1]
    for encoding in ("utf-8-sig", "utf-16"):
        (file := tmp_path / "in.jsonl").write_bytes(
            ('"é"\r\n"b"\r\n' * 2 + "\r\n").encode(encoding)
        )
        assert bulk(b"", "--jsonl", file)[1] == expected
    assert "is a JSON array" in bulk(b'[\n"a"\n]')[2]
    assert "input is empty" in bulk(codecs.BOM_UTF8)[2]
    assert "absent.jsonl" in command("--jsonl", "absent.jsonl", "--model", "./absent")[2]
    with pytest.raises(SystemExit):
        command("--jsonl", file, "--chat")


def test_a_lines_system_message_and_empty_cells(bulk, text):
    lines = [{"prompt": "a", "system": "t", "regex": ""}, {"prompt": "a", "system": "", "id": ""}]
    status, answers, _ = bulk(lines, "--system", "s")
    assert status == 0 and answers[1]["id"] == ""
    assert [answer["text"] for answer in answers] == [
        text.chat([{"role": "system", "content": x}, *user("a")], max_new_tokens=9) for x in "ts"
    ]
    assert "needs a chat template" in bulk(lines[:1], "--raw")[1][0]["error"]


def test_an_answer_that_is_cut_short_of_its_grammar_fails(bulk):
    status, (answer,), err = bulk(["a"], "--regex", "[a-z]{200}")
    assert status == 1 and answer["finish_reason"] == "length" and "line 1: The limit" in err
    assert bulk(["a"], "--regex", "[a-z]{200}|[a-z]+")[0] == 0


@pytest.mark.slow
def test_a_pipe_is_answered_before_its_next_line_and_the_cache_grows(bulk, monkeypatch):
    (reading, writing), written, late = os.pipe(), threading.Semaphore(0), []
    monkeypatch.setattr(json_lines, "print", lambda x, **_: (print(x), written.release()), False)

    def feed():
        with open(writing, "w") as pipe:
            for prompt in ("a", "b" * 300, "a"):
                print(json.dumps(prompt), file=pipe, flush=True)
                late.append(not written.acquire(timeout=120))

    (thread := threading.Thread(target=feed)).start()
    with open(reading) as pipe:
        status, answers, err = bulk(pipe, "--max-rows", 1)
    thread.join()
    assert status == 0 and late == [False] * 3 and err.count("compiling") == 2
    assert answers[0]["text"] == answers[2]["text"]


def test_only_so_many_lines_are_held_behind_a_slow_answer(bulk, monkeypatch):
    monkeypatch.setattr(json_lines, "_MOST_UNWRITTEN", 10)
    parse, parsed, held, written = json_lines._Parser.parse, [], [], itertools.count()
    monkeypatch.setattr(json_lines._Parser, "parse", lambda *args: parsed.append(1) or parse(*args))
    monkeypatch.setattr(
        json_lines, "print", lambda *_, **__: held.append(len(parsed) - next(written)), False
    )
    bulk([{"prompt": "a", "max_new_tokens": 200}, *[{"prompt": "a", "max_new_tokens": 1}] * 40])
    assert len(held) == 41 and max(held) == 10

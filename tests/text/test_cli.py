import ast
import contextlib
import functools
import itertools
import json
import os
import re
import select
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

import flax_cached_attn as fca
from flax_cached_attn.cli import command as cli
from flax_cached_attn.cli import console, conversation, prompts
from flax_cached_attn.generation.scheduler import Scheduler
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.answers import Completion
from tests.models.folders import write_adapter
from tests.toys import compilations


@pytest.fixture
def requests(monkeypatch):
    """The prompt and the options of each answer that the command asks for."""
    seen, completions = [], fca.TextModel._completions

    def watched(model, prompts, options, **keywords):
        seen.append((prompts[0], options))
        return completions(model, prompts, options, **keywords)

    monkeypatch.setattr(fca.TextModel, "_completions", watched)
    return seen


def contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.slow
def test_every_way_to_give_a_prompt(command, folder):
    answer = fca.TextModel.load(folder).chat(
        [{"role": "user", "content": "ab\nc"}], max_new_tokens=9
    )
    status, out, err = command("ab\nc")
    assert (status, out) == (0, answer + "\n") and "compiling" in err and "tokens" in err
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "prompt.txt").write_bytes("ab\r\nc\r\n".encode(encoding))
        assert command("--file", folder / "prompt.txt")[1] == out
    assert command(stdin=b"ab\nc\n")[1] == command("ab\nc", "--lookup")[1] == out
    assert command("ab\nc", "--draft", folder)[1] == out


def test_a_note_comes_before_the_question(command, folder, requests):
    (note := folder / "note.txt").write_text("ab\n")
    reading, writing = os.pipe()
    os.write(writing, b"ab\n")
    os.close(writing)
    with open(reading) as pipe, open(note) as redirected:
        for args, stdin in [
            (["c"], pipe),
            (["c"], redirected),
            (["c", "--file", "-"], b"ab\n"),
            (["c", "--file", note], b""),
        ]:
            assert command(*args, stdin=stdin)[0] == 0
    assert [contents(prompt) for prompt, _ in requests] == [["ab\n\nc"]] * 4


def test_a_slow_pipe_is_waited_for(command, requests, monkeypatch):
    reading, writing = os.pipe()
    notices = []

    def write_once_told(notice):
        notices.append(notice)
        os.write(writing, b"ab\n")
        os.close(writing)

    monkeypatch.setattr(prompts, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(prompts, "say", write_once_told)
    with open(reading) as pipe:
        assert command("c", stdin=pipe)[0] == 0
    assert contents(requests[0][0]) == ["ab\n\nc"] and "< /dev/null" in notices[0]


@contextlib.contextmanager
def pipe_of(data, ends=True):
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "wb", buffering=0) as writer:
        writer.write(data)
        if ends:
            writer.close()
        yield pipe


def test_stdin_beside_a_file_is_refused_unless_it_is_a_loops(command, folder, monkeypatch):
    monkeypatch.setattr(prompts, "_PATIENCE_SECONDS", 0.1)
    (note := folder / "note.txt").write_text("c\n")
    with open(note) as in_a_loop, pipe_of(b"ab") as piped, pipe_of(b"", ends=False) as slow:
        in_a_loop.seek(1)
        for stdin in (b"ab", piped, slow):
            status, out, err = command("--file", note, stdin=stdin)
            assert (status, out) == (1, "") and "add < /dev/null" in err
        for args in (["c"], ["--file", note]):
            status, _, err = command(*args, stdin=in_a_loop)
            assert status == 0 and "pass --file -" in err
        assert in_a_loop.read() == "\n"


def test_stdin_that_holds_nothing_more_is_no_error(command, folder, requests):
    (note := folder / "note.txt").write_text("c\n")
    with open(os.devnull) as nothing, pipe_of(b"") as empty, open(note) as same:
        for stdin in (nothing, empty, same):
            assert command("--file", note, stdin=stdin)[0] == 0
        same.seek(0, os.SEEK_END)
        assert command("c", stdin=same)[0] == 0
    assert [contents(prompt) for prompt, _ in requests] == [["c"]] * 4


def test_a_template_that_may_only_be_uncached_is_not_done_without(command, folder, monkeypatch):
    (folder / "chat_template.jinja").unlink()
    monkeypatch.setattr(Source, "is_unknown", lambda _, file: file == "chat_template.jinja")
    status, out, err = command("a")
    assert (status, out) == (1, "") and "lacks chat_template.jinja" in err
    assert command("a", "--raw")[0] == 0


def test_a_redirected_answer_is_utf_8_in_any_locale(command, byte_folder, tmp_path):
    with open(tmp_path / "out", "w", encoding="ascii") as out, contextlib.redirect_stdout(out):
        command("--model", byte_folder, "a", "--regex", "é🙂")
    assert (tmp_path / "out").read_text("utf-8") == "é🙂\n"


def test_raw_text_and_stop_strings_arrive_as_they_are_meant(command, folder, requests):
    (folder / "text.txt").write_text("ab\n")
    command("--raw", "--file", folder / "text.txt", "--stop", r"\n", "--stop", r"a\t\\n\d")
    command("--raw", stdin=b"ab\n")
    assert command("--raw", "")[0] == 0
    (folder / "chat_template.jinja").unlink()
    command("--file", folder / "text.txt")
    assert [prompt for prompt, _ in requests] == ["ab\n", "ab\n", "", "ab\n"]
    assert requests[0][1]["stop"] == ["\n", "a\t\\n\\d"]


def test_an_answer_that_is_cut_gets_a_notice(command):
    _, out, err = command("--raw", "cd a")
    assert "cut at the limit of 9 tokens; see --max-new-tokens" in err
    assert "cut" not in command("--raw", "cd a", "--stop", out[0])[2]


def test_an_endless_file_is_refused(command, folder):
    with open(folder / "huge.txt", "wb") as huge:
        huge.truncate(50_000_000)
    status, _, err = command("--file", folder / "huge.txt")
    assert status == 1 and "is over the limit of 8,000,000 characters" in err


def test_a_full_context_drops_the_oldest_turns(command, folder, requests):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    lines = ["a" * 20, "b" * 20, "c" * 70, "d" * 20]
    status, _, err = command("--chat", "--system", "s", stdin="\n".join(lines).encode())
    assert err.count("the first after") == 3 and err.count("dropped the oldest 1 turn") == 1
    # A message that can never fit is refused, and costs no history.
    assert status == 1 and "positions" in err
    assert [contents(prompt)[:2] for prompt, _ in requests] == [
        ["s", lines[0]],
        ["s", lines[0]],
        ["s", lines[2]],
        ["s", lines[1]],
    ]


def test_ctrl_c_ends_only_the_answer_in_a_chat(command, requests, monkeypatch):
    add, calls = Completion.add, itertools.count(1)

    def interrupted(*args):
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return add(*args)

    monkeypatch.setattr(Completion, "add", interrupted)
    status, out, err = command("--chat", stdin=b"ab\nb\n")
    assert status == 0 and "interrupted\n5 tokens" in err and err.count("the first after") == 2
    assert out.startswith(contents(requests[1][0])[1] + "\n")


@pytest.mark.slow
def test_a_chat_feeds_only_what_is_new_and_compiles_only_in_its_first_turn(
    command, byte_folder, text, requests, monkeypatch
):
    compiled, handles, add = [], [], Scheduler.add

    def lines():
        with compilations() as names:
            yield from ["b" * 70, "c"]
        compiled.extend(names)

    monkeypatch.setattr(console, "lines", lines)
    monkeypatch.setattr(Scheduler, "add", lambda *args: handles.append(add(*args)) or handles[-1])
    monkeypatch.setattr(conversation, "_CHAT_LENGTH", 256)
    status, out, err = command("--model", byte_folder, "--chat", "a")
    assert status == 0 and err.count("compiling") == 1
    assert set(compiled) <= {"jit(copy_rows)"}  # which holds no model
    conversations = [prompt for prompt, _ in requests]
    assert handles[2].reused >= len(text.encode(conversations[1]))
    assert out == "".join(text.chat(c, max_new_tokens=9) + "\n" for c in conversations)


@pytest.mark.slow
def test_a_chat_that_outgrows_its_cache_says_that_it_compiles(command, byte_folder, monkeypatch):
    monkeypatch.setattr(conversation, "_CHAT_LENGTH", 256)
    status, _, err = command("--model", byte_folder, "--chat", "a", stdin=b"b" * 260)
    assert status == 0 and err.count("compiling") == 2 and err.count("the first after") == 2


def test_grammars(command, byte_folder, tmp_path):
    run = functools.partial(command, "--model", byte_folder, "--max-new-tokens", 30, "a")
    status, out, _ = run("--regex", "é[0-9]{3}")
    assert status == 0 and re.fullmatch("é[0-9]{3}\n", out)
    schema = json.dumps({"const": {"ü": [1]}}, ensure_ascii=False)
    (file := tmp_path / "schema.json").write_text(schema, "utf-16")
    assert run("--json-schema", schema)[1] == run("--json-schema", file)[1] == '{"ü": [1]}\n'
    status, _, err = run("--regex", "[0-9]{40}")
    assert status == 1 and "does not satisfy --regex" in err
    # It is found before the model is looked for.
    status, _, err = command("a", "--model", "./absent", "--regex", "(")
    assert status == 1 and "unclosed group" in err


def test_int8_weights_reach_the_model_and_its_draft(command, folder, monkeypatch):
    asked, load = [], fca.TextModel.load
    monkeypatch.setattr(
        fca.TextModel, "load", lambda *args, **kw: asked.append(kw["weights"]) or load(*args, **kw)
    )
    assert command("a", "--weights", "int8", "--draft", folder)[0] == 0 and asked == ["int8"] * 2
    with pytest.raises(ValueError, match="int4"):
        load(folder, weights="int4")


def test_a_terminal_has_line_editing_and_is_left_as_it_was():
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    pytest.importorskip("readline")
    program = (
        "from flax_cached_attn.cli.console import lines\nfor x in lines(): print(x, flush=True)"
    )
    terminal, child = pty.openpty()
    before = termios.tcgetattr(child)
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    streams = {"stdin": child, "stderr": child, "stdout": subprocess.PIPE}

    def wait_for_prompt():
        shown = b""
        while b"> " not in shown:
            assert select.select([terminal], [], [], 60)[0]
            shown += os.read(terminal, 1)

    with subprocess.Popen([sys.executable, "-c", program], env=environment, **streams) as process:
        try:
            # Left moves the cursor, and Up recalls the last line.
            for keys, line in [(b"ac\x1b[Db\r", b"abc\n"), (b"\x1b[Ad\r", b"abcd\n")]:
                wait_for_prompt()
                os.write(terminal, keys)
                assert process.stdout.readline() == line
            wait_for_prompt()
            time.sleep(0.2)  # Python notices a signal there only once it waits for a key
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
    assert termios.tcgetattr(child) == before
    os.close(terminal)
    os.close(child)


def test_ctrl_c_while_it_starts(tmp_path):
    """The stand-in for JAX is interrupted as it is imported."""
    (tmp_path / "jax.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["flax-cached-attn"].split(":")
    for start in (["-m", "flax_cached_attn"], ["-c", f"import {module} as m; m.{function}()"]):
        run = subprocess.run(
            [sys.executable, *start, "a"],
            capture_output=True,
            env=os.environ | {"PYTHONPATH": path},
        )
        assert (run.returncode, run.stdout, run.stderr) == (130, b"", b"\n")


def test_the_names_that_load_on_first_use_are_those_that_an_editor_sees():
    tree = ast.parse(Path(fca.__file__).read_text(encoding="utf-8"))
    declared = {}
    exec(ast.unparse(next(node for node in tree.body if isinstance(node, ast.If)).body), declared)
    for name in {*fca.__all__, "models", "TextModel"} - {"__version__"}:
        assert getattr(fca, name) is declared[name]


def test_a_seed_reproduces_a_sample(command):
    outputs = [command("a", "--temperature", 9, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_conversation(command, requests, encoding):
    status, _, err = command("--chat", stdin="é\r\n\rb\n".encode(encoding))
    assert status == 0 and err.count("the first after") == 2
    assert contents(requests[1][0])[::2] == ["é", "b"]


def test_bytes_that_are_not_text_are_refused(command):
    for args, data in itertools.product([[], ["--chat"]], [b"caf\xe9", b"abcd\0"]):
        status, _, err = command(*args, stdin=data)
        assert status == 1 and "stdin is not UTF-8 text" in err


def test_info(command):
    assert "kernels: " in command("--info")[1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([""], "empty"),
        (["a", "--max-new-tokens", 99], "positions"),
        (["a", "--top-p", 2], "between 0 and 1"),
        (["--file", "absent.txt"], "absent.txt"),
        (["a", "--model", "./absent"], "not a folder"),
    ],
)
def test_bad_input_gets_one_line(command, args, message):
    status, out, err = command(*args)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_it_ends_cleanly(folder, ending):
    arguments = [sys.executable, "-m", "flax_cached_attn", "--model", folder, "--chat", "a"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}

    with subprocess.Popen(arguments, env=environment, **pipes) as process:
        assert any(b"compiling" in line for line in process.stderr)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert process.wait(timeout=120) == (130 if ending == "interrupt" else 141)
        assert process.stderr.read().strip() == b""


def test_an_adapter_is_merged_and_finds_its_base(command, folder, tmp_path_factory, capsys):
    adapter = tmp_path_factory.mktemp("adapter")
    write_adapter(adapter, base_model_name_or_path=str(folder), lora_alpha=60)
    expected = fca.TextModel.load(adapter).generate("abc", max_new_tokens=9)
    assert command("--raw", "abc")[1].strip() != expected.strip()
    assert command("--raw", "--adapter", adapter, "abc")[1].strip() == expected.strip()
    with open(os.devnull) as sys.stdin:  # The `command` fixture puts the real one back.
        assert cli.main(["--raw", "--adapter", str(adapter), "--max-new-tokens", "9", "abc"]) == 0
    assert capsys.readouterr().out.strip() == expected.strip()

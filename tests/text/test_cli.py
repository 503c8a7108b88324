import io
import os
import signal
import subprocess
import sys

import pytest

import flax_cached_attn as fca
from flax_cached_attn import cli


@pytest.fixture
def command(folder, capsys, monkeypatch):
    monkeypatch.setattr(cli, "_start_quickly", lambda: None)

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = cli.main(["--model", str(folder), "--max-new-tokens", "9", *map(str, args)])
        return status, *capsys.readouterr()

    return run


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


def test_a_seed_reproduces_a_sample(command):
    outputs = [command("a", "--temperature", 9, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_conversation(command):
    status, _, err = command("--chat", stdin=b"a\n\nb\n")
    assert status == 0 and err.count("the first after") == 2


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

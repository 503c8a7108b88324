"""What `--chat` compiles in each turn. Nothing else may have compiled in this process."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from unittest import mock

from benchmarks.checkpoints import SMOL, folder
from benchmarks.harness import Report, compilations, size
from flax_cached_attn.cli import command

MESSAGES = [
    "Hello!",
    "What is the capital of France?",
    "Summarise this. " + "The river rose all night, and by morning the bridge had gone. " * 12,
    "Why?",
    "Name three rivers of Europe, and say which countries each of them flows through.",
    "Thank you.",
]


def turns(report: Report) -> None:
    before_each_turn: list[int] = []

    def typed() -> Iterator[str]:
        for message in MESSAGES:
            before_each_turn.append(len(names))
            yield message

    arguments = ["--chat", "--model", str(folder(SMOL)), "--max-new-tokens", size("32", "4")]
    with (
        tempfile.TemporaryDirectory() as programs,
        mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=programs),
        mock.patch("flax_cached_attn.cli.console.lines", typed),
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())),
        compilations() as names,
    ):
        assert not command.main(arguments)
    assert len(before_each_turn) == len(MESSAGES)
    first, later = names[: before_each_turn[1]], names[before_each_turn[1] :]
    report.value("A chat", "Loading and the first turn", "Compilations", len(first))
    report.value("A chat", "The next five turns", "Compilations", len(later))
    goal = f"Compilations after the first turn of `--chat` {', '.join(later)}".strip()
    report.target(goal, len(later), at_most=0)


CASES = (turns,)

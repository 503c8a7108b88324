"""Gathers one prompt from the argument, a file and stdin."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence

from flax_cached_attn.cli import console
from flax_cached_attn.cli.console import say
from flax_cached_attn.text.limits import MAX_PROMPT_CHARACTERS, check_size

_PATIENCE_SECONDS = 2.0


def read_text(path: os.PathLike[str] | str) -> str:
    """The text of a file, or of stdin for `-`."""
    with console.as_text(console.open_bytes(path)) as file:
        text = file.read(MAX_PROMPT_CHARACTERS + 1)
    check_size(len(text))
    return console.checked(text, "stdin" if str(path) == "-" else path)


def read_documents(args: argparse.Namespace, question: str | None) -> list[str]:
    """The texts that come before the prompt argument: a file's, and then stdin's."""
    documents = [] if args.file is None or str(args.file) == "-" else [read_text(args.file)]
    if _reads_stdin(args) and (piped := _wait_for_stdin()):
        documents.append(piped)
    may_be_empty = (
        # With --raw, an empty argument asks for a text from the model's BOS.
        question is not None if args.raw else args.chat and args.prompt is None and not args.file
    )
    if not may_be_empty and not "".join([*documents, question or ""]).strip():
        raise ValueError("The prompt is empty. Give it some text.")
    return documents


def joined(documents: Sequence[str], question: str | None, is_message: bool) -> str:
    """One prompt, with an empty line after each text but the last."""
    texts = [*documents, question] if question else list(documents)
    # A file's last line end is part of a text to continue, but not of a message.
    trimmed = len(documents) if question or is_message else len(documents) - 1
    return "\n\n".join([*(text.rstrip("\n") for text in texts[:trimmed]), *texts[trimmed:]])


def _reads_stdin(args: argparse.Namespace) -> bool:
    """Whether stdin is part of the prompt. Raises if there is no telling whether it is meant so."""
    if "-" in (args.prompt, str(args.file)):
        return True
    if args.chat:
        return False
    if sys.stdin is None or sys.stdin.isatty():
        if args.prompt is None and args.file is None:
            raise ValueError("Give a prompt, or --file, or --chat. See --help.")
        return False
    # A file that has been read in part belongs to a shell's `while read` loop.
    if sys.stdin.seekable() and sys.stdin.tell() and (args.file or args.prompt is not None):
        say("stdin is not read. To have it read, pass --file -")
        return False
    if args.file is None:
        return True
    if console.stdin_has_input(_PATIENCE_SECONDS, args.file, args.json_schema):
        raise ValueError(
            "Stdin is redirected beside --file. To make it part of the prompt, use "
            "`cat FILE - | flax-cached-attn ...`. To leave it out, add < /dev/null."
        )
    return False


def _wait_for_stdin() -> str:
    notice = "waiting for the end of stdin; if it holds no part of the prompt, add < /dev/null"
    (timer := threading.Timer(_PATIENCE_SECONDS, say, [notice])).start()
    try:
        return read_text("-")
    finally:
        timer.cancel()

"""Gathers one prompt from the argument, a file and stdin."""

import argparse
import sys
from collections.abc import Sequence

from flax_cached_attn import _console
from flax_cached_attn._console import say
from flax_cached_attn.text.limits import MAX_PROMPT_CHARACTERS


def read_documents(args: argparse.Namespace, question: str | None) -> list[str]:
    """The texts that come before the prompt argument: a file's, and then stdin's."""
    file = None if str(args.file) == "-" else args.file
    documents = [] if file is None else [_console.read_text(file, MAX_PROMPT_CHARACTERS)]
    if _reads_stdin(args) and (piped := _console.read_text(None, MAX_PROMPT_CHARACTERS)):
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
    """Whether stdin is part of the prompt. If it is passed over, a notice says so."""
    if "-" in (args.prompt, str(args.file)):
        return True
    if args.chat:
        return False
    if args.prompt is None and args.file is None:
        if sys.stdin.isatty():
            raise ValueError("Give a prompt, or --file, or --chat. See --help.")
        return True
    if args.file is None and _console.stdin_is_offered():
        return True
    if _console.stdin_may_hold_text():
        say("stdin is not read. To have it read, pass --file -")
    return False

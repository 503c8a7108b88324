"""Prints an answer as it comes, once or for each line of a chat."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax

from flax_cached_attn.cli import console
from flax_cached_attn.cli.console import say
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.errors import CacheOverflowError
from flax_cached_attn.text.answers import Completion
from flax_cached_attn.text.chat import Messages
from flax_cached_attn.text.limits import DEFAULT_NEW_TOKENS
from flax_cached_attn.text.model import TextModel

COMPILING = "compiling, or loading what an earlier run compiled"
# A chat has room for this many tokens from the start, so that later turns reuse its programs.
_CHAT_LENGTH = 4096


def answer_once(model: TextModel, prompt: str | Messages, options: dict[str, Any]) -> int:
    began = time.perf_counter()
    (completion,), steps = model._start([prompt], _for_turn(options, 0))
    say(COMPILING)
    with contextlib.closing(steps):
        _print_answer(completion, steps, options, began, console.Interruption())
    return int(completion.unfinished_grammar is not None)


def converse(model: TextModel, system: Messages, opening: str, options: dict[str, Any]) -> int:
    """Answers a line at a time. The exit status is 1 if a message was too long to answer."""
    engine = model._engine(options)
    history: list[Any] = []
    answered = status = 0
    for line in itertools.chain([opening], console.lines()):
        if not (text := line.strip()):
            continue
        began, asked = time.perf_counter(), [*history, {"role": "user", "content": text}]
        own = _for_turn(options, len(system) + 2 * answered + 1 if answered else 0)
        try:
            kept = _latest_turns(model, system, asked, options)
            (completion,) = model._completions([[*system, *kept]], own)
            if not engine.has_room_for(completion):
                say(COMPILING)
                engine.resize(1, max(completion.length, _CHAT_LENGTH))
            engine.add([completion], own)
        except CacheOverflowError as error:
            say(f"flax-cached-attn: {error}")
            status = 1
            continue
        interruption = console.Interruption()
        with contextlib.closing(engine.run(streamed=True)) as steps:
            # Until its first token the command is still starting, and Ctrl-C ends it.
            first = [] if answered else [next(steps)]
            with console.on_interrupt(interruption):
                _print_answer(completion, itertools.chain(first, steps), own, began, interruption)
        history = [*kept, {"role": "assistant", "content": completion.text}]
        answered += 1
        status |= completion.unfinished_grammar is not None
    return status


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _for_turn(options: dict[str, Any], turn: int) -> dict[str, Any]:
    return options | {"key": jax.random.fold_in(options["key"], turn)}


def _latest_turns(
    model: TextModel, system: Messages, messages: list[Any], options: dict[str, Any]
) -> list[Any]:
    """As many turns as leave room for an answer, with a notice if that is not all of them."""
    positions, asked = model._context_length(options), options["max_new_tokens"]
    assert positions is not None
    for dropped in range(len(messages) // 2 + 1):
        kept = messages[2 * dropped :]
        room = positions - len(model._encode([*system, *kept], {}, positions))
        if room >= (asked or min(DEFAULT_NEW_TOKENS, positions // 4)):
            break
    # A message that does not fit even alone is about to be refused, and then nothing is dropped.
    if dropped and room >= (asked or 1):
        say(f"the context is full: dropped the oldest {counted(dropped, 'turn')}")
    return kept


def _print_answer(
    completion: Completion,
    steps: Iterator[tuple[Completion, str]],
    options: dict[str, Any],
    began: float,
    interruption: console.Interruption,
) -> None:
    """Prints the pieces as they come, and then how the answer ended and how fast it was."""
    times, counts = [], []
    for _, piece in steps:
        print(piece, end="", flush=True)
        times.append(time.perf_counter())
        counts.append(len(completion.tokens))
        if interruption.happened:
            break
    print(flush=True)
    if completion.error:
        raise completion.error

    if interruption.happened:
        say("interrupted")
    elif completion.finish_reason == FinishReason.LENGTH:
        say(_cut_notice(completion, options))
    rate = ""
    # The second step may have waited for the loop to compile.
    if len(counts) > 2 and counts[-1] > 8 and times[-1] > times[1]:
        rate = f", then {(counts[-1] - counts[1]) / (times[-1] - times[1]):.1f} tokens/s"
    say(f"{counts[-1]} tokens: the first after {times[0] - began:.2f} s{rate}")


def _cut_notice(completion: Completion, options: dict[str, Any]) -> str:
    limit = counted(completion.max_new_tokens, "token")
    if options["max_new_tokens"] is None and completion.max_new_tokens < DEFAULT_NEW_TOKENS:
        notice = f"the answer was cut at {limit}, the limit of the model's context"
    else:
        notice = f"the answer was cut at the limit of {limit}; see --max-new-tokens"
    if kind := completion.unfinished_grammar:
        notice += f"; it does not satisfy --{kind.replace('_', '-')}"
    return notice

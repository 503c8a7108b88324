"""The `flax-cached-attn` command. The answer goes to stdout and everything else to stderr."""

import argparse
import contextlib
import gc
import itertools
import os
import re
import secrets
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flax
import jax

from flax_cached_attn import _console
from flax_cached_attn._console import say
from flax_cached_attn._version import __version__
from flax_cached_attn.errors import CacheOverflowError
from flax_cached_attn.generation.drafts import PromptLookup
from flax_cached_attn.generation.sampling import Sampler
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.text.chat import Messages
from flax_cached_attn.text.limits import MAX_PROMPT_CHARACTERS
from flax_cached_attn.text.model import DEFAULT_NEW_TOKENS, TextModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_COMPILING = "compiling (kept for later runs)"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with _console.on_interrupt(_console.exit_interrupted), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: say(f"flax-cached-attn: warning: {message}")  # type: ignore[assignment]
            return _run(args)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would report the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (
        ValueError,
        OSError,
        ImportError,
        FloatingPointError,
        MemoryError,
        RuntimeError,
    ) as error:
        say(f"flax-cached-attn: {error}")
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flax-cached-attn", description="Answers a prompt with a Hugging Face checkpoint."
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="the prompt; text that is piped to stdin comes before it")
    add("--file", type=Path, help="put this file before the prompt; '-' is stdin")
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--revision", help="a branch, tag or commit of the model")
    style = parser.add_mutually_exclusive_group().add_argument
    style("--chat", action="store_true", help="converse, a line at a time, until end of input")
    style("--raw", action="store_true", help="continue the text, without the chat template")
    add("--system", help="the system message")
    add("--max-new-tokens", type=_positive, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add(
        "--stop",
        action="append",
        type=_unescaped,
        metavar="TEXT",
        help=r"end before this text, in which \n, \r, \t and \\ are escapes; may be repeated",
    )
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="what to compute in")
    add("--cache-dtype", choices=("float32", "bfloat16", "float16", "int8"))
    add("--info", action="store_true", help="say which kernels are in use, and why")
    add("--version", action="version", version=__version__)

    sampling = parser.add_argument_group("sampling", "With none of these, decoding is greedy.")
    for name in _SAMPLING:
        kind = int if name == "top_k" else float
        sampling.add_argument("--" + name.replace("_", "-"), type=kind, metavar="X")
    sampling.add_argument("--seed", type=int, metavar="N", help="default: a random one")

    speculation = parser.add_argument_group("speculative decoding")
    source = speculation.add_mutually_exclusive_group().add_argument
    source("--draft", metavar="MODEL", help="a smaller model with the same tokenizer")
    source("--lookup", action="store_true", help="draft from the prompt's own text")
    speculation.add_argument("--draft-tokens", type=_positive, default=4, metavar="N")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more; got {text!r}")
    return int(text)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)


def _run(args: argparse.Namespace) -> int:
    if args.info:
        print(_info())
        return 0
    question = None if args.prompt == "-" else args.prompt
    documents = _read_documents(args, question)
    _start_quickly()
    key = jax.random.key(secrets.randbits(31) if args.seed is None else args.seed % 2**32)
    sampling = {name: getattr(args, name) for name in _SAMPLING}
    Sampler.of({"key": key, **sampling})  # fail before any download

    model = TextModel.load(
        args.model, args.dtype, revision=args.revision, cache_dtype=args.cache_dtype
    )
    converses = model.chat_template is not None and not args.raw
    if (args.chat or args.system) and not converses:
        cause = "--raw leaves it out" if args.raw else f"'{args.model}' has none"
        raise ValueError(f"--chat and --system need a chat template, and {cause}.")
    options = sampling | {"max_new_tokens": args.max_new_tokens, "stop": args.stop, "key": key}
    if args.lookup:
        options["draft"] = PromptLookup(args.draft_tokens)
    elif args.draft:
        options["draft"] = model._as_draft(
            TextModel.load(args.draft, args.dtype), args.draft_tokens
        )
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")

    prompt = _joined(documents, question, is_message=converses)
    system = [{"role": "system", "content": args.system}] if args.system else []
    if args.chat:
        return _converse(model, system, prompt, options)
    model.prefix_cache = None
    _answer(model, [*system, {"role": "user", "content": prompt}] if converses else prompt, options)
    return 0


def _read_documents(args: argparse.Namespace, question: str | None) -> list[str]:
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


def _joined(documents: Sequence[str], question: str | None, is_message: bool) -> str:
    """One prompt, with an empty line after each text but the last."""
    texts = [*documents, question] if question else list(documents)
    # A file's last line end is part of a text to continue, but not of a message.
    trimmed = len(documents) if question or is_message else len(documents) - 1
    return "\n\n".join([*(text.rstrip("\n") for text in texts[:trimmed]), *texts[trimmed:]])


def _converse(model: TextModel, system: Messages, opening: str, options: dict[str, Any]) -> int:
    """Answers a line at a time. The exit status is 1 if a message was too long to answer."""
    history: list[Any] = []
    answered = status = 0
    for line in itertools.chain([opening], _console.lines(MAX_PROMPT_CHARACTERS)):
        if not (text := line.lstrip("\N{BYTE ORDER MARK}").strip()):
            continue
        asked = [*history, {"role": "user", "content": text}]
        turn = len(system) + 2 * answered + 1 if answered else 0
        try:
            kept = _latest_turns(model, system, asked, options)
            answer = _answer(model, [*system, *kept], options, turn, in_chat=True)
        except CacheOverflowError as error:
            say(f"flax-cached-attn: {error}")
            status = 1
        else:
            history, answered = [*kept, {"role": "assistant", "content": answer}], answered + 1
    return status


def _latest_turns(
    model: TextModel, system: Messages, messages: list[Any], options: dict[str, Any]
) -> list[Any]:
    """As many turns as leave room for an answer, with a notice if that is not all of them."""
    positions, asked = model._positions(options.get("draft")), options["max_new_tokens"]
    for dropped in range(len(messages) // 2 + 1):
        kept = messages[2 * dropped :]
        room = positions - len(model._encode([*system, *kept], {}, positions))
        if room >= (asked or min(DEFAULT_NEW_TOKENS, positions // 4)):
            break
    # A message that does not fit even alone is about to be refused, and then nothing is dropped.
    if dropped and room >= (asked or 1):
        say(f"the context is full: dropped the oldest {_counted(dropped, 'turn')}")
    return kept


def _answer(
    model: TextModel,
    request: str | Messages,
    options: dict[str, Any],
    turn: int = 0,
    in_chat: bool = False,
) -> str:
    """Prints an answer as it comes. In a chat, Ctrl-C ends only the answer."""
    began = time.perf_counter()
    answers = model._answers([request], options | {"key": jax.random.fold_in(options["key"], turn)})
    (row,), (limit,) = answers.rows, answers.limits
    pieces, times, interruption = [], [], _console.Interruption()
    with contextlib.ExitStack() as stack:
        steps = stack.enter_context(contextlib.closing(iter(answers)))
        if turn:
            stack.enter_context(_console.on_interrupt(interruption))
            # The second token waits for the loop to compile, so the notice comes before any text.
            with _announcing_compilation():
                early = [(step, time.perf_counter()) for step in itertools.islice(steps, 2)]
        else:
            say(_COMPILING)
            early = [(next(steps), time.perf_counter())]
            # Until its first token the command is still starting, and Ctrl-C ends it.
            if in_chat:
                stack.enter_context(_console.on_interrupt(interruption))
        later = ((step, time.perf_counter()) for step in steps)
        for (piece,), moment in itertools.chain(early, later):
            print(piece, end="", flush=True)
            pieces.append(piece)
            times.append(moment)
            if interruption.happened:
                break
    print(flush=True)

    if interruption.happened:
        say("interrupted")
    elif not row.ended and options["max_new_tokens"] is None and limit < DEFAULT_NEW_TOKENS:
        say(f"the answer was cut at {_counted(limit, 'token')}, the limit of the model's context")
    elif not row.ended:
        say(f"the answer was cut at the limit of {_counted(limit, 'token')}; see --max-new-tokens")
    timed = times[1 : row.tokens]
    rate = f", then {(len(timed) - 1) / (timed[-1] - timed[0]):.1f} tokens/s" if timed[7:] else ""
    say(f"{row.tokens} tokens: the first after {times[0] - began:.2f} s{rate}")
    return "".join(pieces)


@contextlib.contextmanager
def _announcing_compilation() -> Iterator[None]:
    """Says so, once, when JAX begins to compile."""
    announced = False

    def listener(event: str, *_: Any, **__: Any) -> None:
        nonlocal announced
        if event.endswith("/jaxpr_to_mlir_module_duration") and not announced:
            announced = True
            say(_COMPILING)

    jax.monitoring.register_scalar_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_scalar_listener(listener)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _start_quickly() -> None:
    """Settings for the whole process, which are for a program to make and not for a library."""
    # Tracing makes millions of objects, and each collection would go through all of JAX's too.
    gc.freeze()
    gc.set_threshold(100_000)
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := folder / "flax-cached-attn").mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):
            return  # every run then compiles
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _info() -> str:
    return (
        f"flax-cached-attn {__version__}, jax {jax.__version__}, flax {flax.__version__}\n"
        f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}\n"
        f"kernels: {dispatch.describe_automatic()}"
    )

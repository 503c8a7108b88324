"""The `flax-cached-attn` command. The answer goes to stdout and everything else to stderr."""

import argparse
import gc
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax
import jax

from flax_cached_attn import _text_files
from flax_cached_attn._version import __version__
from flax_cached_attn.generation.drafts import PromptLookup
from flax_cached_attn.generation.sampling import Sampler
from flax_cached_attn.kernels import native
from flax_cached_attn.text.chat import Messages
from flax_cached_attn.text.model import DEFAULT_NEW_TOKENS, TextModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    previous = signal.signal(signal.SIGINT, _interrupted)
    try:
        _run(args)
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
        _say(f"flax-cached-attn: {error}")
        return 1
    finally:
        signal.signal(signal.SIGINT, previous)
    return 0


def _interrupted(*_: object) -> None:
    # A `KeyboardInterrupt` is lost if it lands in one of JAX's garbage collection callbacks.
    os.write(2, b"\n")
    os._exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flax-cached-attn", description="Answers a prompt with a Hugging Face checkpoint."
    )
    add = parser.add_argument
    given = parser.add_mutually_exclusive_group().add_argument
    given("prompt", nargs="?", help="the prompt; with '-' or none, it is read from stdin")
    given("--file", type=Path, help="read the prompt from this file")
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--revision", help="a branch, tag or commit of the model")
    style = parser.add_mutually_exclusive_group().add_argument
    style("--chat", action="store_true", help="converse, a line at a time, until end of input")
    style("--raw", action="store_true", help="continue the text, without the chat template")
    add("--system", help="the system message")
    add("--max-new-tokens", type=_positive, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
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


def _run(args: argparse.Namespace) -> None:
    if args.info:
        print(_info())
        return
    has_prompt = args.prompt is not None or args.file is not None
    prompt = _read_prompt(args) if has_prompt or not args.chat else None
    _start_quickly()
    key = jax.random.key(secrets.randbits(31) if args.seed is None else args.seed % 2**32)
    sampling = {name: getattr(args, name) for name in _SAMPLING}
    Sampler.of(1, 1, processors=(), pad_id=0, key=key, **sampling)  # fail before any download

    model = TextModel.load(
        args.model, args.dtype, revision=args.revision, cache_dtype=args.cache_dtype
    )
    converses = model.chat_template is not None and not args.raw
    if (args.chat or args.system) and not converses:
        cause = "--raw leaves it out" if args.raw else f"'{args.model}' has none"
        raise ValueError(f"--chat and --system need a chat template, and {cause}.")
    options = sampling | {"max_new_tokens": args.max_new_tokens, "stop": args.stop}
    if args.lookup:
        options["draft"] = PromptLookup(args.draft_tokens)
    elif args.draft:
        options["draft"] = model._as_draft(
            TextModel.load(args.draft, args.dtype), args.draft_tokens
        )
    if not args.chat:
        model.prefix_cache = None
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")

    def answer(request: str | Messages) -> str:
        first = isinstance(request, str) or all(m["role"] != "assistant" for m in request)
        turn = jax.random.fold_in(key, 0 if first else len(request))
        return _answer(model, request, options | {"key": turn}, first)

    system = [{"role": "system", "content": args.system}] if args.system else []
    if args.chat:
        _converse(answer, system, prompt)
    elif prompt is not None:
        answer([*system, {"role": "user", "content": prompt}] if converses else prompt)


def _converse(answer: Callable[[Messages], str], messages: list[Any], opening: str | None) -> None:
    while True:
        if opening is None and sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line, opening = opening or sys.stdin.readline(), None
        if not line:
            return
        if text := line.lstrip("\N{BYTE ORDER MARK}").strip():
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": answer(messages)})


def _answer(model: TextModel, request: str | Messages, options: dict[str, Any], first: bool) -> str:
    began = time.perf_counter()
    steps = model._steps([request], options)
    if first:
        _say("compiling (kept for later runs)")
    pieces, times = [], []
    for (piece,) in steps:
        print(piece, end="", flush=True)
        pieces.append(piece)
        times.append(time.perf_counter())
    print(flush=True)
    # The last step is no token, and the second waits for the loop to compile.
    tokens = len(times) - 1
    rate = f", then {(tokens - 2) / (times[-2] - times[1]):.1f} tokens/s" if tokens > 8 else ""
    _say(f"{tokens} tokens: the first after {times[0] - began:.2f} s{rate}")
    return "".join(pieces)


def _read_prompt(args: argparse.Namespace) -> str:
    prompt = args.prompt
    if args.file or prompt in (None, "-"):
        if not args.file and prompt is None and sys.stdin.isatty():
            raise ValueError("Give a prompt, or --file, or --chat. See --help.")
        try:
            data = args.file.read_bytes() if args.file else sys.stdin.buffer.read()
            prompt = _text_files.decode(data).rstrip("\n")
        except UnicodeError as error:
            raise ValueError(f"{args.file or 'stdin'} is not UTF-8 text: {error}.") from None
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give it some text.")
    return prompt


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
    device, status = jax.devices()[0], native.status()
    if device.platform != "cpu":
        kernels = f"xla, because the default device is a {device.platform}"
    elif status.automatic:
        kernels = (
            f"native ({status.instruction_set}), because they are built and this CPU runs them"
        )
    else:
        kernels = f"xla, because {status.reason}"
    return (
        f"flax-cached-attn {__version__}, jax {jax.__version__}, flax {flax.__version__}\n"
        f"devices: {jax.device_count()} x {device.device_kind}\n"
        f"kernels: {kernels}"
    )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)

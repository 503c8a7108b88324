"""Runs the command. The answer goes to stdout and everything else to stderr."""

import argparse
import contextlib
import gc
import os
import secrets
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax
import jax

from flax_cached_attn._version import __version__
from flax_cached_attn.cli import arguments, console, conversation, json_lines, prompts
from flax_cached_attn.cli.console import say
from flax_cached_attn.generation.drafts import PromptLookup
from flax_cached_attn.generation.options import GenerateOptions
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.model import waiting
from flax_cached_attn.sampling import row_options
from flax_cached_attn.text import grammars
from flax_cached_attn.text.chat import TEMPLATE_FILE
from flax_cached_attn.text.model import TextModel

# The command keeps its programs in JAX's persistent cache, by default in a folder of its own.
_CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_CACHE_BYTES = 2**30


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(argv)
    try:
        with console.on_interrupt(console.exit_interrupted), warnings.catch_warnings():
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


def _run(args: argparse.Namespace) -> int:
    if args.info:
        print(_info())
        return 0
    # Whatever is wrong with the input or the options shows before any download.
    question = None if args.prompt == "-" else args.prompt
    documents = [] if args.jsonl else prompts.read_documents(args, question)
    lines = json_lines.Reader(args.jsonl) if args.jsonl else None
    _start_quickly()
    _keep_programs()
    options = _options(args)
    waiting.PATIENCE = threading.TIMEOUT_MAX  # The command says when it compiles.

    model = TextModel.load(
        args.model,
        args.dtype,
        adapter=args.adapter,
        revision=args.revision,
        cache_dtype=args.cache_dtype,
        weights=args.weights,
    )
    model.prefix_cache = None
    if model.chat_template is None and not args.raw:
        model._source.require_known(TEMPLATE_FILE)
    converses = model.chat_template is not None and not args.raw
    if (args.chat or args.system) and not converses:
        cause = "--raw leaves it out" if args.raw else f"'{args.model or args.adapter}' has none"
        raise ValueError(f"--chat and --system need a chat template, and {cause}.")
    if args.ignore_generation_config:
        model.generation_config.clear()
    options = model._with_defaults(options)
    if args.lookup:
        options["draft"] = PromptLookup(args.draft_tokens)
    elif args.draft:
        draft = TextModel.load(args.draft, args.dtype, weights=args.weights)
        options["draft"] = model._as_draft(draft, args.draft_tokens)
    if hasattr(sys.stdout, "reconfigure"):
        # A file or a pipe gets every character, whatever the locale can show.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")

    system = [{"role": "system", "content": args.system}] if args.system else []
    if lines is not None:
        return json_lines.answer_all(model, lines, system, converses, options)
    prompt = prompts.joined(documents, question, is_message=converses)
    if args.chat:
        return conversation.converse(model, system, prompt, options)
    messages = [*system, {"role": "user", "content": prompt}]
    return conversation.answer_once(model, messages if converses else prompt, options)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `TextModel`'s methods, checked as far as they can be without a model."""
    names = (*arguments.SAMPLING, "max_new_tokens", "max_rows", "stop", "regex", "json_schema")
    options = {name: getattr(args, name) for name in names}
    options["key"] = jax.random.key(
        secrets.randbits(31) if args.seed is None else args.seed % 2**32
    )
    if args.json_schema is not None and not args.json_schema.lstrip().startswith("{"):
        options["json_schema"] = prompts.read_text(args.json_schema)
    row_options.parse(GenerateOptions.among(options), max_new_tokens=1, prompts=1)
    grammars.check(options)
    return options


def _start_quickly() -> None:
    """Settings for the whole process, which are for a program to make and not for a library."""
    # Tracing makes millions of objects, and each collection would go through all of JAX's too.
    gc.freeze()
    gc.set_threshold(100_000)


def _keep_programs() -> None:
    """Turns JAX's persistent cache on. The user's own settings for it come first."""
    defaults: dict[str, Any] = {"jax_persistent_cache_min_compile_time_secs": 0}
    if jax.config.values["jax_enable_compilation_cache"] and not os.environ.get(_CACHE_VARIABLE):
        with contextlib.suppress(OSError, RuntimeError):  # Every run then compiles.
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := home / "flax-cached-attn").mkdir(0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            defaults["jax_compilation_cache_max_size"] = _CACHE_BYTES
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
    jax.devices()  # A missing device is not the cache's fault.
    try:
        jax.random.key(0)  # JAX opens its cache when it first compiles.
    except Exception as error:  # such as a `KeyError` for a URL that it has no client for
        jax.config.update("jax_enable_compilation_cache", False)
        say(f"compiled programs are not kept: JAX cannot open its cache ({error!r:.200})")


def _info() -> str:
    return (
        f"flax-cached-attn {__version__}, jax {jax.__version__}, flax {flax.__version__}\n"
        f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}\n"
        f"kernels: {dispatch.describe_automatic()}"
    )

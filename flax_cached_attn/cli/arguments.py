"""The command's arguments."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from flax_cached_attn._version import __version__
from flax_cached_attn.text.limits import DEFAULT_NEW_TOKENS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.model is None and args.adapter is None:
        args.model = DEFAULT_MODEL
    if args.jsonl and (args.chat or args.file or args.prompt is not None):
        parser.error("--jsonl holds the prompts, so it takes no prompt, --file or --chat")
    if args.max_rows and not args.jsonl:
        parser.error("--max-rows is for --jsonl")
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flax-cached-attn", description="Answers a prompt with a Hugging Face checkpoint."
    )
    add = parser.add_argument
    add("prompt", nargs="?", help="the prompt; text that is piped to stdin comes before it")
    add("--file", type=Path, help="put this file before the prompt; '-' is stdin")
    add("--model", help=f"a hub name or a folder (default: the adapter's base, or {DEFAULT_MODEL})")
    add("--adapter", help="a LoRA that PEFT saved, to merge into the model")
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
    add("--weights", choices=("int8",), help="hold the large matrices in 8 bits")
    add(
        "--ignore-generation-config",
        action="store_true",
        help="go without the checkpoint's own penalties, banned tokens and stop strings",
    )
    add("--info", action="store_true", help="say which kernels are in use, and why")
    add("--version", action="version", version=__version__)

    sampling = parser.add_argument_group("sampling", "With none of these, decoding is greedy.")
    for name in SAMPLING:
        kind = int if name == "top_k" else float
        sampling.add_argument("--" + name.replace("_", "-"), type=kind, metavar="X")
    sampling.add_argument("--seed", type=int, metavar="N", help="default: a random one")

    bulk = parser.add_argument_group("many prompts")
    bulk.add_argument(
        "--jsonl",
        type=Path,
        metavar="FILE",
        help="answer each line of this JSON Lines file with a line of JSON; '-' is stdin",
    )
    bulk.add_argument("--max-rows", type=_positive, metavar="N", help="how many to run at once")

    grammar = parser.add_argument_group("constrained answers").add_mutually_exclusive_group()
    grammar.add_argument("--json-schema", metavar="SCHEMA", help="a JSON schema, or its file")
    grammar.add_argument(
        "--regex", type=_not_empty, help="a regular expression for the whole answer"
    )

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


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty, which allows no answer")
    return text


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)

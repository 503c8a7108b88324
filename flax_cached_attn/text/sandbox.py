"""Runs a chat template in Jinja's sandbox, with limits on its time and memory.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop for ever or build a
string of any size. Here every loop, call, filter and operator reports to a `Budget`.
"""

import contextvars
import datetime
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.text.budget import Budget, OverBudgetError

MAX_TEMPLATE_CHARACTERS = 100_000

_budget: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")


class _RefusalError(Exception):
    """The template called `raise_exception`."""


def render(template: str, context: Mapping[str, Any]) -> str:
    token = _budget.set(Budget())
    try:
        return _compiled(template).render(context)
    except _RefusalError as error:
        raise ValueError(f"The model's chat template refuses these messages: {error}") from None
    except OverBudgetError as error:
        raise CheckpointError(
            f"The model's chat template went over its limit of {error}. If the conversation is "
            "not huge, the template is at fault: assign another to `chat_template`."
        ) from None
    except Exception as error:  # a template can make any of Python's operations fail
        raise CheckpointError(
            f"The model's chat template failed: {error or type(error).__name__}. Check that it is "
            "written for messages of this shape."
        ) from error
    finally:
        _budget.reset(token)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    if len(template) > MAX_TEMPLATE_CHARACTERS:
        raise OverBudgetError(f"{MAX_TEMPLATE_CHARACTERS:,} characters of source")
    environment = _Environment()
    tree = _Metering().visit(environment.parse(template))
    return environment.from_string(tree.set_environment(environment))


class _Environment(ImmutableSandboxedEnvironment):
    """Has the settings, filters and functions that chat templates are written for."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _Generation],
            optimized=False,  # or constant expressions would run while compiling
        )
        self.filters["tojson"] = _to_json
        self.filters = {name: _metered(name, f) for name, f in self.filters.items()}
        self.tests = {name: _metered(name, f) for name, f in self.tests.items()}
        self.filters |= {f.__name__: f for f in (_value, _text, _slice, _items)}
        del self.globals["lipsum"]
        self.globals |= {
            "namespace": _Namespace,
            "raise_exception": _refuse,
            "strftime_now": _strftime_now,
        }

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        # The sandbox wraps `str.format`; other methods arrive as they are.
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = function.__name__ if isinstance(owner, str | bytes | int) else ""
        # Jinja passes the variables of a loop or block as keywords of its own.
        keywords = [value for key, value in kwargs.items() if not key.startswith("_")]
        if name == "join":
            args = tuple(map(list, args))
        _budget.get().before(name, owner, [*args, *keywords])
        return _budget.get().after(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().before(operator, left, [right])
        return _budget.get().after(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Sends through the budget what Jinja has no hook for: loops, output, `~` and literals."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_items")
        return node

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_filtered(child, "_text") for child in node.nodes]
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filtered(self.visit_Output(node), "_value")

    def visit_List(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "_value") if getattr(node, "ctx", "load") == "load" else node

    visit_Dict = visit_Tuple = visit_List

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "_slice") if isinstance(node.arg, nodes.Slice) else node


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        # Its content changes, so the budget cannot know how long that would be in print.
        return "<Namespace>"


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


# Asking for the context keeps Jinja from running a filter once and for all while it compiles.
@jinja2.pass_context
def _value(context: Context, value: Any) -> Any:
    return _budget.get().after(value)


@jinja2.pass_context
def _text(context: Context, value: Any) -> str:
    after = _budget.get().after
    return after(value if isinstance(value, str) else str(after(value)))


@jinja2.pass_context
def _slice(context: Context, value: Any) -> Any:
    return _budget.get().charge(value)


@jinja2.pass_context
def _items(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.check_time()
        yield item


def _metered(name: str, function: Any) -> Callable[..., Any]:
    # Some filters take the environment or the context before their value.
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        subject, others = args[at], [*args[at + 1 :], *kwargs.values()]
        if name in ("join", "sum"):
            subject = list(subject)
            args = (*args[:at], subject, *args[at + 1 :])
        _budget.get().before(name, subject, others)
        return _budget.get().after(function(*args, **kwargs))

    return metered


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it keeps the keys' order and does not escape for HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(map(_budget.get().charge, encoder.iterencode(value)))


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _strftime_now(format: str) -> str:
    _budget.get().before("format", format, [])
    return datetime.datetime.now().strftime(format)

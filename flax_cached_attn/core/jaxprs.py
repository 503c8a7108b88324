"""What the package's interpreters of jaxprs share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Literal

Values = Sequence[Any]
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "with_kernels"}
# The operation with which a cached layer marks its results for the proof.
STAND_IN = "stand_in"
# The operations that draw random numbers, which are their last result.
DRAWS = ("random_bits", "rng_bit_generator")


def interpret(
    closed: Any,
    arguments: Values,
    apply: Callable[[Any, list[Any]], Values],
    constants: Values | None = None,
) -> list[Any]:
    """The results of a jaxpr, where `apply(equation, inputs)` gives those of each operation."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = getattr(closed, "consts", ()) if constants is None else constants
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Values) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            outputs = apply(equation, read(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def as_written(equation: Any, inputs: Values) -> Values:
    """The results of one operation."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def called(equation: Any) -> Any:
    """The jaxpr of the function, if this is a plain call of one, and otherwise `None`."""
    is_call = equation.primitive.name in _CALLS
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr")) if is_call else None


def passed_through(equation: Any, inputs: list[Any]) -> list[Any] | None:
    """The results of an operation that is only there for the proof, and otherwise `None`."""
    return inputs[: len(equation.outvars)] if equation.primitive.name == STAND_IN else None


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a jaxpr, those of inner functions and loops included."""
    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for inner in inner_jaxprs(equation):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def draws_in(jaxpr: Any) -> frozenset[tuple[int, ...]]:
    """The shapes of the arrays of random numbers that it draws."""
    draws = (e for e in equations(jaxpr) if e.primitive.name in DRAWS)
    return frozenset(e.outvars[-1].aval.shape for e in draws)


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (
            x for x in (value if isinstance(value, tuple) else (value,)) if hasattr(x, "eqns")
        )


def scan_counts(scan: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are its carry. Stacks follow them."""

    def count_unstacked(outer: Values, inner: Values) -> int:
        return sum(v.aval.shape == aval.shape for v, aval in zip(outer, inner, strict=True))

    body = scan.params["jaxpr"]
    carried = count_unstacked(scan.outvars, body.out_avals)
    return count_unstacked(scan.invars, body.in_avals) - carried, carried

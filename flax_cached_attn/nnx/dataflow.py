"""Finds out which outputs of a function depend on its argument."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from flax_cached_attn.core.jaxprs import scan_counts


def depends_on_argument(function: Callable[[Any], Any], argument: Any) -> Any:
    """A bool for each leaf of the function's result. The function is traced, not run."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    found = _through_jaxpr(closed, [True] * len(closed.in_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _through_jaxpr(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    marked = {variable for variable, depends in zip(jaxpr.invars, inputs, strict=True) if depends}

    def read(variables: Sequence[Any]) -> list[bool]:
        return [not isinstance(v, Literal) and v in marked for v in variables]

    for equation in jaxpr.eqns:
        if any(operands := read(equation.invars)):
            results = zip(equation.outvars, _through_equation(equation, operands), strict=True)
            marked.update(variable for variable, depends in results if depends)
    return read(jaxpr.outvars)


def _through_equation(equation: Any, inputs: list[bool]) -> list[bool]:
    """Looks inside the equations that modules are wrapped in. Any other mixes all of its inputs."""
    name = equation.primitive.name
    if name in ("jit", "remat2", "checkpoint", "shard_map"):
        return _through_jaxpr(equation.params["jaxpr"], inputs)
    if name != "scan":
        return [True] * len(equation.outvars)

    (fixed, carried), body = scan_counts(equation), equation.params["jaxpr"]
    end = fixed + carried
    while True:
        outputs, carry = _through_jaxpr(body, inputs), inputs[fixed:end]
        widened = [old or new for old, new in zip(carry, outputs, strict=False)]
        if widened == carry:
            return widened + outputs[carried:]
        inputs = inputs[:fixed] + widened + inputs[end:]

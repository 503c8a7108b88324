"""What a trace shows about a model, beside the shapes of its results."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a jaxpr, those of inner functions and loops included."""
    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for value in equation.params.values():
                for inner in value if isinstance(value, tuple) else (value,):
                    if hasattr(inner, "eqns") and id(inner) not in seen:
                        seen.add(id(inner))
                        pending.append(inner)


def rounds_coarsely(equation: Any) -> bool:
    """Whether the operation quantizes, or gives a float narrower than float32."""
    if equation.primitive.name in ("round", "reduce_precision"):
        return True
    dtypes = (getattr(result.aval, "dtype", None) for result in equation.outvars)
    return any(
        dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        for dtype in dtypes
    )


def draws_random_numbers(equation: Any) -> bool:
    return equation.primitive.name in ("random_bits", "rng_bit_generator")

"""What a trace shows about a model, beside the shapes of its results."""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from flax_cached_attn.linen.attention import AttentionBase
from flax_cached_attn.linen.state import path_of


class AttentionLog:
    """An interceptor that notes the calls of attention layers.

    Attributes:
        keys: By the path of one of Flax's own layers, how many keys it was given.
        backend: That of our layers, or `"auto"` unless all have the same.
    """

    def __init__(self) -> None:
        self.keys: dict[str, int] = {}
        self.backend: str | None = None

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_flaxs = isinstance(layer, nn.MultiHeadDotProductAttention)
        if isinstance(layer, AttentionBase):
            self.backend = layer.backend if self.backend in (None, layer.backend) else "auto"
        elif is_flaxs and context.method_name == "__call__":
            positional = args[:1] if isinstance(layer, nn.SelfAttention) else args[:2]
            named = [kwargs.get(name) for name in ("inputs_k", "inputs_kv")]
            for inputs in (*named, *reversed(positional), kwargs.get("inputs_q")):
                if getattr(inputs, "ndim", 0) >= 2:
                    self.keys[path_of(layer)] = inputs.shape[-2]
                    break
        return call(*args, **kwargs)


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

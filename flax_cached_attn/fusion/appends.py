"""Leaves the writes of a step to its attention kernel, where a GPU would launch one for each.

A write waits until its result is read. If the first to read it is attention over the very tokens
that it writes, that kernel is given the old cache and the tokens. Any other reader runs the write.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from flax_cached_attn.core.jaxprs import Values, as_written, called, equations, interpret
from flax_cached_attn.kernels.backend import Attend
from flax_cached_attn.kernels.call import SHORT_CHUNK, Call
from flax_cached_attn.kernels.copies import Write
from flax_cached_attn.kernels.lowering import Target, chooser_of


@dataclasses.dataclass(eq=False)
class _Waiting:
    """The result of a `copies.write`, which has not run while `result` is `None`."""

    equation: Any
    buffer: Any
    tokens: Any
    offsets: Any
    lengths: Any
    result: Any = None


def run(jaxpr: Any, target: Target, *arguments: Any) -> list[Any]:
    """The results of a jaxpr that has no side effects."""

    def evaluate(jaxpr: Any, *arguments: Any) -> list[Any]:
        return [_array(value) for value in interpret(jaxpr, arguments, apply)]

    @functools.cache
    def shared(jaxpr: Any) -> Callable[..., list[Any]]:
        """Layers that are alike have one jaxpr, and are lowered once."""
        return jax.jit(functools.partial(evaluate, jaxpr))

    def apply(equation: Any, inputs: list[Any]) -> Values:
        choose, inner = chooser_of(equation), called(equation)
        if isinstance(choose, Write) and len(inputs) == 4:  # A fifth would be the layer of a stack.
            return [_Waiting(equation, *map(_array, inputs))]
        if isinstance(choose, Attend):
            (call,) = jax.tree.unflatten(equation.params["choose"].tree, inputs)
            if (output := _attend_and_write(choose, target, call)) is not None:
                return [output]
        elif inner is not None and any(isinstance(value, _Waiting) for value in inputs):
            return interpret(inner, inputs, apply)
        elif inner is not None and any(isinstance(chooser_of(e), Write) for e in equations(inner)):
            is_jit = equation.primitive.name == "jit"
            return shared(inner)(*inputs) if is_jit else interpret(inner, inputs, apply)
        return as_written(equation, [_array(value) for value in inputs])

    return evaluate(jaxpr, *arguments)


def _array(value: Any) -> Any:
    if not isinstance(value, _Waiting):
        return value
    if value.result is None:
        operands = value.buffer, value.tokens, value.offsets, value.lengths
        (value.result,) = as_written(value.equation, operands)
    return value.result


def _attend_and_write(choose: Attend, target: Target, call: Call) -> Any:
    """The output, if one kernel can also do the writes that the call's cache waits for."""
    cache, time = (call.key, call.value), call.query.shape[1]
    writes = jax.tree.leaves(cache)

    def belongs(write: Any) -> bool:
        return (
            isinstance(write, _Waiting)
            and write.result is None
            and write.offsets is call.offsets
            and write.lengths is call.lengths
            and write.tokens.shape[1] == time
            and sum(leaf is write for leaf in jax.tree.leaves(call)) == 1  # not so latent keys
        )

    if time > SHORT_CHUNK or call.unstored is not None or not all(map(belongs, writes)):
        return None
    key, value = jax.tree.map(lambda write: write.buffer, cache)
    tokens = jax.tree.map(lambda write: write.tokens, cache)
    before = jax.tree.map(_array, dataclasses.replace(call, key=key, value=value, unstored=tokens))
    if (kernel := choose.appending(target, before)) is None:
        return None
    output, updated = kernel(before)
    for write, result in zip(writes, jax.tree.leaves(updated), strict=True):
        write.result = result
    return output

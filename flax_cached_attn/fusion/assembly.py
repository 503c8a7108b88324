"""Turns the nodes of one stage into a native program.

An elementwise result that is read once, or is cheap, becomes part of its readers' expressions.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from flax_cached_attn.fusion import rules
from flax_cached_attn.fusion.graph import Node, Value
from flax_cached_attn.fusion.rules import Kind
from flax_cached_attn.kernels.native.layouts import Buffer, Layout
from flax_cached_attn.kernels.native.program import MOST_LOADS, Expression, Program


def run_natively(nodes: Sequence[Node]) -> None:
    """Gives arrays to those of their results that other nodes read."""
    assembly, own, wanted = _Assembly(), set(nodes), {}
    for node in nodes:
        assembly.add(node)
        if not own.issuperset((value := node.outputs[0]).readers):
            wanted[value] = assembly.layout(value).buffer
    arrays = assembly.program.run(assembly.inputs, [*wanted.values()])
    for value, buffer in wanted.items():
        value.given = lax.reshape(arrays[buffer], value.aval.shape)


class _Assembly:
    def __init__(self) -> None:
        self.program, self.inputs = Program(), dict[Buffer, Any]()
        self._known: dict[Value, Expression] = {}

    def add(self, node: Node) -> None:
        (value,), params = node.outputs, node.equation.params
        if node.kind is Kind.ELEMENTWISE:
            # What is broadcast is computed first, or it would be computed again for each copy.
            operands = [self._expression(x, x.aval.size == value.aval.size) for x in node.inputs]
            if sum(len(x.arrays) for x in operands) > MOST_LOADS:
                operands = [Expression.of(self.layout(x)) for x in node.inputs]
            self._known[value] = rules.applied(node.equation, operands)
            if len(value.readers) > 1 and not _is_cheap(node, operands):
                self.layout(value)
            return
        result = _new(value)
        if node.kind is Kind.SUM:
            spread = result.broadcast(node.inputs[0].aval.shape, range(value.aval.ndim))
            self.program.evaluate(self._expression(node.inputs[0]), spread, is_sum=True)
        elif node.kind is Kind.CONCATENATION:
            axis, shapes = params["dimension"], [x.aval.shape for x in node.inputs]
            starts = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
            for part, shape, start in zip(node.inputs, shapes, starts, strict=False):
                self.program.evaluate(self._expression(part), result.part(axis, start, shape))
        else:
            arrays = [self._dense(x) for x in node.inputs]
            if node.is_write:
                if value.aval.size < math.prod(arrays[0].buffer.shape):
                    arrays[0] = self._copy(node.inputs[0])
                old = arrays[0].buffer
                new = Buffer(old.shape, old.dtype, replaces=old) if old in self.inputs else old
                result = arrays[0]._replace(buffer=new)
            self.program.kernel(
                params["target_name"], [*arrays, result], dict(params["attributes"])
            )
        self._known[value] = Expression.of(result)

    def layout(self, value: Value) -> Layout:
        """Computes it, if it is still an expression."""
        expression = self._expression(value)
        return expression.arrays[0] if expression.is_array else self._copy(value)

    def _expression(self, value: Value, may_wait: bool = True) -> Expression:
        if not may_wait:
            return Expression.of(self.layout(value))
        if value not in self._known:
            is_root = value.root is value
            self._known[value] = Expression.of(self._input(value)) if is_root else self._view(value)
        return self._known[value]

    def _view(self, value: Value) -> Expression:
        assert value.node is not None
        (old,), equation, number = (
            value.node.inputs,
            value.node.equation,
            value.node.outputs.index(value),
        )
        is_from_xla = value.root.node is not None and value.root.given is not None
        if is_from_xla and old.aval.size > max(value.aval.size, rules.SMALL):
            return Expression.of(self._input(value))  # XLA then computes only this slice.
        source = self._expression(old, value.aval.size <= old.aval.size)
        arrays = [rules.viewed(equation, number, array) for array in source.arrays]
        if None in arrays:
            source = Expression.of(self._copy(old))
            arrays = [rules.viewed(equation, number, *source.arrays)]
        return Expression(source.steps, tuple(filter(None, arrays)))

    def _dense(self, value: Value) -> Layout:
        layout = self.layout(value)
        is_ready = layout.is_dense and layout.buffer.dtype == value.aval.dtype
        return layout if is_ready else self._copy(value)

    def _copy(self, value: Value) -> Layout:
        """Puts it in a buffer of its own. XLA does that for a view of an array that it has."""
        if value.root.given is None:
            self.program.evaluate(self._expression(value), copy := _new(value))
        else:
            copy = self._input(value)
        self._known[value] = Expression.of(copy)
        return copy

    def _input(self, value: Value) -> Layout:
        layout = _new(value)
        self.inputs[layout.buffer] = jnp.asarray(value.array(), value.aval.dtype)
        return layout


def _is_cheap(node: Node, operands: Sequence[Expression]) -> bool:
    """Whether the node only rounds or scales an array, which costs less to repeat than to store."""
    if not all(operand.is_array for operand in operands):
        return False
    if node.name == "mul":
        scaled = node.outputs[0].aval.size
        return any(math.prod(x.arrays[0].buffer.shape) < scaled for x in operands)
    return node.name == "convert_element_type"


def _new(value: Value) -> Layout:
    return Layout.new(value.aval.shape, value.aval.dtype)

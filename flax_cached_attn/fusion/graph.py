"""A jaxpr as one flat list of operations, with its kernels chosen and nothing computed twice."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from flax_cached_attn.core.jaxprs import as_written, called, passed_through
from flax_cached_attn.fusion.rules import Kind, kind_of
from flax_cached_attn.kernels.lowering import Target

# `rng_uniform` gives other numbers each time. XLA turns a division by a root into a product, which
# a boolean then masks, only if the root has no other reader.
_NEVER_SHARED = {"rng_uniform", "sqrt", "rsqrt"}


class Value:
    """An array that a node computes, or that is given.

    Attributes:
        root: The value that it is a view of, or else itself.
        is_constant: Whether XLA can compute it as it compiles.
        readers: For a root, a node for each use of it or its views; `None` for a use as an output.
    """

    __slots__ = ("aval", "given", "is_constant", "node", "readers", "root")

    def __init__(self, aval: Any, node: "Node | None" = None, given: Any = None) -> None:
        self.aval, self.node, self.given = aval, node, given
        self.root: Value = node.inputs[0].root if node and node.kind is Kind.VIEW else self
        self.readers: list[Node | None] = []
        self.is_constant: bool = (
            all(x.is_constant for x in node.inputs)
            if node
            else not isinstance(given, jax.core.Tracer)
        )

    def array(self) -> Any:
        """In the program that XLA compiles. Unless it is a view, its node must have run."""
        if self.given is None:
            assert self.node is not None and self.node.kind is Kind.VIEW
            self.node.run_in_xla()
        return self.given


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    equation: Any
    kind: Kind
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def is_write(self) -> bool:
        """Whether it is the kernel whose result takes the place of its first operand."""
        return self.kind is Kind.KERNEL and bool(self.equation.params["input_output_aliases"])

    def run_in_xla(self) -> None:
        inputs = [value.array() for value in self.inputs]
        with self.equation.ctx.manager:
            for value, array in zip(self.outputs, as_written(self.equation, inputs), strict=True):
                value.given = array


class Graph:
    """The jaxpr must have no side effects.

    Attributes:
        nodes: Those that the outputs need, views aside, in an order in which they can run.
    """

    def __init__(self, jaxpr: Any, arguments: Sequence[Any], target: Target) -> None:
        self._target, self._known = target, dict[Any, Any]()
        self._all: list[Node] = []
        inputs = [Value(v.aval, given=x) for v, x in zip(jaxpr.invars, arguments, strict=True)]
        self.outputs, self.nodes = self._add(jaxpr, inputs), list[Node]()
        for value in self.outputs:
            value.root.readers.append(None)
        for node in reversed(self._all):
            if node.kind is not Kind.VIEW and any(value.readers for value in node.outputs):
                self.nodes.append(node)
                for value in node.inputs:
                    value.root.readers.append(node)
        self.nodes.reverse()

    def _add(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for v, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[v] = self._constant(v.aval, x)

        def read(variables: Sequence[Any]) -> list[Value]:
            return [
                self._constant(v.aval, v.val) if type(v) is Literal else values[v]
                for v in variables
            ]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _constant(self, aval: Any, array: Any) -> Value:
        is_number = not aval.shape and not isinstance(array, jax.Array)
        key = aval, np.asarray(array).tobytes() if is_number else id(array)
        if key not in self._known:
            self._known[key] = Value(aval, given=array)
        return self._known[key]

    def _apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.name == "by_target":
            key: Any = params["choose"], *(value.aval for value in inputs)
            if (kernel := self._known.get(key)) is None:
                kernel = self._known[key] = jax.make_jaxpr(key[0](self._target))(*key[1:])
            return self._add(kernel, inputs)
        if (marked := passed_through(equation, inputs)) is not None:
            return marked
        if (inner := called(equation)) is not None:
            return self._add(inner, inputs)
        key = primitive, equation.ctx, *params.items(), *inputs
        if primitive.name in _NEVER_SHARED or (outputs := self._known.get(key)) is None:
            node = Node(equation, kind_of(equation), inputs, [])
            outputs = self._known[key] = node.outputs = [
                Value(v.aval, node) for v in equation.outvars
            ]
            self._all.append(node)
        return outputs

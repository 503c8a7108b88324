"""Splits a graph into stages, which XLA and native programs run in turn.

A view, such as a slice or a broadcast, belongs to no stage: whoever reads it makes it.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flax_cached_attn.fusion.assembly import run_natively
from flax_cached_attn.fusion.graph import Graph, Node
from flax_cached_attn.fusion.rules import Kind
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.lowering import Target, on_a_cpu

Result = TypeVar("Result")
# Larger arithmetic on weights alone is left to XLA, which can move it out of a loop.
_SMALL = 2**14


def fused(function: Callable[[], Result], backend: str) -> Result:
    """`function()`, which a CPU runs in as few native calls as its operations allow."""
    if native.is_allowed(backend) and Target.default().platform == "cpu":
        return on_a_cpu(function, _run)
    return function()


def _run(jaxpr: Any, target: Target, *arguments: Any) -> list[Any]:
    graph = Graph(jaxpr, arguments, target)
    numbers, stages = _stages(graph.nodes), collections.defaultdict(list)
    for node in graph.nodes:
        stages[numbers[node]].append(node)
    for number, stage in sorted(stages.items(), reverse=True):
        if number % 2 and any(node.kind is Kind.KERNEL for node in stage):
            run_natively(stage)
        else:
            for node in stage:
                node.run_in_xla()
    return [value.array() for value in graph.outputs]


def _stages(nodes: Sequence[Node]) -> dict[Node | None, int]:
    """Each node's stage, counted from the end and as late as can be. The odd ones are native."""
    follow_kernels: set[Node | None] = set()
    for node in nodes:
        if node.kind is Kind.KERNEL or any(x.root.node in follow_kernels for x in node.inputs):
            follow_kernels.add(node)
    numbers: dict[Node | None, int] = {None: 0}
    for node in reversed(nodes):
        later = [numbers[reader] for value in node.outputs for reader in value.readers]
        if node.kind is Kind.KERNEL:  # XLA must see to other readers of what a write overwrites.
            is_native = not node.is_write or len(node.inputs[0].root.readers) == 1
        elif node.kind is Kind.OTHER:
            is_native = False
        else:
            size = max(value.aval.size for value in node.outputs + node.inputs)
            joins = size <= _SMALL and all(number % 2 for number in later)
            is_native = joins or node in follow_kernels
        numbers[node] = max(later) + (max(later) + is_native) % 2
    return numbers

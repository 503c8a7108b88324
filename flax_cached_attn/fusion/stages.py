"""Splits a graph into stages, which XLA and native programs run in turn.

A view, such as a slice or a broadcast, belongs to no stage: whoever reads it makes it.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from flax_cached_attn.fusion import appends
from flax_cached_attn.fusion.assembly import run_natively
from flax_cached_attn.fusion.graph import Graph, Node
from flax_cached_attn.fusion.rewrites import left_to_xla
from flax_cached_attn.fusion.rules import SMALL, Kind
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.lowering import Target, with_kernels

Result = TypeVar("Result")


def fused(function: Callable[[], Result], backend: str) -> Result:
    """`function()`, in as few calls of our kernels as its operations and its device allow."""
    platform = Target.default().platform
    if platform == "cuda" or (platform == "cpu" and native.is_allowed(backend)):
        return with_kernels(function, _run)
    return function()


def _run(jaxpr: Any, target: Target, *arguments: Any) -> list[Any]:
    if target.platform != "cpu":
        return appends.run(jaxpr, target, *arguments)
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
    kept, activations = left_to_xla(nodes), _activation_sizes(nodes)
    numbers: dict[Node | None, int] = {None: 0}
    for node in reversed(nodes):
        readers = [reader for value in node.outputs for reader in value.readers]
        later = [numbers[reader] for reader in readers]
        read_natively = [number % 2 for number in later]
        size = max(value.aval.size for value in node.outputs + node.inputs)
        if node.kind is Kind.KERNEL:  # XLA must see to other readers of what a write overwrites.
            is_native = not node.is_write or len(node.inputs[0].root.readers) == 1
        elif node in kept:
            is_native = False
        elif size > SMALL:
            # A native program would write out arrays that XLA never builds, such as a broadcast
            # that is only reduced. XLA can also move arithmetic on weights out of a loop.
            is_native = size <= activations[node] and any(read_natively)
        elif activations[node]:
            # If only XLA reads the result, XLA computes it in the same loop, and may simplify both.
            is_native = any(read_natively) or None in readers
        else:
            is_native = all(read_natively)
        numbers[node] = max(later) + (max(later) + is_native) % 2
    return numbers


def _activation_sizes(nodes: Sequence[Node]) -> dict[Node | None, int]:
    """For each node, the size of the largest result of the nearest kernels before it, or 0."""
    sizes: dict[Node | None, int] = {None: 0}
    for node in nodes:
        if node.kind is Kind.KERNEL:
            sizes[node] = node.outputs[0].aval.size
        else:
            sizes[node] = max((sizes[x.root.node] for x in node.inputs), default=0)
    return sizes

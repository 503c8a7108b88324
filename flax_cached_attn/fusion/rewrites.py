"""Finds the operations that XLA would rewrite together with the operations that feed them.

Under `jit`, `exp(a) / exp(b)` becomes `exp(a - b)`, and a product with a boolean becomes a select.
Models come to rely on that, since the rewritten form is finite where the written one is not. A
native program computes each step as it is written, so such operations stay with XLA.
"""

from collections.abc import Sequence

from flax_cached_attn.fusion.graph import Node
from flax_cached_attn.fusion.rules import Kind

# XLA moves constants together within each of these groups, as in `(x * 2) / 8`.
_REASSOCIATED = ({"mul", "div"}, {"add", "sub"})


def left_to_xla(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that have no native form, and the nodes that XLA may merge with their operands."""
    kept: set[Node] = set()
    for node in nodes:
        if node.kind is Kind.KERNEL:
            continue
        sources = [x.root.node for x in node.inputs if x.root.node and not x.is_constant]
        # What only continues XLA's work has nothing to gain from a native program.
        continues = bool(sources) and kept.issuperset(sources)
        is_constant = node.outputs[0].is_constant
        merged = [source for source in sources if _merges(node, source)]
        if node.kind is Kind.OTHER or is_constant or continues or _is_masking(node) or merged:
            kept.update([node, *merged])
    return kept


def _merges(node: Node, source: Node) -> bool:
    """Whether XLA has a rule for this operation on the result of that source."""
    if _is_masking(node):
        return source.kind is not Kind.KERNEL
    are_alike = any({node.name, source.name} <= group for group in _REASSOCIATED)
    if are_alike and _has_constant(node) and _has_constant(source):
        return True
    if node.name == "sqrt":
        return _is_square(source)
    if node.name in ("div", "rsqrt"):
        return source.name == "div" and not source.inputs[1].is_constant
    return source.name == "rsqrt" and _is_square(node)


def _is_masking(node: Node) -> bool:
    return node.name in ("mul", "div") and any(x.root.aval.dtype == bool for x in node.inputs)


def _has_constant(node: Node) -> bool:
    return any(x.is_constant for x in node.inputs)


def _is_square(node: Node) -> bool:
    roots = {x.root for x in node.inputs}
    return node.name in ("square", "integer_pow", "mul") and len(roots) == 1

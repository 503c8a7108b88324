"""How each of JAX's array operations carries tokens from its operands to its results.

An operation that has no rule here loses track of them, and numbers then decide.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from flax_cached_attn.proof.findings import Cause
from flax_cached_attn.proof.flow import Axes, Flow, Tracker, compressed
from flax_cached_attn.proof.indices import Example, first_position

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite layout_constraint le lgamma log
    log1p log2 logistic lt max mesh_cast min mul name ne neg nextafter not one_minus_square or
    polygamma population_count pow pvary real reduce_precision rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square stop_gradient sub tan tanh xor fca_dequantize
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# JAX adds these, or leaves them out, where an axis has one element.
_MOVING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "slice", "tile", "gather"}
# It adds these where an array is on a mesh.
_MOVING |= {"reshard", "sharding_constraint", "mesh_cast", "pvary"}
# The rules account for the parameters that name axes and sizes. Others here change no value.
_ACCOUNTED_FOR = {
    "axes", "axis", "dimension", "dimensions", "shape", "dimension_numbers", "sizes", "slice_sizes",
    "padding_config", "sharding", "out_sharding", "weak_type", "indices_are_sorted",
}  # fmt: skip


def described(equation: Any) -> tuple[Any, ...] | None:
    """What an operation computes, whatever its shapes; `None` if it only moves data."""
    if (name := equation.primitive.name) in _MOVING:
        return None
    kept = (x for x in equation.params.items() if x[0] not in _ACCOUNTED_FOR)
    return name, *((key, repr(value)) for key, value in kept if not hasattr(value, "eqns"))


class Operation:
    """An equation, with the flows of its operands."""

    def __init__(self, tracker: Tracker, equation: Any, flows: list[Flow]) -> None:
        self.tracker, self.flows, self.params = tracker, flows, equation.params
        self.operands = [variable.aval for variable in equation.invars]
        self.results = [variable.aval for variable in equation.outvars]

    def along(self, *axes: Axes, varies: Iterable[int] = ()) -> list[Flow]:
        """The results, if the operands' axes become these. Later operands are scalars."""
        padded = [*axes, *[()] * (len(self.flows) - len(axes))]
        operands = list(zip(self.flows, self.operands, padded, strict=True))
        flows = [self.tracker.combined(operands, result, varies) for result in self.results]
        return [flows[0], *(x.replace(code=hash((x.code, n))) for n, x in enumerate(flows[1:]))]

    def across(self, mixed: Collection[int]) -> list[Flow]:
        """The results, if they have the operands' axes and each element comes from all of these."""
        axes = [[None if a in mixed else a for a in range(x.ndim)] for x in self.operands]
        return self.along(*axes, varies=mixed)

    def lost(self) -> list[Flow]:
        operands = list(zip(self.flows, self.operands, strict=True))
        return [self.tracker.lost(operands, result) for result in self.results]

    def differs_along(self, axes: Collection[int]) -> bool:
        pairs = zip(self.flows, self.operands, strict=True)
        return any(flow.differs_along(axes) for flow, aval in pairs if aval.ndim)

    def writes_some_tokens(self, update: int) -> bool:
        """Whether this operand has some of the call's tokens, and lacks others."""
        tokens, everything = self.flows[update].tokens, np.bitwise_or.reduce(self.tracker.own, None)
        return tokens is not None and np.bitwise_or.reduce(tokens, None) != everything

    def picked(self, picks: Mapping[int, np.ndarray], operand: int = 0) -> Flow:
        """An operand's elements at these indices on these axes. Index -1 is padding."""
        flow, shape = self.flows[operand], list(self.operands[operand].shape)
        for axis, indices in picks.items():
            if len(indices) == shape[axis] and (indices == np.arange(shape[axis])).all():
                continue
            if flow.tokens is not None and flow.tokens.shape[axis] > 1:
                cut = self.tracker.note(Cause.CUT) if flow.differs_along([axis]) else 0
                tokens = flow.tokens.take(indices, axis, mode="clip")
                np.moveaxis(tokens, axis, -1)[..., indices < 0] = 0
                flow = flow.replace(tokens=compressed(tokens), notes=flow.notes | cut)
            elif axis in flow.varies or (indices < 0).any():
                rank = sum(other < axis for other in flow.varies)
                code = hash((flow.code, rank, indices.tobytes()))
                flow = flow.replace(varies=flow.varies | {axis}, code=code)
        return flow

    def as_result(self, flow: Flow, result: int = 0, axes: Axes | None = None) -> Flow:
        aval = self.results[result]
        axes = range(aval.ndim) if axes is None else axes
        sizes = [1 if target is None else aval.shape[target] for target in axes]
        return self.tracker.combined([(flow, jax.ShapeDtypeStruct(sizes, aval.dtype), axes)], aval)


def _without(rank: int, removed: Collection[int], first: int = 0) -> list[int | None]:
    """The axes of an operand that loses these, and whose others are counted from `first`."""
    numbers = itertools.count(first)
    return [None if axis in removed else next(numbers) for axis in range(rank)]


def _elementwise(op: Operation) -> list[Flow]:
    return op.across(())


def _bitcast(op: Operation) -> list[Flow]:
    rank = op.results[0].ndim
    axes = [axis if axis < rank else None for axis in range(op.operands[0].ndim)]
    return op.along(axes, varies=range(len(axes), rank))


def _reduce(op: Operation) -> list[Flow]:
    summed = op.params.get("axes", op.params.get("dimensions"))
    return op.along(*(_without(aval.ndim, summed) for aval in op.operands))


def _window(op: Operation) -> list[Flow]:
    names = "window_dimensions", "window_strides", "padding", "base_dilation"
    windows = enumerate(zip(*(op.params[name] for name in names), strict=True))
    return op.across([axis for axis, window in windows if window != (1, 1, (0, 0), 1)])


def _sort(op: Operation) -> list[Flow]:
    axis = op.params.get("dimension", op.params.get("axis", op.params.get("reduction_dimension")))
    is_routing = any(flow.is_activation and not flow.is_rare for flow in op.flows)
    return op.lost() if is_routing and op.differs_along([axis]) else op.across([axis])


def _dot(op: Operation) -> list[Flow]:
    summed, batch = op.params["dimension_numbers"]
    axes, first = [], len(batch[0])
    for aval, own_summed, own_batch in zip(op.operands, summed, batch, strict=True):
        axes.append(_without(aval.ndim, (*own_summed, *own_batch), first))
        first += aval.ndim - len(own_summed) - len(own_batch)
        for target, axis in enumerate(own_batch):
            axes[-1][axis] = target
    pairs = sorted(pair for pair in zip(*summed, strict=True) if op.operands[0].shape[pair[0]] > 1)
    op.tracker.operation += (np.argsort([other for _, other in pairs]).tobytes(),)
    return op.along(*axes)


def _convolution(op: Operation) -> list[Flow]:
    (source, kernel, target), rank = op.params["dimension_numbers"], op.results[0].ndim
    axes, kernel_axes = {source[0]: target[0]}, {kernel[0]: target[1]}
    for number, (axis, output) in enumerate(zip(source[2:], target[2:], strict=True)):
        steps = [op.params[name][number] for name in ("window_strides", "lhs_dilation")]
        is_pointwise = steps == [1, 1] and op.operands[1].shape[kernel[2 + number]] == 1
        if is_pointwise and not any(op.params["padding"][number]):
            axes[axis] = output
    if op.params["batch_group_count"] > 1 or (
        op.params["feature_group_count"] > 1 and op.flows[0].differs_along([source[1]])
    ):
        return op.lost()
    both = ([known.get(axis) for axis in range(rank)] for known in (axes, kernel_axes))
    return op.along(*both, varies=set(target) - set(axes.values()))


def _reshape(op: Operation) -> list[Flow]:
    flow, old, new = op.flows[0], op.operands[0].shape, op.results[0].shape
    if op.params.get("dimensions") is not None or 0 in old:
        return op.lost()
    spread, sizes, varies, is_lost = [1] * len(old), [1] * len(new), set(), flow.is_lost
    regrouped = []
    for sources, targets in _groups(old, new):
        if flow.varies.intersection(sources):
            varies.update(targets)
            # A constant may repeat along one of the axes into which it is split.
            is_lost |= len(targets) > 1 and any(new[a] in op.tracker.own.shape for a in targets)
            if len(sources) + len(targets) > 2:
                before = tuple((old[axis], axis in flow.varies) for axis in sources)
                regrouped.append((len(varies), before, *(new[axis] for axis in targets)))
        if flow.tokens is not None and any(flow.tokens.shape[axis] > 1 for axis in sources):
            for axes, into, shape in ((sources, spread, old), (targets, sizes, new)):
                for axis in axes:
                    into[axis] = shape[axis]
    if regrouped and not flow.notes & op.tracker.doubts:
        flow = flow.replace(code=hash((flow.code, *regrouped)))
    if flow.tokens is None:
        return [flow.replace(varies=frozenset(varies), is_lost=is_lost)]
    tokens = compressed(np.broadcast_to(flow.tokens, spread).reshape(sizes))
    moved = flow.replace(tokens=tokens, varies=frozenset(varies))
    if folded := {axis for axis in varies if tokens.shape[axis] > 1}:  # Features among the tokens.
        notes = flow.notes | op.tracker.note(Cause.UNKNOWN)
        return [flow.replace(tokens=tokens, varies=frozenset(varies - folded), notes=notes)]
    return [moved]


def _groups(*shapes: tuple[int, ...]) -> list[list[list[int]]]:
    """The shortest runs of axes that hold as many elements in each shape. None has size 1."""
    ends = [[math.prod(shape[: axis + 1]) for axis in range(len(shape))] for shape in shapes]
    shared = sorted({1} | set(ends[0]) & set(ends[1]))
    return [
        [
            [axis for axis, end in enumerate(own) if low < end <= high and shape[axis] > 1]
            for shape, own in zip(shapes, ends, strict=True)
        ]
        for low, high in itertools.pairwise(shared)
    ]


def _slice(op: Operation) -> list[Flow]:
    starts, strides = op.params["start_indices"], op.params["strides"]
    ranges = zip(starts, op.params["limit_indices"], strides or [1] * len(starts), strict=True)
    return [op.as_result(op.picked(dict(enumerate(np.arange(*bounds) for bounds in ranges))))]


def _split(op: Operation) -> list[Flow]:
    axis = op.params["axis"]
    sizes = op.params.get("sizes", [1] * len(op.results))
    axes = None if "sizes" in op.params else _without(op.operands[0].ndim, [axis])
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [op.as_result(op.picked({axis: part}), i, axes) for i, part in enumerate(parts)]


def _rearranged(op: Operation) -> list[Flow]:
    """`rev` and `tile`."""
    picks = {axis: np.arange(size) for axis, size in enumerate(op.operands[0].shape)}
    for axis in op.params.get("dimensions", ()):
        picks[axis] = picks[axis][::-1]
    for axis, copies in enumerate(op.params.get("reps", ())):
        picks[axis] = np.tile(picks[axis], copies)
    return [op.as_result(op.picked(picks))]


def _pad(op: Operation) -> list[Flow]:
    picks, result = {}, op.results[0]
    for axis, (low, _, between) in enumerate(op.params["padding_config"]):
        index, rest = np.divmod(np.arange(result.shape[axis]) - low, between + 1)
        is_real = (rest == 0) & (index >= 0) & (index < op.operands[0].shape[axis])
        picks[axis] = np.where(is_real, index, -1)
    op.flows, op.operands[0] = [op.picked(picks), op.flows[1]], result
    return op.across(())


def _concatenate(op: Operation) -> list[Flow]:
    """Also `stack`. It is as if each operand were padded to the result, and all were added."""
    result, start, operands = op.results[0], 0, []
    axis = op.params.get("dimension", op.params.get("axis"))
    labels = [flow.tokens for flow in op.flows if flow.tokens is not None]
    is_stack = op.operands[0].ndim < result.ndim
    is_cut = not is_stack and op.differs_along([axis])
    joins_tokens = is_cut or not all(np.array_equal(x, labels[0]) for x in labels)
    sizes = [1 if is_stack else aval.shape[axis] for aval in op.operands]
    for flow, aval, size in zip(op.flows, op.operands, sizes, strict=True):
        axes = [a for a in range(result.ndim) if a != axis or not is_stack]
        if joins_tokens and flow.tokens is not None:
            part = np.expand_dims(flow.tokens, axis) if is_stack else flow.tokens
            tokens = np.zeros_like(part, shape=_resized(part.shape, axis, result.shape[axis]))
            tokens[(slice(None),) * axis + (slice(start, start + size),)] = part
            notes = flow.notes | (op.tracker.note(Cause.CUT) if is_cut else 0)
            varies = frozenset(axes[a] for a in flow.varies)
            flow = flow.replace(tokens=tokens, varies=varies, notes=notes)
            aval, axes = result, [*range(result.ndim)]
        operands.append((flow, aval, axes))
        start += size
    op.tracker.operation += (tuple(sizes),)
    flow = op.tracker.combined(operands, result, [axis])
    if flow.notes & op.tracker.doubts:  # The number of the pieces may follow the call's length.
        flow = flow.replace(code=hash(frozenset(x.code for x in op.flows)))
    return [flow if flow.tokens is None else flow.replace(tokens=compressed(flow.tokens))]


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _dynamic_slice(op: Operation) -> list[Flow]:
    sizes = enumerate(zip(op.operands[0].shape, op.results[0].shape, strict=True))
    cut = [axis for axis, (old, new) in sizes if old != new]
    if op.differs_along(cut):
        return op.lost()
    return op.across(() if op.flows[0].tokens is None else cut)


def _dynamic_update(op: Operation) -> list[Flow]:
    sizes = enumerate(zip(op.operands[0].shape, op.operands[1].shape, strict=True))
    cut = [axis for axis, (old, new) in sizes if old != new]
    return op.lost() if op.differs_along(cut) or op.writes_some_tokens(1) else op.across(cut)


def _gather(op: Operation) -> list[Flow]:
    numbers, source = op.params["dimension_numbers"], op.operands[0]
    of_indices = [axis for axis in range(op.results[0].ndim) if axis not in numbers.offset_dims]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axes = {axis: of_indices[other] for axis, other in paired}
    windows = [a for a in range(source.ndim) if a not in (*axes, *numbers.collapsed_slice_dims)]
    cut = [a for a in range(source.ndim) if op.params["slice_sizes"][a] < source.shape[a]]
    cut = [axis for axis in cut if axis not in axes]
    (table, index), tracker = op.flows, op.tracker
    selects = index.value is not None and "at" in index.value.reads
    if table.differs_along(cut) or (table.is_lost and table.notes & tracker.doubts) or selects:
        is_plain = table.tokens is not None and not table.varies.intersection(cut)
        if not (is_plain and selects and all(op.params["slice_sizes"][a] == 1 for a in cut)):
            return op.lost()
    for axis, target in zip(windows, numbers.offset_dims, strict=True):
        if axis not in cut or table.tokens is None:
            axes[axis] = target
    if selects:
        return _selected(op, axes, of_indices)
    ranks = (sum(a < axis for a in table.varies) for axis in numbers.start_index_map)
    tracker.operation = "gather", op.params["mode"], repr(op.params["fill_value"]), *ranks
    (result,) = op.along([axes.get(axis) for axis in range(source.ndim)], [*of_indices, None])
    return [result.replace(notes=result.notes | _end_of_table(op))]


def _selected(op: Operation, axes: dict[int, int], of_indices: list[int]) -> list[Flow]:
    """A gather by `logits_at`, which is tried with every value. `axes` are those that it keeps."""
    (flow, index), tracker, rank = op.flows, op.tracker, op.results[0].ndim
    assert flow.tokens is not None and index.value is not None
    indexed, rows = op.params["dimension_numbers"].start_index_map, np.arange(tracker.batch)
    grid, found = np.indices(op.results[0].shape, sparse=True), np.zeros((1,) * rank, np.int64)
    others = tuple(axis for axis in range(rank) if axis not in of_indices)
    for first in range(tracker.time):
        at = (first + rows) % tracker.time
        starts = index.value.compute(Example(rows, at))
        if (starts < 0).any() or (starts >= np.take(op.operands[0].shape, indexed)).any():
            return op.lost()
        places = {axis: grid[target] for axis, target in axes.items()}
        places |= {axis: np.expand_dims(starts[..., n], others) for n, axis in enumerate(indexed)}
        sizes = enumerate(flow.tokens.shape)
        labels = flow.tokens[tuple(places.get(a, 0) if size > 1 else 0 for a, size in sizes)]
        row, _ = tracker.places(labels)
        found = found | np.where(labels == tracker.own[row, at[row]], tracker.selected[row], labels)
    varies = frozenset(axes[axis] for axis in flow.varies)
    return [flow.replace(tokens=found, varies=varies)]


def _end_of_table(op: Operation) -> int:
    """A finding if positions index a table, unless the model says what is past its end."""
    index, tracker, fill = op.flows[1].value, op.tracker, op.params["fill_value"]
    is_open = op.params["mode"] is lax.GatherScatterMode.PROMISE_IN_BOUNDS or fill != fill
    if index is None or index.reads != {"held"} or not is_open:
        return 0
    room = np.subtract(op.operands[0].shape, op.params["slice_sizes"])
    last = room[[*op.params["dimension_numbers"].start_index_map]]

    def is_beyond(position: int) -> bool:
        held = np.full(tracker.batch, position - tracker.time + 1)
        return bool((index.compute(Example(held, held)) > last).any())

    limit = first_position(is_beyond)
    return tracker.note(Cause.TABLE, number=limit) if limit else 0


def _scatter(op: Operation) -> list[Flow]:
    numbers, (target, indices, updates) = op.params["dimension_numbers"], op.operands
    batch = numbers.scatter_indices_batching_dims, numbers.operand_batching_dims
    of_indices = dict(zip(*batch, strict=True))
    rows = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    windows = [a for a in range(target.ndim) if a not in (*numbers.inserted_window_dims, *batch[1])]
    of_updates = {rows[axis]: place for axis, place in of_indices.items()}
    for axis, place in zip(numbers.update_window_dims, windows, strict=True):
        if updates.shape[axis] == target.shape[place]:
            of_updates[axis] = place
    written = set(range(target.ndim)) - set(of_updates.values())
    axes = (
        [None if axis in written else axis for axis in range(target.ndim)],
        [of_indices.get(axis) for axis in range(indices.ndim)],
        [of_updates.get(axis) for axis in range(updates.ndim)],
    )
    for flow, own in zip(op.flows, axes, strict=True):
        if flow.differs_along([axis for axis, place in enumerate(own) if place is None]):
            return op.lost()
    return op.lost() if op.writes_some_tokens(2) else op.along(*axes, varies=written)


_RULES: dict[str, Callable[[Operation], list[Flow]]] = {
    _ELEMENTWISE: _elementwise,
    "optimization_barrier device_put": lambda op: op.flows,
    "bitcast_convert_type": _bitcast,
    "iota": lambda op: op.along(varies=[op.params["dimension"]]),
    "broadcast_in_dim": lambda op: op.along(op.params["broadcast_dimensions"]),
    "transpose": lambda op: op.along(np.argsort(op.params["permutation"]).tolist()),
    "reshape": _reshape,
    "squeeze reduce reduce_sum reduce_prod reduce_max reduce_min argmax argmin": _reduce,
    "reduce_and reduce_or reduce_xor": _reduce,
    "cumsum cumprod cummax cummin cumlogsumexp": lambda op: op.across([op.params["axis"]]),
    "reduce_window reduce_window_sum reduce_window_max reduce_window_min": _window,
    "fft": lambda op: op.across(range(op.results[0].ndim)[-len(op.params["fft_lengths"]) :]),
    "sort top_k approx_top_k": _sort,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "slice": _slice,
    "split unstack": _split,
    "rev tile": _rearranged,
    "pad": _pad,
    "concatenate stack": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _scatter,
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}

"""Matmuls, lookups and slices that read a `View` from where it is stored.

Each returns `None` for a case that it does not serve.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from flax_cached_attn.kernels.copies import take
from flax_cached_attn.kernels.lowering import by_target
from flax_cached_attn.kernels.matmul import FLOATS, Matmul
from flax_cached_attn.rewriting.views import View, built

# With fewer columns than a vector holds, or a smaller sum, the kernels are no better than XLA.
LEAST_SIDE = 8


def dot_general(
    operands: Sequence[Any], dimensions: Any, precision: Any, result: Any, backend: str
) -> Array | None:
    """`lax.dot_general`, with the larger of its views as the weights."""
    side = max((1, 0), key=lambda i: operands[i].size if isinstance(operands[i], View) else -1)
    view, x = operands[side], operands[1 - side]
    operand = x.dtype if x.dtype == view.dtype else jnp.dtype(jnp.float32)
    if (
        not all(dtype in FLOATS for dtype in (x.dtype, view.dtype, result))
        or not (view.scales or view.data.dtype in FLOATS)
        or result not in (operand, jnp.float32)
        or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        or not x.size
    ):
        return None
    # For each stored axis of the weights that is summed or batched, the input's axis.
    summed, batch = (
        {view.order[ours]: theirs for ours, theirs in zip(pair[side], pair[1 - side], strict=True)}
        for pair in dimensions
    )
    shape = view.stored_shape
    if not summed or max(summed) - min(summed) >= len(summed) or {*batch} != {*range(len(batch))}:
        return None
    free = [axis for axis in range(len(shape)) if axis not in summed | batch]
    if not view.scales and min(_size(shape, summed), _size(shape, free)) < LEAST_SIDE:
        return None
    leading = _separating_axes(view, len(batch), sorted(summed))
    if leading is None:
        return None

    rows = [axis for axis in range(len(x.shape)) if axis not in (*summed.values(), *batch.values())]
    paired = batch | summed
    first = [paired[axis] for axis in range(leading) if axis in paired]
    last = [summed[axis] for axis in sorted(summed) if axis >= leading]
    x = lax.transpose(built(x), (*first, *rows, *last))
    if leading > len(first):
        x = lax.expand_dims(x, [axis for axis in free if axis < leading])
        x = jnp.broadcast_to(x, shape[:leading] + x.shape[leading:])
    kernel = Matmul(
        shape=shape,
        batch=leading,
        summed=range(max(min(summed), leading), max(summed) + 1),
        rows=math.prod(x.shape[leading : leading + len(rows)]),
        stored=view.data.dtype,
        rounded=None if view.scales else view.rounded,
        operand=operand,
        result=jnp.dtype(jnp.float32) if view.scales else result,
        precision=precision,
        backend=backend,
    )
    y = _multiply(kernel, x, view.data, view.layer, view.scales)
    if leading > min(summed):
        y = y.sum(range(min(summed), leading))

    # Axes are named by the weights' stored axis, or by the input's as a negative number.
    row_names = [-1 - axis for axis in rows]
    names = [axis for axis in range(leading) if axis not in summed]
    names += row_names + [axis for axis in free if axis >= leading]
    free_names = [axis for axis in view.order if axis in free]
    wanted = [*batch, *(row_names + free_names if side else free_names + row_names)]
    return lax.transpose(y.astype(result), [names.index(name) for name in wanted])


def _size(shape: tuple[int, ...], axes: Any) -> int:
    return math.prod(shape[axis] for axis in axes)


def _separating_axes(view: View, batch: int, summed: list[int]) -> int | None:
    """How many leading axes to batch, so that each scale belongs to the input or to the result."""
    for leading in range(batch, summed[-1] + 1):
        sides = [
            {axis in summed for axis in range(leading, scale.ndim) if scale.shape[axis] > 1}
            for scale in view.scales
        ]
        if all(len(side) < 2 for side in sides):
            # With many small matrices, the copies of the input would outweigh the weights.
            is_small = math.prod(view.stored_shape[leading:]) < LEAST_SIDE**3
            return None if leading > batch and is_small else leading
    return None


# Most layers of a model look alike, and `jit` lets them share one trace.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _multiply(
    kernel: Matmul, x: Array, weights: Array, layer: Array | None, scales: tuple[Array, ...]
) -> Array:
    batch, summed = kernel.batch, kernel.summed
    rows = (1,) * (x.ndim - batch - len(summed))
    free_axes, of_result = len(kernel.shape) - batch - len(summed), []
    for scale in scales:
        along_sum = scale.shape[summed.start : summed.stop]
        if math.prod(along_sum) > 1:
            if kernel.operand == jnp.float16:  # whose range is too short for small scales
                peak = scale.max(tuple(summed), keepdims=True)
                scale /= jnp.where(peak > 0, peak, 1)
                of_result.append(peak.reshape(scale.shape[:batch] + rows + (1,) * free_axes))
            x = x.astype(scale.dtype) * scale.reshape(scale.shape[:batch] + rows + along_sum)
        else:
            free = scale.shape[batch : summed.start] + scale.shape[summed.stop :]
            of_result.append(scale.reshape(scale.shape[:batch] + rows + free))
    return functools.reduce(jnp.multiply, of_result, by_target(kernel, x, weights, layer))


def _clamped(indices: Array, last: int) -> Array:
    """As int32. They are clamped in their own type, since converting first could wrap them."""
    return jnp.clip(indices, 0, min(last, jnp.iinfo(indices.dtype).max)).astype(jnp.int32)


def rows(view: View, ids: Array, backend: str) -> Array | None:
    """`view[ids]`, with the ids clamped."""
    if view.is_transposed or view.data.size // math.prod(view.shape[1:]) >= 2**31:
        return None
    ids = _clamped(ids, view.shape[0] - 1)
    stored = take(view.data.reshape(-1, *view.shape[1:]), view.position(ids), backend)
    return view.decoded(stored, [jnp.take(s, ids, axis=0, mode="clip") for s in view.scales])


def takes_rows(view: View, indices: Array, params: dict[str, Any]) -> bool:
    """Whether a `lax.gather` takes whole rows, as an embedding does."""
    offsets = tuple(range(indices.ndim - 1, indices.ndim + len(view.shape) - 2))
    return (
        params["dimension_numbers"] == lax.GatherDimensionNumbers(offsets, (0,), (0,))
        and tuple(params["slice_sizes"]) == (1, *view.shape[1:])
        and params["mode"].name in ("CLIP", "PROMISE_IN_BOUNDS", "FILL_OR_DROP")
    )


def gather(view: View, indices: Array, params: dict[str, Any], backend: str) -> Array | None:
    """A `lax.gather` that `takes_rows`."""
    ids = indices[..., 0]
    found = rows(view, ids, backend)
    if found is None or params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    inside = (ids >= 0) & (ids <= min(view.shape[0] - 1, jnp.iinfo(ids.dtype).max))
    fill = jnp.array(params["fill_value"], found.dtype)
    return jnp.where(inside.reshape(ids.shape + (1,) * (len(view.shape) - 1)), found, fill)


def dynamic_slice(view: View, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """`lax.dynamic_slice`. One whole layer of a stack is itself a view."""
    if view.is_transposed or not math.prod(sizes):
        return None
    starts = [
        _clamped(jnp.asarray(start), whole - size) if size < whole else jnp.int32(0)
        for start, size, whole in zip(starts, sizes, view.shape, strict=True)
    ]
    if len(sizes) > 2 and tuple(sizes) == (1, *view.shape[1:]) != view.shape:
        return view.at(starts[0], view.position(starts[0])).reshaped(tuple(sizes))

    def cut(array: Array, starts: Sequence[Array], sizes: Sequence[int]) -> Array:
        sizes = list(map(min, sizes, array.shape))
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

    layer = jnp.int32(0) if view.layer is None else view.layer
    stored = cut(view.data.reshape(-1, *view.shape), [layer, *starts], [1, *sizes])[0]
    return view.decoded(stored, [cut(scale, starts, sizes) for scale in view.scales])

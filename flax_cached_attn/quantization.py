"""`quantize`: holds the large matrices of any model in 8 bits.

Which axis a model will sum over is not known here. So a matrix gets a scale for each row and one
for each column: whichever is summed over, one scales the matmul's input and the other its result.
"""

import functools
import importlib
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.core.quantized import Quantized, is_quantized
from flax_cached_attn.kernels.matmul import FLOATS
from flax_cached_attn.model.protocol import framework_of

Weights = TypeVar("Weights")

_LEAST_SIZE, _LEAST_SIDE = 4096, 16
# Leading axes are taken for a stack of matrices if both sides of each are then this long. It is
# above the usual sizes of a head, so that [heads, head_dim, features] is one matrix.
_LEAST_STACKED_SIDE = 160
# A matrix with this many times as many rows as columns is taken for an embedding table.
_TABLE_RATIO = 7
# A stack of these has two axes or more, and is no matrix.
_VECTORS = ("bias", "scale")


def quantize(weights: Weights, format: str) -> Weights:
    """The same weights, with each large matrix held in 8 bits. The argument is not changed.

    Every function of this package takes the result in place of the original. To call the model
    yourself, use `accelerate`.

    Args:
        weights: A linen model's variables, of which only `"params"` change, or an NNX model.
        format: `"int8"`.
    """
    check_format(format)
    framework = framework_of(weights)
    if framework == "nnx":
        parameters = importlib.import_module(f"{__package__}.nnx.parameters")
        return parameters.with_changed_parameters(weights, _quantized_tree)
    if not isinstance(weights, Mapping):
        hint = " Pass the module's variables in its place." if framework == "linen" else ""
        raise TypeError(
            "`quantize` takes variables such as {'params': ...} or an NNX model, got "
            f"{type(weights).__name__}.{hint}"
        )
    return _quantized_tree(weights, only="params" if "params" in weights else None)


def check_format(format: Any) -> None:
    if not isinstance(format, str) or format != "int8":
        raise ValueError(f"The only format for weights is 'int8', got {format!r}.")


def _quantized_tree(tree: Any, only: str | None = None) -> Any:
    def convert(path: Any, leaf: Any) -> Any:
        keys = [key.key for key in path if isinstance(key, jax.tree_util.DictKey)]
        is_wanted = keys[:1] != ["cache"] and (only is None or keys[:1] == [only])
        if not is_wanted or (keys and keys[-1] in _VECTORS) or not is_large(leaf):
            return leaf
        return quantized(leaf, jax.tree_util.keystr(path, simple=True, separator="/"), leaf.dtype)

    return jax.tree.map_with_path(convert, tree, is_leaf=is_quantized)


def is_large(leaf: Any) -> bool:
    """Whether it is a matrix of floats, or a stack of them, that is worth quantising."""
    return (
        isinstance(leaf, jax.Array | np.ndarray)
        and leaf.dtype in (*FLOATS, np.float64)
        and leaf.size >= _LEAST_SIZE
        and _sides(leaf.shape) is not None
    )


def quantized(array: Any, name: str, dtype: Any) -> Quantized:
    """One large matrix in 8 bits. The model will be given it as `dtype`."""
    codes, row_scales, column_scales, is_finite = _encode(array, _sides(array.shape))
    if not is_traced(is_finite) and not is_finite:
        raise ValueError(f"'{name}' holds NaN or infinity, which 8 bits cannot represent.")
    return Quantized(codes, row_scales, column_scales, jax.dtypes.canonicalize_dtype(dtype))


def _sides(shape: tuple[int, ...]) -> tuple[range, range] | None:
    """The axes of a matrix's rows and of its columns. Any before those count matrices.

    A wrong guess costs speed or a little accuracy. The rewriter works from the scales' shapes.
    """
    for first in reversed(range(len(shape) - 1)):
        least = _LEAST_STACKED_SIDE if first else _LEAST_SIDE
        options = []
        for split in range(first + 1, len(shape)):
            rows, columns = math.prod(shape[first:split]), math.prod(shape[split:])
            if min(rows, columns) >= least:
                # The short axis of [features, 2, hidden] joins two layers, so it is no row.
                options.append((split > first + 1 and shape[split - 1] <= 4, rows + columns, split))
        if options:
            split = min(options)[-1]
            return range(first, split), range(split, len(shape))
    return None


@functools.partial(jax.jit, static_argnums=1)
def _encode(array: Float[Array, "*shape"], sides: tuple[range, range]) -> tuple[Array, ...]:
    """The codes, both scales, and whether every value is finite."""
    (rows, columns), values = sides, array.astype(jnp.float32)
    sizes = jnp.abs(values)

    def size_of(values: Array, axes: range, power: float = math.inf) -> Array:
        """The largest value or, with a power, that mean of those above 0. It is never 0."""
        found = values.max(tuple(axes), keepdims=True)
        found = jnp.where(found > 0, found, 1)
        if power == math.inf:
            return found
        # Relative to the largest, so that the power neither overflows nor underflows.
        mean = ((values / found) ** power).mean(tuple(axes), keepdims=True, where=values > 0)
        mean **= 1 / power
        return found * jnp.where(mean > 0, mean, 1)

    # Rows start from their typical size, so that an outlier coarsens its column. In Flax's layout
    # that is one output, where a row may meet a large input and spoil them all.
    row_scales = jnp.float32(1)
    for _ in range(2):
        row_scales = size_of(sizes / size_of(sizes / row_scales, rows, 2), columns, 2)
    # In an embedding table the columns are the inputs, so its rows take more of the outliers.
    height, width = (math.prod(array.shape[axis] for axis in side) for side in sides)
    for _ in range(3 if height >= _TABLE_RATIO * width else 0):
        row_scales = size_of(sizes / size_of(sizes / row_scales, rows), columns, 4)
    column_scales = size_of(sizes / row_scales, rows)
    row_scales = size_of(sizes / column_scales, columns)
    # With no row's scale above 1, a float16 input cannot overflow.
    largest = row_scales.max(tuple(rows), keepdims=True)
    row_scales, column_scales = row_scales / largest, column_scales * (largest / 127)
    codes = jnp.clip(jnp.round(values / row_scales / column_scales), -127, 127).astype(jnp.int8)
    # A matmul rounds its scaled input relative to the peak, which a line of zeros must not set.
    row_scales = jnp.where(codes.any(tuple(columns), keepdims=True), row_scales, 0)
    column_scales = jnp.where(codes.any(tuple(rows), keepdims=True), column_scales, 0)
    return codes, row_scales, column_scales, jnp.isfinite(values).all()

"""A matmul that reads its weights as they are stored, even from within a stack of layers."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn.core.sharding import dot_general
from flax_cached_attn.kernels import mapped, native
from flax_cached_attn.kernels.call import may_round_inputs, resolved_precision
from flax_cached_attn.kernels.copies import layer_of
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.lowering import Target, by_target
from flax_cached_attn.kernels.native import matmul as native_matmul
from flax_cached_attn.kernels.sums import summed_product

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# By a count of bytes and instructions, not a timing: with more rows, converting the weights wins.
_MOST_SUMMED_ROWS = 40
# Likewise. Up to here, a matmul reads its weights only once.
_MOST_ROWS_OF_A_STEP = 128
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

Layer = Int[Array, ""] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul:
    """A `dot_general` with weights, which chooses its kernel when it is lowered.

    The weights' axes are `[*batch, *before, *summed, *after]`, the input's are
    `[*batch, *rows, *summed]`, and the result's are `[*batch, *rows, *before, *after]`.

    Attributes:
        shape: Of the weights. The array that holds them may have another, and many layers.
        batch: How many leading axes the weights share with the input.
        summed: The weights' axes that are summed over.
        rows: How many rows the input has.
        stored: The type of the array that holds the weights.
        rounded: A narrower type that the weights are rounded to first.
        operand: The type in which XLA is to multiply. The other kernels sum in 32 bits.
    """

    shape: tuple[int, ...]
    batch: int = 0
    summed: range
    rows: int
    stored: Any
    rounded: Any = None
    operand: Any
    result: Any
    precision: Any
    backend: str

    def __call__(self, target: Target) -> Callable[[Array, Array, Layer], Array]:
        has_float16 = any(jnp.float16 == dtype for dtype in (self.stored, self.rounded))
        if target.is_one_cpu and native.is_allowed(self.backend) and not has_float16:
            return self._on_a_cpu
        is_step_before_ampere = target.is_before_ampere and self.rows <= _MOST_SUMMED_ROWS
        converts = target.converts_in_memory(self.stored, self.operand)
        if is_step_before_ampere and converts and self._groups == 1:
            return self._by_summing
        kernel: Callable[..., Array] = (
            Matmul._tied if is_step_before_ampere or self.stored == jnp.int8 else Matmul._in_xla
        )
        if target.platform == "cpu" and self.operand == jnp.bfloat16:
            return functools.partial(self._summed_in_float32, kernel)
        if target.platform == "cuda" and not target.partitioned and self._groups == 1:
            if self._rounds_in_a_step and target.gpu is not None and not target.is_before_ampere:
                kernel = Matmul._rounding_as_read
            if self.rows == 1 and not target.is_before_ampere:
                kernel = functools.partial(_on_two_rows, kernel)
            return functools.partial(self._as_matrices, kernel)
        return functools.partial(kernel, self)

    def under_vmap(self, target: Target, x: Array, weights: Array, layer: Any) -> Array | None:
        calls = mapped.count(x, weights, layer)
        if mapped.is_shared(weights, layer):
            taller = dataclasses.replace(self, rows=calls * self.rows)
            y = by_target(taller, jnp.moveaxis(x, 0, self.batch), *mapped.shared((weights, layer)))
            return jnp.moveaxis(y, self.batch, 0)
        if layer is not None:  # The matrices of one layer are not adjacent.
            return None
        ensemble = dataclasses.replace(
            self,
            shape=(calls, *self.shape),
            batch=self.batch + 1,
            summed=range(self.summed.start + 1, self.summed.stop + 1),
        )
        return by_target(ensemble, jnp.broadcast_to(x, (calls, *x.shape[1:])), weights, None)

    def _in_xla(self, x: Array, weights: Array, layer: Layer) -> Array:
        batch, summed = tuple(range(self.batch)), tuple(self.summed)
        return lax.dot_general(
            x.astype(self.operand),
            self._rounded(weights, layer).astype(self.operand),
            ((tuple(range(x.ndim - len(summed), x.ndim)), summed), (batch, batch)),
            precision=self.precision,
            preferred_element_type=self.result,
        )

    def _tied(self, x: Array, weights: Array, layer: Layer) -> Array:
        """Keeps XLA from converting the weights ahead of a loop, or joining them to others."""
        x, weights = lax.optimization_barrier((x, weights))
        return self._in_xla(x, weights, layer)

    def _summed_in_float32(self, kernel: Callable[..., Array], *operands: Any) -> Array:
        """XLA's library for CPUs multiplies bfloat16 as it is only if the result is float32."""
        wide = dataclasses.replace(self, result=jnp.dtype(jnp.float32))
        return kernel(wide, *operands).astype(self.result)

    def _rounding_as_read(
        self, x: Float[Array, "rows depth"], weights: Float[Array, "_ _"], layer: Layer
    ) -> Float[Array, "rows columns"]:
        """Leaves the rounding of float32 weights to the matmul, or a GPU writes out a copy."""
        wide, algorithm = jnp.dtype(jnp.float32), lax.DotAlgorithmPreset.BF16_BF16_F32
        unrounded = dataclasses.replace(
            self, rounded=None, operand=wide, result=wide, precision=algorithm
        )
        return unrounded._in_xla(x, weights, layer)

    def _as_matrices(
        self, kernel: Callable[..., Array], x: Array, weights: Array, layer: Layer
    ) -> Array:
        """As one product of two matrices, which is what a GPU's compiler does well.

        It reads a layer from within its stack only if no reshape follows the slice.
        """
        axis = int(self._is_transposed)
        shape = (self._columns, self._depth) if axis else (self._depth, self._columns)
        flat = dataclasses.replace(self, shape=shape, batch=0, summed=range(axis, axis + 1))
        y = kernel(flat, x.reshape(-1, self._depth), weights.reshape(-1, shape[1]), layer)
        return self._as_result(y, x)

    def _on_a_cpu(self, x: Array, weights: Array, layer: Layer) -> Array:
        is_ours = self.rows <= native.most_rows(self.stored, self.operand)
        return (self._native if is_ours else self(Target("cpu")))(x, weights, layer)

    def _native(self, x: Array, weights: Array, layer: Layer) -> Array:
        batch = math.prod(self.shape[: self.batch])
        y = native_matmul.matmul(
            x.reshape(batch, self.rows, self._depth),
            weights,
            layer,
            groups=self._groups,
            columns=self._columns,
            transposed=self._is_transposed,
            rounded=self.rounded is not None
            or (self.stored, self.operand) == (jnp.int8, jnp.bfloat16),
            narrow=may_round_inputs(self.precision)
            if self.stored == jnp.int8
            else x.dtype == jnp.bfloat16,
        )
        if self._groups > batch:
            y = y.reshape(batch, -1, *y.shape[1:]).swapaxes(1, 2)
        return self._as_result(y, x)

    def _by_summing(self, x: Array, weights: Array, layer: Layer) -> Array:
        rows, weights = (
            x.reshape(-1, self._depth).astype(jnp.float32),
            self._rounded(weights, layer),
        )
        if self._is_transposed:
            y = summed_product(rows[None], weights.reshape(-1, 1, self._depth), axis=2).T
        else:
            y = summed_product(rows.T[:, :, None], weights.reshape(self._depth, 1, -1), axis=0)
        return self._as_result(y, x)

    def _rounded(self, weights: Array, layer: Layer) -> Array:
        weights = layer_of(weights, layer, self.shape)
        return weights if self.rounded is None else weights.astype(self.rounded)

    def _as_result(self, y: Array, x: Array) -> Array:
        free = self.shape[self.batch : self.summed.start] + self.shape[self.summed.stop :]
        return y.reshape(x.shape[: x.ndim - len(self.summed)] + free).astype(self.result)

    @property
    def _rounds_in_a_step(self) -> bool:
        """Whether it is mixed precision, on so few rows that reading the weights takes the time."""
        is_mixed = self.stored == jnp.float32 and self.operand == jnp.bfloat16
        return is_mixed and self.rows <= _MOST_ROWS_OF_A_STEP

    @property
    def _depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self.summed)

    @property
    def _columns(self) -> int:
        return math.prod(self.shape) // (self._groups * self._depth)

    @property
    def _is_transposed(self) -> bool:
        return self.summed.stop == len(self.shape)

    @property
    def _groups(self) -> int:
        """How many matrices lie one after another in the weights."""
        return math.prod(self.shape[: self.batch if self._is_transposed else self.summed.start])


def _on_two_rows(
    kernel: Callable[..., Array], matmul: Matmul, x: Float[Array, "1 depth"], *weights: Any
) -> Float[Array, "1 columns"]:
    """With one row, a GPU's compiler may write out every term of the sums, rounded.

    That is as large as the weights. With two it uses the tensor cores, which take 16 anyway.
    """
    both = lax.optimization_barrier(jnp.broadcast_to(x, (2, x.shape[1])))
    return kernel(matmul, both, *weights)[:1]


@functools.partial(jax.jit, static_argnames=("transposed", "precision", "backend"), inline=True)
def matmul(
    x: Float[Array, "*batch depth"],
    weights: Float[Array, "_ _"],
    *,
    transposed: bool = False,
    precision: Any = None,
    backend: str = "auto",
) -> Float[Array, "*batch columns"]:
    """`x @ weights` in the dtype of `x`. `weights` is `[columns, depth]` if `transposed`."""
    precision, axis = resolved_precision(precision), int(transposed)

    def portable(x: Array, weights: Array) -> Array:
        dimensions = (((x.ndim - 1,), (axis,)), ((), ()))
        return dot_general(x, weights.astype(x.dtype), dimensions, precision=precision)

    if (
        x.dtype not in FLOATS
        or weights.dtype not in FLOATS
        or not all(isinstance(size, int) and size for size in x.shape + weights.shape)
        or x.shape[-1] != weights.shape[axis]
        or _has_explicit_axes(x, weights)
    ):
        return portable(x, weights)
    kernel = Matmul(
        shape=weights.shape,
        summed=range(axis, axis + 1),
        rows=math.prod(x.shape[:-1]),
        stored=weights.dtype,
        rounded=None if x.dtype in (weights.dtype, jnp.float32) else x.dtype,
        operand=x.dtype,
        result=x.dtype,
        precision=precision,
        backend=backend,
    )
    return differentiated_as(portable, lambda x, w: by_target(kernel, x, w, None))(x, weights)


def stored_dot_general(
    x: Array, weights: Array, dimensions: Any, precision: Any = None, backend: str = "auto"
) -> Array:
    """`matmul` as the `dot_general` of a `DenseGeneral` that sums over the last axes of `x`."""
    if is_dot_general_replaced():
        return dot_general(x, weights, dimensions, precision=precision)
    if _has_explicit_axes(x, weights):
        return dot_general(x, weights.astype(x.dtype), dimensions, precision=precision)
    summed = len(dimensions[0][0])
    batch, depth = x.shape[:-summed], math.prod(weights.shape[:summed])
    y = matmul(
        x.reshape(*batch, depth), weights.reshape(depth, -1), precision=precision, backend=backend
    )
    return y.reshape(batch + weights.shape[summed:])


def is_dot_general_replaced() -> bool:
    """Whether a library has put its own code in place of `lax.dot_general`.

    Qwix does so while a model runs, to add adapters or to quantise. A layer must then make exactly
    the calls that Flax's layer makes. Generation still speeds up the trace that results.
    """
    code = getattr(lax.dot_general, "__code__", None)
    return code is None or not code.co_filename.startswith(_JAX_FOLDER)


def _has_explicit_axes(*arrays: Array) -> bool:
    return any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)

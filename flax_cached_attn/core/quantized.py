"""A large matrix held in 8 bits, and how a model is shown it."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from flax_cached_attn.core.markers import marker

# The rewriter finds this in a trace, and uses the codes in its place.
DEQUANTIZE = marker(
    "fca_dequantize", lambda codes, rows, columns: [codes.astype(jnp.float32) * rows * columns]
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Stands for `codes * row_scales * column_scales`.

    Attributes:
        codes: In the shape of the array that they replace.
        row_scales: Broadcasts to that shape, and so does `column_scales`.
        original_dtype: What the model is given.
    """

    codes: Int8[Array, "*shape"]
    row_scales: Float[Array, "*#shape"]
    column_scales: Float[Array, "*#shape"]
    original_dtype: Any = dataclasses.field(metadata={"static": True})

    def dequantized(self) -> Float[Array, "*shape"]:
        (values,) = DEQUANTIZE.bind(self.codes, self.row_scales, self.column_scales)
        return values.astype(self.original_dtype)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A model cannot be called directly on the weights that `fca.quantize` returns. Pass "
            "them to `generate` or another function of this package, or call the model through "
            "`fca.accelerate`, as in `fca.accelerate(model.apply)(variables, tokens)`. To compute "
            "with a weight, as in merging an adapter, use the weights from before quantisation."
        )

    __array__ = __jax_array__ = __getitem__ = __matmul__ = __rmatmul__ = _refuse
    __mul__ = __rmul__ = __add__ = __radd__ = astype = reshape = transpose = _refuse
    T = property(_refuse)


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


def dequantized(tree: Any) -> Any:
    """The tree with an ordinary array for each quantised one."""
    if not any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized))):
        return tree
    return jax.tree.map(
        lambda node: node.dequantized() if is_quantized(node) else node, tree, is_leaf=is_quantized
    )

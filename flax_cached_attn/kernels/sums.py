"""A product as a multiplication and a sum, into which XLA fuses a conversion of its operands.

For a GPU without bfloat16, XLA otherwise writes out a float32 copy of the large operand.
"""

from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Shaped


def summed_product(x: Float[Array, "*#shape"], large: Shaped[Array, "*#shape"], axis: int) -> Array:
    """`(x * large).sum(axis)`, in a layout that keeps XLA from transposing `large`."""
    product = x * large.astype(x.dtype)
    return with_layout_constraint(product, Layout(tuple(range(product.ndim)))).sum(axis)

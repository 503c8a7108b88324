"""Products as elementwise multiplications and sums, into which XLA fuses a conversion.

For a GPU without bfloat16, XLA otherwise writes out a float32 copy of the large operand.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped


def summed_products(
    x: Float[Array, "*batch rows depth"], matrix: Shaped[Array, "*batch depth columns"]
) -> Float[Array, "*batch rows columns"]:
    """`x @ matrix`, summed in two rounds, since XLA would transpose `matrix` for a single sum."""
    *batch, rows, depth = x.shape
    size = math.gcd(depth, 256)
    x = x.reshape(*batch, rows, depth // size, size, 1).swapaxes(-4, -3)
    matrix = matrix.astype(jnp.float32).reshape(*batch, depth // size, 1, size, -1)
    return lax.optimization_barrier((x * matrix).sum(-2)).sum(-3)

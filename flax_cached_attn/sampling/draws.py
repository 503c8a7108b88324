"""Random draws for a batch, from one key or from a key for each row.

With a key for each row, a row's numbers are exactly those that it would get at its place in a
batch with one key. So a row samples the same tokens whichever rows it runs beside.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_cached_attn.sampling.peaks import Peak


@dataclasses.dataclass(frozen=True)
class Keys:
    """One key, or a key for each row with the number of the row whose draws it takes."""

    key: PRNGKeyArray
    rows: Int[Array, " batch"] | None = None

    def split(self) -> tuple["Keys", "Keys"]:
        split = jax.random.split if self.rows is None else jax.vmap(jax.random.split, out_axes=1)
        first, second = split(self.key)
        return Keys(first, self.rows), Keys(second, self.rows)

    def uniform(self, shape: tuple[int, ...]) -> Float[Array, "batch n"]:
        if self.rows is None:
            return jax.random.uniform(self.key, shape, jnp.float32)
        # JAX hashes an element's flat index with the key, and keeps 23 of the bits.
        data, columns = jax.random.key_data(self.key), lax.broadcasted_iota(jnp.uint32, shape, 1)
        index = self.rows[:, None].astype(jnp.uint32) * np.uint32(shape[1]) + columns
        words = jnp.broadcast_arrays(data[:, :1], data[:, 1:], jnp.zeros_like(index), index)
        high, low = threefry2x32_p.bind(*words)
        return ((high ^ low) >> np.uint32(9)).astype(jnp.float32) * np.float32(2**-23)

    def categorical(self, logits: Float[Array, "batch n"]) -> Int[Array, " batch"]:
        if self.rows is None:
            return jax.random.categorical(self.key, logits)
        uniform = jnp.maximum(self.uniform(logits.shape), np.finfo(np.float32).tiny)
        return jnp.argmax(logits - jnp.log(-jnp.log(uniform)), axis=-1)


def draw(keys: Keys, logits: Float[Array, "batch vocab"], backend: str) -> Int[Array, " batch"]:
    """Draws a block of ids and then an id in it, which takes far fewer random numbers."""
    batch, vocabulary = logits.shape
    size = min(vocabulary, 256)
    padded = jnp.pad(logits, ((0, 0), (0, -vocabulary % size)), constant_values=-jnp.inf)
    blocks = padded.reshape(batch, -1, size)
    masses = jnp.exp(blocks - Peak(logits, backend).logit[:, None, None]).sum(-1)
    outer, inner = keys.split()
    block = outer.categorical(jnp.log(masses))
    within = inner.categorical(blocks[jnp.arange(batch), block])
    return (block * size + within).astype(jnp.int32)

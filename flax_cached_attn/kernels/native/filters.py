"""The C++ top-k and top-p filters, as a JAX function."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped


def keep_likeliest(
    logits: Float[Array, "batch vocab"], limits: Shaped[Array, "#batch 1"], *, by_mass: bool
) -> Float[Array, "batch vocab"]:
    """`top_p` of `sampling/filters.py` if `by_mass`, and otherwise its `top_k`, in float32."""
    limits = jnp.broadcast_to(limits, (logits.shape[0], 1))[:, 0].astype(jnp.float32)
    output = jax.ShapeDtypeStruct(logits.shape, jnp.float32)
    return jax.ffi.ffi_call("fca_filter", output)(logits, limits, by_mass=by_mass)

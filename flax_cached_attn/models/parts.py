"""The small layers that the bundled models share."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn.kernels.copies import take
from flax_cached_attn.kernels.matmul import is_dot_general_replaced, stored_dot_general
from flax_cached_attn.linen.dense import QuickParams, promote_all_but_kernel

# By the names that configs use.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class RMSNorm(QuickParams, nn.RMSNorm):
    pass


class _Dense(QuickParams, nn.Dense):
    def __post_init__(self) -> None:
        super().__post_init__()
        # Flax's layer would leave such an adapter out, and say nothing.
        has_adapter = self.scope is not None and self.has_variable("params", "kernel_lora_a")
        if has_adapter and not is_dot_general_replaced():
            raise ValueError(
                f"The variables hold a LoRA adapter for '{'/'.join(self.path)}', but the model "
                "does not apply it. Use the model that `qwix.apply_lora_to_model` returns. For "
                "T5, give that function `methods=('__call__', 'encode')`."
            )


def dense_layer(dtype: Any, backend: str) -> Callable[..., nn.Dense]:
    """`nn.Dense` that computes in `dtype`, and reads its weights as they are stored."""
    return functools.partial(
        _Dense,
        dtype=dtype,
        dot_general=functools.partial(stored_dot_general, backend=backend),
        promote_dtype=promote_all_but_kernel,  # type: ignore[arg-type]
    )


def table_rows(
    table: Float[Array, "rows width"], ids: Int[Array, "batch time"], backend: str
) -> Array:
    """An id outside the table gives NaN."""
    sharding = jax.typeof(table).sharding
    if sharding.mesh.explicit_axes:
        spec = jax.sharding.PartitionSpec(*jax.typeof(ids).sharding.spec, None)
        rows = table.at[ids].get(mode="clip", out_sharding=sharding.update(spec=spec))
    else:
        rows = take(table, ids, backend)
    return jnp.where(((ids >= 0) & (ids < len(table)))[..., None], rows, jnp.nan)

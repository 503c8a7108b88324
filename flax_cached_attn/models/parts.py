"""The small layers that the bundled models share."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn.kernels.copies import take
from flax_cached_attn.kernels.matmul import stored_dot_general
from flax_cached_attn.linen.dense import QuickParams, promote_all_but_kernel

# The name of the first factor that Qwix adds beside a kernel.
_ADAPTER = "kernel_lora_a"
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
    """Raises if its parameters include an adapter that Qwix does not apply.

    Flax's layer would give the base model's result, and say nothing.
    """

    def __call__(self, inputs: Float[Array, "*batch depth"]) -> Float[Array, "*batch features"]:
        object.__setattr__(self, "_has_read_adapter", False)
        outputs = super().__call__(inputs)
        if self.has_variable("params", _ADAPTER) and not vars(self)["_has_read_adapter"]:
            raise ValueError(
                f"The variables hold a LoRA adapter for '{'/'.join(self.path)}', but the model "
                "does not apply it. Use the model that `qwix.apply_lora_to_model` returns, with a "
                "`module_path` that matches this path. For T5, also give that function "
                "`methods=('__call__', 'encode')`."
            )
        return outputs

    @nn.nowrap
    def get_variable(self, col: str, name: str, default: Any = None) -> Any:
        if name == _ADAPTER:
            object.__setattr__(self, "_has_read_adapter", True)
        return super().get_variable(col, name, default)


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

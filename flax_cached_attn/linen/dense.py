"""A dense layer that reads its weights as they are stored."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from flax_cached_attn.kernels.matmul import is_dot_general_replaced, stored_dot_general


def promote_all_but_kernel(x: Array, kernel: Array, bias: Any, *, dtype: Any) -> list[Any]:
    """As a Flax layer's `promote_dtype`, for a matmul that converts its weights as it reads."""
    if is_dot_general_replaced():
        return nn.dtypes.promote_dtype(x, kernel, bias, dtype=dtype)
    dtype = nn.dtypes.canonicalize_dtype(x, kernel, bias, dtype=dtype)
    return [jnp.asarray(x, dtype), kernel, None if bias is None else jnp.asarray(bias, dtype)]


class QuickParams(nn.Module):
    """For modules whose initialisers take a shape first, which then need not be traced.

    Flax traces an initialiser at every use of a parameter, to check its shape. That is a third or
    more of the time that a deep model takes to trace.
    """

    @nn.nowrap
    def param(self, name: str, init_fn: Any, *args: Any, **kwargs: Any) -> Any:
        value: Any = self.get_variable("params", name)
        fits = args and isinstance(value, jax.Array) and value.shape == tuple(args[0])
        if fits and not is_dot_general_replaced():  # Qwix replaces `param` too.
            return value
        return super().param(name, init_fn, *args, **kwargs)


class Dense(QuickParams, nn.Dense):
    """Replaces `flax.linen.Dense`, with the same fields, parameters and results.

    On a CPU it calls the native matrix product, which is fast for the few rows of a decode step
    and multiplies float32 inputs by bfloat16 weights without converting them first. Anywhere
    else, and under differentiation, it computes as Flax's layer does.
    """

    def __post_init__(self) -> None:
        flaxs: Any = (None, nn.dtypes.promote_dtype)
        ours: Any = (stored_dot_general, promote_all_but_kernel)
        # Our two hooks go together or not at all, also in a clone that changes one of them.
        hooks: Any = (self.dot_general, self.promote_dtype)
        hooks = tuple(
            f if hook is o else hook for hook, o, f in zip(hooks, ours, flaxs, strict=True)
        )
        unchanged = hooks == flaxs and self.dot_general_cls is None
        self.dot_general, self.promote_dtype = ours if unchanged else hooks
        super().__post_init__()

"""A dense layer that reads its weights as they are stored."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.kernels.matmul import matmul


class Dense(nn.Dense):
    """Replaces `flax.linen.Dense`, with the same fields, parameters and results.

    On a CPU it calls the native matrix product, which is fast for the few rows of a decode step
    and multiplies float32 inputs by bfloat16 weights without converting them first. Anywhere
    else, and under differentiation or `vmap`, it is Flax's layer.
    """

    @nn.compact
    def __call__(self, inputs: Float[Array, "*batch depth"]) -> Float[Array, "*batch features"]:
        hooks = (self.dot_general, self.dot_general_cls, self.promote_dtype)
        if hooks != (None, None, nn.dtypes.promote_dtype) or not self.has_variable(
            "params", "kernel"
        ):
            return super().__call__(inputs)
        # Not `self.param`, which traces the initialiser at every call just to learn a shape.
        kernel = nn.meta.unbox(self.get_variable("params", "kernel"))
        bias = nn.meta.unbox(self.get_variable("params", "bias")) if self.use_bias else None
        bias_fits = not self.use_bias or jnp.shape(bias) == (self.features,)  # type: ignore[arg-type]
        if kernel.shape != (jnp.shape(inputs)[-1], self.features) or not bias_fits:
            return super().__call__(inputs)  # for Flax's own error

        dtype = nn.dtypes.canonicalize_dtype(inputs, kernel, bias, dtype=self.dtype)
        output = matmul(jnp.asarray(inputs, dtype), kernel, precision=self.precision)
        return (
            output if bias is None else output + jnp.broadcast_to(bias.astype(dtype), output.shape)
        )

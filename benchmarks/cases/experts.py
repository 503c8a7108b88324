"""A token of a model that uses 2 of 32 experts, beside one of a model that has only two."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.harness import Report, size, speedup

FEATURES, HIDDEN, LAYERS, NEW = size((512, 1024, 8, 48), (32, 32, 1, 4))
ONLY_TWO = "Only two experts"


class Mixture(nn.Module):
    """`form` is how it reaches the chosen experts; with none, it uses all that it has."""

    experts: int
    form: str | None = None
    dtype = jnp.bfloat16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(1000, FEATURES, dtype=jnp.float32)
        x = embed(tokens)
        for layer in range(LAYERS):
            x += fca.MultiHeadAttention(8, decode=True, rope=fca.Rotary())(nn.RMSNorm()(x))
            x += self._experts(layer, nn.RMSNorm()(x).reshape(-1, FEATURES)).reshape(x.shape)
        return embed.attend(x)

    def _experts(self, layer: int, x: jax.Array) -> jax.Array:
        up = self.param(f"up_{layer}", nn.zeros, (self.experts, FEATURES, HIDDEN)).astype(x.dtype)
        down = self.param(f"down_{layer}", nn.zeros, (self.experts, HIDDEN, FEATURES)).astype(
            x.dtype
        )
        gates, chosen = lax.top_k(nn.softmax(nn.Dense(self.experts)(x)), 2)
        if self.form == "`lax.ragged_dot`":
            order, sizes = (
                chosen.ravel().argsort(),
                jnp.bincount(chosen.ravel(), length=self.experts),
            )
            y = lax.ragged_dot(nn.silu(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)
            y = y[order.argsort()].reshape(len(x), 2, -1)
        elif self.form:
            hidden = nn.silu(jnp.einsum("td,tkdf->tkf", x, up[chosen]))
            y = jnp.einsum("tkf,tkfd->tkd", hidden, down[chosen])
        else:
            y = jnp.einsum("tkf,kfd->tkd", nn.silu(jnp.einsum("td,kdf->tkf", x, up)), down)
        return (y * gates[..., None]).sum(1)


def decode(report: Report) -> None:
    models = {ONLY_TWO: Mixture(2)}
    models |= {form: Mixture(32, form) for form in ("`lax.ragged_dot`", "`weights[chosen]`")}
    runs = {
        name: functools.partial(fca.generate, model, llamas.random_weights(model), [[5]], NEW)
        for name, model in models.items()
    }
    timings = report.race(runs, rounds=7)
    report.times("Experts", "A token", timings, "ms", per=NEW)
    for name in list(models)[1:]:
        report.target(f"{name}, over only two experts", speedup(timings, ONLY_TWO, name), at_most=2)


CASES = (decode,)

"""Mixtures of experts read only the chosen matrices, and give what XLA gives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flax_cached_attn as fca
from tests.rewriting.test_rewriting import compare, needs_kernels
from tests.toys import close, ids, noise, random_variables, rows

pytestmark = needs_kernels
CHOSEN = np.int32([[[0, 3], [2, 2], [-1, 1]], [[3, 0], [1, 3], [0, 2]]])
SIZES = np.int32([2, 0, 3, 0])  # which leave the last row to no expert

# Each takes weights of [4, 64, 64] and inputs of [2, 3, 64].
USES = {
    "ragged": lambda w, x: lax.ragged_dot(x.reshape(6, 64), w, SIZES),
    "ragged, transposed": lambda w, x: lax.ragged_dot(x.reshape(6, 64), w.swapaxes(1, 2), SIZES),
    "ragged, as in Gemma": lambda w, x: lax.ragged_dot(
        x.reshape(6, 64), w.reshape(4, 2, 32, 64).transpose(0, 3, 1, 2).reshape(4, 64, 64), SIZES
    ),
    "up": lambda w, x: jnp.einsum("btd,btkdf->btkf", x, w[CHOSEN]),
    "down and summed": lambda w, x: jnp.einsum("btkdf,btkf->btd", w[CHOSEN], jnp.stack([x, -x], 2)),
    "taken": lambda w, x: jnp.einsum("btd,btkdf->kfbt", x, jnp.take(w, CHOSEN, axis=0)),
    "one for each row": lambda w, x: x @ w[CHOSEN[:, 0, 1]],
    "the same for all rows": lambda w, x: jnp.einsum("kdf,btd->kbtf", w[CHOSEN[0, 0]], x),
}


@pytest.mark.parametrize("stored", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", USES)
def test_uses_alone_and_under_a_scan(name, stored):
    def function(weights, x):
        def use(_, w):
            return None, USES[name](w.astype(x.dtype), x)

        return use(None, weights["one"])[1], lax.scan(use, None, weights["stack"])[1]

    weights = {"one": noise(4, 64, 64) / 8, "stack": noise(2, 4, 64, 64, seed=1) / 8}
    if stored == "int8":
        weights = fca.quantize(weights, stored)
    else:
        weights = jax.tree.map(lambda w: jnp.asarray(w, stored), weights)
    left = compare(function, weights, noise(2, 3, 64))
    assert not {"dot_general", "ragged_dot_general"} & {*left}


@pytest.mark.parametrize("name", ["ragged", "down and summed"])
def test_where_the_kernel_cannot_run_and_in_bfloat16(name):
    function, w, x = USES[name], jnp.asarray(noise(4, 64, 64) / 8), noise(2, 3, 64)
    exported = jax.export.export(jax.jit(fca.accelerate(function)))(w, x)
    close(exported.call(w, x), function(w, x), 1e-4)
    compare(lambda w, x: function(w.astype(x.dtype), x), w, x.astype(jnp.bfloat16), tolerance=2e-2)


def test_ids_outside_the_stack_and_other_uses_of_the_chosen():
    def function(w, x):
        taken = jnp.take(w, CHOSEN + 1, axis=0)
        return jnp.einsum("btd,btkdf->btkf", x, taken), x @ w[np.int32([9, 1])], taken.sum(-1)

    w, x = jnp.asarray(noise(4, 64, 64) / 8), noise(2, 3, 64)
    for actual, expected in zip(
        jax.jit(fca.accelerate(function))(w, x), function(w, x), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


class Mixture(nn.Module):
    decode: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(13, 16)(tokens)
        x += fca.MultiHeadAttention(2, decode=self.decode, causal=True, rope=fca.Rotary())(x)
        flat, chosen = x.reshape(-1, 16), nn.Dense(4)(x).argmax(-1).ravel()
        order, w = chosen.argsort(), self.param("w", nn.zeros, (4, 16, 16))
        y = lax.ragged_dot(flat[order], w, jnp.bincount(chosen, length=4))[order.argsort()]
        return nn.Dense(13)(x + y.reshape(x.shape))


@pytest.mark.slow
def test_generation_equals_the_uncached_pass():
    variables = random_variables(Mixture(False), ids(1, 2))
    out = fca.generate(Mixture(True), variables, [[1, 2, 3], [4]], 5)
    logits = Mixture(False).apply(variables, np.int32([[1, 2, 3, *rows(out)[0]]]))[0, 2:-1]
    close(out.logprobs[0], jax.nn.log_softmax(logits).max(-1), 1e-4)

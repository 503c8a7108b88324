"""An NNX model with every kind of layer, through generation, against its own uncached pass."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, noise

SOURCE = 7
projections = []


def counted_product(x, kernel, *args, **kwargs):
    if x.shape[1] == SOURCE:
        jax.debug.callback(lambda _: projections.append(1), x)
    return jax.lax.dot_general(x, kernel, *args, **kwargs)


def alibi(distances):
    return -jnp.arange(4.0)[:, None] * jnp.abs(distances)[None] / 4


class Everything(nnx.Module):
    def __init__(self, rngs):
        def attention(**options):
            return fca.nnx.MultiHeadAttention(4, 8, decode=False, rngs=rngs, **options)

        self.embed, self.encoder = nnx.Embed(VOCABULARY, 8, rngs=rngs), attention()
        self.own, self.shift = attention(window=3), fca.nnx.Recurrent()
        self.cross = attention(static_kv=True, qkv_dot_general=counted_product)
        self.sinks = nnx.Param(noise(4))

    def __call__(self, tokens, source, prefix_lengths=None):
        real = (source > 0)[:, None, None]
        encoded = self.encoder(self.embed(source), mask=real, bias=alibi)
        x = self.embed(tokens)
        x += 3 * self.shift(lambda last, x: (x, last), jnp.zeros((len(x), 8)), x)
        x += self.own(x, bias=alibi, sinks=self.sinks, prefix_lengths=prefix_lengths)
        return self.embed.attend(x + 3 * self.cross(x, encoded, mask=real))


@pytest.mark.slow
def test_rows_that_are_refilled_project_their_source_once():
    model, sources = nnx.jit(Everything)(nnx.Rngs(0)), ids(3, SOURCE)
    prompts, prefixes = [[1, 2, 3, 4], [5], [6, 7]], np.array([4, 0, 2])
    options = {"row_kwargs": {"source": sources}, "prefix_lengths": prefixes, "max_rows": 2}
    counts = []
    for new in (3, 3, 8):  # The first call checks the model.
        projections.clear()
        out = fca.generate(model, prompts, new, **options)
        jax.effects_barrier()
        counts.append(len(projections))
    assert 0 < counts[1] == counts[2] <= 2 * len(prompts)

    texts = np.zeros((3, 12), np.int32)
    for text, prompt, tokens in zip(texts, prompts, np.asarray(out.tokens), strict=True):
        text[: len(prompt) + 8] = [*prompt, *tokens]
    logits = nnx.jit(Everything.__call__)(model, texts, sources, prefixes)
    best = np.asarray(jax.nn.log_softmax(logits).max(-1))
    for row, prompt in enumerate(prompts):
        close(out.logprobs[row], best[row, len(prompt) - 1 :][:8], 1e-4)


@pytest.mark.slow
def test_bias_sinks_and_static_keys_on_a_mesh():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", __name__]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


def on_a_mesh():
    """Rows and heads are each split in two, so every device needs its own part of each term."""

    @jax.jit
    def outputs(x, sinks):
        own = fca.nnx.CachedAttention(decode=True, max_length=4)
        cross = fca.nnx.CachedAttention(decode=True, max_length=4, static_kv=True)
        y = own(x, x, x, bias=alibi, sinks=sinks, prefix_lengths=2)
        return cross(y, x, x, sinks=sinks, mask=np.arange(3) < 2)

    x, sinks = noise(2, 3, 4, 2), noise(4)
    expected = outputs(x, sinks)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        actual = outputs(jax.device_put(x, P("data", None, "model")), sinks)
    assert actual.addressable_shards[0].data.shape == (1, 3, 2, 2)
    close(actual, expected)


if __name__ == "__main__":
    on_a_mesh()

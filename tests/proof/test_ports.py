"""Decoders in the styles of well-known code, as a user would port them, are not refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, noise, random_variables

WIDTH, LIMIT = 16, 40


def sinusoids():
    angles = np.arange(LIMIT)[:, None] * 0.01 ** np.linspace(0, 1, WIDTH // 2)
    return jnp.asarray(np.hstack([np.sin(angles), np.cos(angles)]), jnp.float32)


def rotated(x, positions):
    angles = positions[..., None, None] * (0.01 ** np.linspace(0, 1, 2)).reshape(1, 1, 1, 2)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
    )


class Translator(nn.Module):
    """As Flax's lm1b, or with a source its wmt: masks from the tokens, dropout and a tied head."""

    decode: bool

    @nn.compact
    def __call__(self, tokens, source=None):
        mask = nn.combine_masks(
            nn.make_attention_mask(tokens > 0, tokens > 0), nn.make_causal_mask(tokens)
        )
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens.astype("int32")) + sinusoids()[fca.Positions(self.decode, LIMIT)(tokens)]
        x = nn.Dropout(0.1, deterministic=True)(x)
        x += fca.SelfAttention(2, decode=self.decode, dropout_rate=0.1, deterministic=True)(
            nn.LayerNorm()(x), mask
        )
        if source is not None:
            seen = nn.make_attention_mask(tokens > 0, source[..., 0] > -1)
            x += fca.MultiHeadAttention(2)(nn.LayerNorm()(x), source, mask=seen)
        return embed.attend(nn.LayerNorm()(x)) / jnp.sqrt(x.shape[-1])


class Qwen(nn.Module):
    """Its own projections and rotation, norms on the heads, and `positions` as an argument."""

    decode: bool

    @nn.compact
    def __call__(self, tokens, positions):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        h = nn.RMSNorm()(x)
        q, k, v = (nn.Dense(4 * n)(h).reshape(*x.shape[:2], n, 4) for n in (4, 2, 2))
        q, k = (rotated(nn.RMSNorm()(heads), positions) for heads in (q, k))
        x += nn.Dense(WIDTH)(
            fca.CachedAttention(self.decode, causal=True)(q, k, v).reshape(x.shape)
        )
        gate, up = jnp.split(nn.Dense(2 * 13)(nn.RMSNorm()(x)), 2, -1)
        return nn.Dense(VOCABULARY)(x + nn.Dense(WIDTH)(nn.silu(gate) * up))


class Gemma(nn.Module):
    """Einsums, a mask from positions, a sliding window beside a global layer, and capped logits."""

    decode: bool

    @nn.compact
    def __call__(self, tokens, positions):
        table = self.param("table", nn.initializers.normal(), (VOCABULARY, WIDTH))
        x, age = table[tokens] * WIDTH**0.5, positions[:, :, None] - positions[:, None]
        for number, window in enumerate((4, None)):
            w = self.param(f"qkv{number}", nn.initializers.normal(), (3, 4, WIDTH, 4))
            q, k, v = jnp.einsum("btd,sndh->sbtnh", nn.RMSNorm()(x), w)
            layer = fca.CachedAttention(
                self.decode, window=window, rope=fca.Rotary(), logit_softcap=5.0
            )
            mask = ((age >= 0) & (age < (window or 2**30)))[:, None]
            x += nn.RMSNorm()(layer(q, k, v, mask=mask).reshape(x.shape))
        return 30 * jnp.tanh(x @ table.T / 30)


class Whisper(nn.Module):
    """Learned positions, and cross-attention to audio features whose keys are kept."""

    decode: bool

    @nn.compact
    def __call__(self, tokens, source):
        table = self.param("positions", nn.initializers.normal(), (LIMIT, WIDTH))
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + table[fca.Positions(self.decode, LIMIT)(tokens)]
        x += fca.MultiHeadAttention(2, decode=self.decode, causal=True)(nn.LayerNorm()(x))
        audio = nn.gelu(nn.Conv(WIDTH, 3)(source))
        x += fca.MultiHeadAttention(2, decode=self.decode, static_kv=True)(nn.LayerNorm()(x), audio)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "source"), [(Translator, 0), (Translator, 13), (Qwen, 0), (Gemma, 0), (Whisper, 17)]
)
def test_it_generates_what_an_uncached_pass_gives(kind, source):
    prompts, extra = ids(2, 6) % 12 + 1, {"source": noise(2, source, WIDTH)} if source else {}

    def arguments(tokens):
        steps = np.arange(tokens.shape[1])[None].repeat(2, 0)
        return extra | ({"positions": steps} if kind in (Qwen, Gemma) else {})

    variables = random_variables(kind(False), prompts, **arguments(prompts))
    out = fca.generate(kind(True), variables, prompts, 5, row_kwargs=extra, logit_bias={0: -np.inf})
    text = np.hstack([prompts, out.tokens])
    logprobs = jax.nn.log_softmax(
        jax.jit(kind(False).apply)(variables, text, **arguments(text))[:, 5:-1]
    )
    close(out.logprobs, np.take_along_axis(logprobs, out.tokens[..., None], -1)[..., 0], 1e-4)
    fca.testing.assert_cache_consistent(kind(True), variables, prompts, row_kwargs=extra)

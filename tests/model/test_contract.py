"""Models that keep the contract in unusual ways, and models that break it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, noise, random_variables, rows, toy


class Broken(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 8)(tokens)
        cls = (
            nn.MultiHeadAttention
            if self.fault in ("stock layer", "no cache")
            else fca.MultiHeadAttention
        )
        attention = cls(2, decode=self.fault != "no cache")
        match self.fault:
            case "counter":
                self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
            case "twice":
                x = attention(x)
            case "prepended":
                x = jnp.concatenate([x[:, :1], x], 1)
            case "one layer forgotten":
                x = fca.MultiHeadAttention(2)(x, mask=nn.make_causal_mask(tokens))
            case "positions forgotten":
                x += nn.Embed(32, 8)(fca.Positions()(tokens))
            case "arange":
                x += nn.Embed(32, 8)(jnp.arange(x.shape[1])[None])
            case "pooling":
                x += x.mean(1, keepdims=True)
        logits = nn.Dense(VOCABULARY)(attention(x))[:, -tokens.shape[1] :]
        return (logits, x) if self.fault == "tuple" else logits


def broken(fault):
    return Broken(fault), random_variables(Broken(fault), ids(1, 2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no cache", "made no cache"),
        ("stock layer", "Import that attention layer from flax_cached_attn"),
        ("counter", "'cache_index'.*`Positions`"),
        ("twice", "called twice"),
        ("prepended", "sees 2 tokens"),
        ("one layer forgotten", "keeps no cache"),
        ("positions forgotten", "Positions.* keeps no cache"),
        ("tuple", "one array of logits"),
    ],
)
def test_a_breach_is_explained(fault, message):
    with pytest.raises(fca.ModelContractError, match=message):
        fca.generate(*broken(fault), [[1]], 2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("arange", "index within the call"),
        ("pooling", "mixes or moves tokens"),
        ("twice", "twice"),
    ],
)
def test_the_consistency_check_names_the_cause(fault, message):
    with pytest.raises(AssertionError, match=message):
        fca.testing.assert_cache_consistent(*broken(fault), ids(2, 4))


@pytest.mark.slow
def test_the_consistency_check_passes_a_sound_model():
    fca.testing.assert_cache_consistent(*toy(), ids(2, 4))


class Translator(nn.Module):
    """Set up in `setup`, with cross-attention, a static flag, and logits at one position."""

    decode: bool = True

    def setup(self):
        self.embed = nn.Embed(VOCABULARY, 8)
        self.own = nn.jit(fca.MultiHeadAttention)(
            2, decode=self.decode, causal=True, rope=fca.Rotary()
        )
        self.cross = fca.MultiHeadAttention(2)

    def continued(self, tokens, encoded, negate, logits_at=None):
        x = self.embed(tokens)
        x += self.own(x)
        x += self.cross(x, encoded)
        if logits_at is not None:
            x = jnp.take_along_axis(x, logits_at[:, None, None], axis=1)
        return -self.embed.attend(x) if negate else self.embed.attend(x)


@pytest.mark.slow
def test_an_encoder_decoder():
    model, encoded = Translator(), noise(2, 5, 8)
    variables = random_variables(model, ids(2, 1), encoded, True, method="continued")
    whole = jax.jit(lambda x, e: Translator(False).apply(variables, x, e, True, method="continued"))
    expected = np.zeros((2, 6), np.int32)
    for step in range(5):
        expected[:, step + 1] = whole(expected, encoded)[:, step].argmax(-1)
    assert (expected[0] != expected[1]).any()

    options = {"method": Translator.continued, "model_kwargs": {"negate": True}}
    options["row_kwargs"] = {"encoded": encoded}
    store = fca.PrefixCache(2**20)
    out = fca.generate(
        model,
        variables,
        expected[:, :2],
        4,
        prefix_cache=store,
        num_samples=2,
        temperature=0,
        **options,
    )
    assert rows(out) == expected[:, 2:].repeat(2, axis=0).tolist()

    beams = fca.beam_search(model, variables, expected[:, :2], 4, num_beams=3, **options)
    for row in range(2):
        tokens = np.concatenate([expected[row, :2], beams.tokens[row, 0]])
        logprobs = jax.nn.log_softmax(whole(np.stack([tokens] * 2), encoded)[row])
        close(beams.scores[row, 0], logprobs[np.arange(1, 5), tokens[2:]].mean())

    # The same tokens under other conditioning share nothing.
    options["row_kwargs"] = {"encoded": np.stack([encoded[0], encoded[1] + 1])}
    out = fca.generate(
        model,
        variables,
        expected[:, :4],
        4,
        prefix_cache=store,
        num_samples=2,
        temperature=0,
        **options,
    )
    assert out.reused.tolist() == [3, 3, 0, 0]

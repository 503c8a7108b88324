"""Qwix replaces `lax.dot_general` while a model runs. Our layers must follow, as Flax's do."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import qwix
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, compilations, ids, noise, random_variables

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TOKENS = ids(2, 6)


class Model(nn.Module):
    """With `layers=nn`, it is the oracle: the same parameters in Flax's own layers."""

    layers: object
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 16)(tokens)
        mask = None if self.decode else nn.make_causal_mask(tokens)
        x += self.layers.MultiHeadAttention(2, decode=self.decode, name="attention")(x, mask=mask)
        return self.layers.Dense(VOCABULARY, name="head")(x)


def lora():
    return qwix.LoraProvider(module_path=".*", rank=2, alpha=2.0)


def weights_only():
    return qwix.QtProvider([qwix.QtRule(module_path=".*", weight_qtype="int4")])


@pytest.mark.parametrize("provider", [lora, weights_only])
def test_cached_calls_compute_what_flaxs_layers_do(provider):
    stock = qwix.quantize_model(Model(nn), provider())
    ours = qwix.quantize_model(Model(fca, decode=True), provider())
    variables = random_variables(stock, TOKENS)
    assert jax.tree.structure(random_variables(ours, TOKENS)) == jax.tree.structure(variables)
    expected = jax.jit(stock.apply)(variables, TOKENS)
    assert abs(expected - jax.jit(Model(nn).apply)(variables, TOKENS)).max() > 0.1

    cache = fca.init_cache(ours, variables, TOKENS, max_length=8)
    step = lambda variables: ours.apply(variables, TOKENS, mutable=["cache"])[0]  # noqa: E731
    # Qwix rounds some weights the other way outside `jit`.
    close(step(variables | {"cache": cache}), stock.apply(variables, TOKENS), 1e-3)
    for run in (jax.jit(step), jax.jit(fca.accelerate(step))):
        close(run(variables | {"cache": cache}), expected, 1e-3)
    wanted = np.take_along_axis(jax.nn.log_softmax(expected)[:, 1:-1], TOKENS[:, 2:, None], -1)
    close(fca.score(ours, variables, TOKENS[:, :2], TOKENS[:, 2:]).logprobs, wanted[..., 0], 1e-3)

    out = fca.generate(ours, variables, TOKENS[:, :2], 4)
    with compilations() as names:
        fca.generate(ours, variables, TOKENS[:, :2], 4)
    assert not names
    logits = jax.jit(stock.apply)(variables, np.hstack([TOKENS[:, :2], out.tokens]))[:, 1:-1]
    close(out.logprobs, jax.nn.log_softmax(logits).max(-1), 1e-3)


def test_weights_that_qwix_has_quantised():
    provider = qwix.PtqProvider([qwix.QuantizationRule(module_path=".*", weight_qtype="int8")])
    stock, ours = (qwix.quantize_model(m, provider) for m in (Model(nn), Model(fca, decode=True)))
    variables = {"params": jax.jit(stock.init)(jax.random.key(0), TOKENS)["params"]}
    out = fca.generate(ours, variables, TOKENS[:, :2], 4)
    logits = jax.jit(stock.apply)(variables, np.hstack([TOKENS[:, :2], out.tokens]))[:, 1:-1]
    close(out.logprobs, jax.nn.log_softmax(logits).max(-1), 1e-3)


def test_an_nnx_layer_keeps_its_adapter():
    x = noise(2, 5, 16)
    plain = fca.nnx.MultiHeadAttention(2, 16, causal=True, decode=False, rngs=nnx.Rngs(0))
    layer = qwix.apply_lora_to_model(plain, lora(), x, rngs=nnx.Rngs(1))
    adapters = nnx.state(layer, nnx.LoRAParam)
    nnx.update(layer, jax.tree.map(lambda leaf: leaf + noise(*leaf.shape), adapters))
    expected = layer(x)
    assert abs(expected - plain(x)).max() > 0.1
    layer.init_cache((2, 8, 16))
    close(layer(x, decode=True), expected, 1e-3)

"""Qwix replaces `lax.dot_general` while a model runs. Our layers must follow, as Flax's do."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
import qwix
from flax import nnx, traverse_util

import flax_cached_attn as fca
from flax_cached_attn.core.quantized import dequantized, is_quantized
from tests.models.folders import CHECKPOINTS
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


def adapted(model, *inputs, **options):
    """The model with a LoRA on every projection, and random adapters by their paths."""
    model = qwix.apply_lora_to_model(model, lora(), **options)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)["params"]
    draw = np.random.default_rng(0)
    return model, {
        path: jax.numpy.asarray(0.2 * draw.standard_normal(leaf.shape, np.float32))
        for path, leaf in traverse_util.flatten_dict(shapes).items()
        if "_lora_" in path[-1]
    }


def beside(variables, adapters):
    flat = traverse_util.flatten_dict(variables["params"])
    return {"params": traverse_util.unflatten_dict(flat | adapters)}


def merged(variables, adapters):
    flat = traverse_util.flatten_dict(variables["params"])
    for *module, name in adapters:
        if name == "kernel_lora_a":
            down, up = adapters[*module, name], adapters[*module, "kernel_lora_b"]
            flat[*module, "kernel"] = flat[*module, "kernel"] + down @ up
    return {"params": traverse_util.unflatten_dict(flat)}


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_bundled_decoder_generates_scores_and_trains_as_with_merged_weights(name):
    plain, variables = fca.models.load(CHECKPOINTS / name)
    model, adapters = adapted(plain, TOKENS)
    assert {path[1] for path in adapters} - {"gate"} == {"qkv", "out", "up", "down"}

    def uncached(adapters, tokens=TOKENS):
        logits = plain.apply(merged(variables, adapters), tokens)[:, 1:-1]
        return jax.numpy.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 2:, None], -1).sum()

    def scored(adapters):
        scores = fca.score(model, beside(variables, adapters), TOKENS[:, :2], TOKENS[:, 2:])
        return scores.logprobs.sum()

    found, wanted = (jax.jit(jax.value_and_grad(f))(adapters) for f in (scored, uncached))
    jax.tree.map(lambda x, y: close(x, y, 1e-3), found, wanted)
    assert min(abs(gradient).max() for gradient in found[1].values()) > 1e-3
    out = fca.generate(model, beside(variables, adapters), TOKENS[:, :2], 4)
    whole = np.hstack([TOKENS[:, :2], out.tokens])
    close(out.logprobs.sum(), jax.jit(uncached)(adapters, whole), 1e-4)
    narrower = qwix.LoraProvider(module_path=".*/qkv", rank=2, alpha=2.0)
    for other in (plain, qwix.apply_lora_to_model(plain, narrower)):
        with pytest.raises(ValueError, match="does not apply it"):
            fca.generate(other, beside(variables, adapters), TOKENS[:, :2], 4)


@pytest.mark.slow
def test_adapters_train_over_8_bit_weights():
    plain = fca.models.load(CHECKPOINTS / "llama")[0]
    plain = plain.clone(config=dataclasses.replace(plain.config, mlp_features=256))
    small = fca.quantize(random_variables(plain, TOKENS), "int8")
    assert is_quantized(small["params"]["layer_0"]["up"]["kernel"])
    model, adapters = adapted(plain, TOKENS)

    def scored(adapters, variables):
        scores = fca.score(model, beside(variables, adapters), TOKENS[:, :2], TOKENS[:, 2:])
        return scores.logprobs.sum()

    found, wanted = (jax.value_and_grad(scored)(adapters, x) for x in (small, dequantized(small)))
    jax.tree.map(lambda x, y: close(x, y, 1e-3), found, wanted)


@pytest.mark.slow
def test_t5s_encoder_applies_its_adapters_or_says_how_to():
    plain, variables = fca.models.load(CHECKPOINTS.parent / "t5/gated")
    source = plain.prepare(variables, TOKENS.tolist())[1]["source"]
    model, adapters = adapted(plain, TOKENS, source, methods=("__call__", "encode"))
    results = []
    for pair in ((model, beside(variables, adapters)), (plain, merged(variables, adapters))):
        prompts, encoded = pair[0].prepare(pair[1], TOKENS.tolist())
        results.append(fca.score(*pair, prompts, TOKENS, row_kwargs=encoded).logprobs)
    close(*results, 1e-3)
    with pytest.raises(ValueError, match="'encode'"):
        adapted(plain, TOKENS, source)[0].prepare(beside(variables, adapters), TOKENS.tolist())

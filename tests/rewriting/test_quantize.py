"""8-bit weights are near the originals, and every function treats them as their values."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.core.quantized import Quantized, is_quantized
from tests.models.folders import CHECKPOINTS
from tests.toys import close, ids, noise, random_variables, rows


def expanded(tree):
    """The values that quantised weights stand for, by NumPy."""

    def expand(node):
        if not is_quantized(node):
            return node
        codes, row_scales, column_scales = map(np.asarray, jax.tree.leaves(node))
        return jnp.asarray(codes * row_scales * column_scales, node.original_dtype)

    return jax.tree.map(expand, tree, is_leaf=is_quantized)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@settings(max_examples=12)
@given(
    st.sampled_from([(96, 200), (700, 96), (2, 160, 4, 48)]),
    st.integers(0, 99),
    st.integers(-12, 12),
)
def test_every_row_and_column_is_accurate_however_their_sizes_differ(shape, seed, exponent):
    stack, (height, width) = (shape[0], (160, 192)) if len(shape) > 2 else (1, shape)
    sizes = np.exp(2 * noise(stack, height, 1, seed=seed) + 2 * noise(stack, 1, width, seed=100))
    weights = (noise(stack, height, width, seed=seed + 1) * sizes * 10.0**exponent).reshape(shape)
    error = np.asarray(expanded(fca.quantize({"w": weights}, "int8"))["w"]) - weights
    relative = error.reshape(sizes.shape) / sizes / 10.0**exponent
    assert max(np.sqrt((relative**2).mean(axis)).max() for axis in (1, 2)) < 0.02


@pytest.mark.parametrize("zeros", [np.s_[:0], np.s_[3], np.s_[:, 3], np.s_[5:, 9:]], ids=str)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e-4, "float32"), (1e-25, "float32"), (1e25, "float32"), (1e-4, "float16")],
)
def test_products_are_accurate_either_way_round_with_extreme_weights(size, dtype, zeros):
    weights = (noise(128, 128) * size).astype(dtype)
    weights[zeros] = 0
    x = noise(4, 128, seed=1).astype(dtype)
    with jax.default_matmul_precision("default"):
        products = fca.accelerate(lambda v, x: (x @ v["w"], x @ v["w"].T))
        found = jax.jit(products)(fca.quantize({"w": weights}, "int8"), x)
    for actual, matrix in zip(found, (weights, weights.T), strict=True):
        expected = x.astype(float) @ matrix.astype(float)
        error = np.asarray(actual, float) - expected
        assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "row_scales", "column_scales"),
    [
        ((576, 9, 64), (576, 1, 1), (1, 9, 64)),
        ((32, 128, 4096), (32, 128, 1), (1, 1, 4096)),
        ((30, 576, 1536), (30, 576, 1), (30, 1, 1536)),
        ((30, 576, 3, 64), (30, 576, 1, 1), (30, 1, 3, 64)),
        ((30, 9, 64, 576), (30, 9, 64, 1), (30, 1, 1, 576)),
        ((576, 2, 1536), (576, 1, 1), (1, 2, 1536)),
    ],
)
def test_usual_layers_are_seen_as_the_matrices_that_they_are(shape, row_scales, column_scales):
    weights = {"w": jax.ShapeDtypeStruct(shape, jnp.bfloat16)}
    found = jax.eval_shape(lambda w: fca.quantize(w, "int8"), weights)["w"]
    assert (found.row_scales.shape, found.column_scales.shape) == (row_scales, column_scales)


def test_only_large_matrices_among_the_parameters_change():
    large = noise(128, 256)
    params = {"kernel": large, "zeros": 0 * large, "scale": large, "small": large[:8]}
    params |= {"ids": large.astype(np.int32), "boxed": nn.Partitioned(large, ("a", "b"))}
    result = fca.quantize({"params": params, "tables": {"cos": large}}, "int8")
    changed = [name for name, x in nn.unbox(result["params"]).items() if is_quantized(x)]
    assert sorted(changed) == ["boxed", "kernel", "zeros"] and result["tables"]["cos"] is large
    assert not expanded(result)["params"]["zeros"].any()
    assert nbytes(result["params"]["kernel"]) < 0.55 * large.size * 2
    assert fca.quantize(result, "int8")["params"]["kernel"] is result["params"]["kernel"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="only format for weights is 'int8', got 'int4'"):
        fca.quantize({}, "int4")
    with pytest.raises(ValueError, match="only format"):
        fca.models.load(CHECKPOINTS / "llama", weights="fp8")
    with pytest.raises(TypeError, match="module's variables"):
        fca.quantize(nn.Dense(3), "int8")
    with pytest.raises(ValueError, match="'params/w' holds NaN"):
        fca.quantize({"params": {"w": np.full((64, 64), np.inf, np.float32)}}, "int8")


class Block(nn.Module):
    decode: bool

    @nn.compact
    def __call__(self, x, _):
        x += fca.MultiHeadAttention(4, causal=True, decode=self.decode, rope=fca.Rotary())(x) / 20
        return nn.LayerNorm()(x + nn.Dense(64)(x)), None


class Wide(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(70, 64)
        stack = nn.scan(Block, {"params": 0, "cache": 0}, split_rngs={"params": True}, length=2)
        return embed.attend(stack(self.decode)(embed(tokens) / 4, None)[0])


@pytest.fixture(scope="module")
def wide():
    variables = jax.tree.map(lambda x: x / 2, random_variables(Wide(), ids(1, 2)))
    return Wide(), variables, fca.quantize(variables, "int8")


@pytest.mark.slow
def test_generation_gives_what_an_uncached_pass_over_the_values_gives(wide):
    model, variables, small = wide
    assert nbytes(small) < 0.4 * nbytes(variables)
    prompts = [[1, 2, 3, 4], [5, 6]]
    result = fca.generate(model, small, prompts, 4)
    for i, (prompt, new) in enumerate(zip(prompts, rows(result), strict=True)):
        text = np.array([(prompt + new + [0, 0])[:8]])
        logits = jax.jit(Wide(False).apply)(expanded(small), text)[0, len(prompt) - 1 :][:4]
        assert logits.argmax(-1).tolist() == new
        close(result.logprobs[i], jax.nn.log_softmax(logits).max(-1), 1e-3)


@pytest.mark.slow
def test_the_other_functions_take_quantised_variables(wide):
    model, _, small = wide
    prompts = ids(2, 3)
    drafted = fca.generate(model, small, prompts, 5, draft=fca.Draft(model, small))
    text = np.hstack([prompts, drafted.tokens])
    logits = jax.jit(Wide(False).apply)(expanded(small), text)[:, 2:-1]
    assert rows(drafted) == logits.argmax(-1).tolist()
    scores = fca.score(model, small, prompts.tolist(), rows(drafted))
    close(scores.logprobs, jax.nn.log_softmax(logits).max(-1), 1e-3)
    fca.testing.assert_cache_consistent(model, small, ids(2, 6))


def test_a_direct_apply_says_what_to_do_and_that_works(wide):
    _, _, small = wide
    model, tokens = Wide(False), ids(2, 3)
    with pytest.raises(TypeError, match=r"fca\.accelerate"):
        model.apply(small, tokens)
    actual = jax.jit(fca.accelerate(model.apply))(small, tokens)
    close(actual, jax.jit(model.apply)(expanded(small), tokens), 1e-3)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_multiplies_by_the_codes_without_scaling_them(wide, platform):
    step = jax.jit(fca.accelerate(Wide(False).apply))
    text = step.trace(wide[2], ids(2, 3)).lower(lowering_platforms=(platform,)).as_text()
    scaled = [line for line in text.splitlines() if "stablehlo.multiply" in line]
    assert not [line for line in scaled if "64x64xf32" in line or "70x64xf32" in line]
    assert "64x64xi8" in text and "@fca_" not in text


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = fca.nnx.MultiHeadAttention(
            4, 64, causal=True, decode=False, rope=fca.Rotary(), rngs=rngs, keep_rngs=False
        )
        self.linear = nnx.Linear(64, 64, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.linear(x + 3 * self.attention(x)))


class NNXWide(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(70, 64, rngs=rngs)
        self.head = self.embed
        self.stack = nnx.vmap(NNXBlock)(rngs.split(2))

    def __call__(self, tokens):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head.attend(run(8 * self.embed(tokens), self.stack))


@pytest.mark.slow
def test_a_scanned_nnx_model_is_quantised_as_a_copy_and_takes_the_fast_path():
    model = NNXWide(nnx.Rngs(0))
    small = fca.quantize(model, "int8")
    assert isinstance(small.embed.embedding.get_value(), Quantized) and small.head is small.embed
    assert isinstance(model.embed.embedding.get_value(), jax.Array)
    graph, state = nnx.split(small)
    prompt = ids(2, 3)
    tokens = fca.generate(small, prompt, 4).tokens
    logits = nnx.jit(lambda m, x: m(x))(
        nnx.merge(graph, expanded(state)), np.hstack([prompt, tokens])
    )
    np.testing.assert_array_equal(tokens, logits[:, 2:-1].argmax(-1))
    with pytest.raises(TypeError, match=r"fca\.accelerate"):
        small(prompt)

    for weights in (state, nnx.state(model)):
        traced = jax.jit(lambda s: fca.generate(nnx.merge(graph, s), prompt, 4).tokens).trace(
            weights
        )
        found = [e for e in equations(traced.jaxpr) if e.primitive.name == "scan"]
        names = {e.primitive.name for e in equations(traced.jaxpr)}
        assert found and "dot_general" not in names
        # The keys are carried, and not scanned in and out.
        for scan in found:
            inner = [aval.shape for aval in scan.params["jaxpr"].out_avals if aval.ndim >= 4]
            assert inner and all(len(shape) == 5 for shape in inner)


@pytest.mark.slow
def test_loading_in_8_bits_is_quantising_what_was_loaded(monkeypatch):
    monkeypatch.setattr("flax_cached_attn.quantization._LEAST_SIZE", 64)
    monkeypatch.setattr("flax_cached_attn.quantization._LEAST_SIDE", 8)
    model, exact = fca.models.load(CHECKPOINTS / "llama", jnp.float32, backend="xla")
    loaded, small = fca.models.load(CHECKPOINTS / "llama", weights="int8")
    assert is_quantized(small["params"]["embedding"])
    assert is_quantized(small["params"]["layer_0"]["up"]["kernel"])
    jax.tree.map(close, expanded(small), expanded(fca.quantize(exact, "int8")))
    tokens = ids(2, 5)
    expected = jax.jit(model.apply)(expanded(small), tokens)
    close(jax.jit(fca.accelerate(loaded.apply))(small, tokens), expected, 1e-4)

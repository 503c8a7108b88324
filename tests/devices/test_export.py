"""Programs lower for accelerators with nothing that ties them to this host."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.decoding import sizes
from tests.layers.apis import Layer
from tests.toys import close, feed, ids, noise, rows, toy

MODEL, VARIABLES = toy(limit=None, windows=(None, 4), cache_dtype="int8")
SAMPLING = {"top_p": 0.9, "top_k": 5, "key": jax.random.key(0), "eos_id": 1}


def one_pass(variables, tokens, model=MODEL):
    return feed(model, variables, fca.init_cache(model, variables, tokens, max_length=2048), tokens)


PROGRAMS = {
    "prefill": (one_pass, 600),
    "decode": (one_pass, 1),
    "generate": (lambda v, tokens: fca.generate(MODEL, v, tokens, 300, **SAMPLING), 5),
    "draft": (
        lambda v, tokens: fca.generate(MODEL, v, tokens, 9, draft=fca.Draft(MODEL, v), **SAMPLING),
        5,
    ),
    "lookup": (lambda v, tokens: fca.generate(MODEL, v, tokens, 9, draft=fca.PromptLookup()), 5),
    "beams": (lambda v, tokens: fca.beam_search(MODEL, v, tokens, 9), 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_export_for_cuda_and_tpu(name, monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: True)
    monkeypatch.setattr(sizes, "cost_follows_length", lambda backend: False)
    program, time = PROGRAMS[name]
    exported = jax.export.export(
        jax.jit(lambda *args: jax.tree.leaves(program(*args))), platforms=("cuda", "tpu")
    )(VARIABLES, ids(2, time))
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\S*(callback|fca_)", text)
    assert ("stablehlo.while" in text) == (name != "decode")


@pytest.mark.slow
@pytest.mark.parametrize("time", [1, 600])
def test_pallas_lowers_for_tpu(time):
    program = jax.jit(lambda v, tokens: one_pass(v, tokens, MODEL.clone(backend="pallas")))
    exported = jax.export.export(program, platforms=("tpu",))(VARIABLES, ids(2, time))
    assert "tpu_custom_call" in exported.mlir_module()


@pytest.mark.slow
def test_an_exported_generation_runs():
    model, variables = toy()
    exported = jax.export.export(
        jax.jit(lambda tokens: fca.generate(model, variables, tokens, 8).tokens)
    )
    tokens = exported(ids(2, 5)).call(ids(2, 5))
    assert np.asarray(tokens).tolist() == rows(fca.generate(model, variables, ids(2, 5), 8))


def test_a_pass_exports_with_a_symbolic_batch():
    model, variables = toy(max_length=8)

    def prefill(tokens):
        return feed(
            model, variables, fca.init_cache(model, variables, tokens, max_length=8), tokens
        )[0]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5"), np.int32)
    close(jax.export.export(jax.jit(prefill))(shape).call(ids(3, 5)), prefill(ids(3, 5)))


def of_a_layer(api="linen", held=None, keywords=lambda x: {}, source=False, **fields):
    """A function of `[2, time, 8]` inputs. A cache first takes `held` tokens in each row."""
    layer = Layer.of(api, num_heads=2, decode=held is not None, **{"causal": not source} | fields)
    x, others = noise(2, 3, 8, seed=1), (noise(2, 5, 8, seed=2),) * source
    variables, before = layer.variables(x, *others), None
    if held is not None:
        empty = layer.empty(variables, x, *others, max_length=24)
        before = layer(variables, empty, x, *others, lengths=np.int32(held))[1]

    def function(new):
        output, cache = layer(variables, before, new, *others, **keywords(new))
        return output, jax.tree.leaves(cache)

    return function


def of_a_toy(wrap=lambda function: function, **fields):
    model, variables = toy(**fields)

    def function(x):
        tokens = x.argmax(-1)
        apply = wrap(lambda variables: model.apply(variables, tokens, mutable=["cache"]))
        if not model.decode:
            return apply(variables)
        return apply(variables | {"cache": fca.init_cache(model, variables, tokens, max_length=24)})

    return function


def of_positions(held, **keywords):
    layer = fca.Positions(held, limit=24)
    state = layer.init(jax.random.key(0), ids(2, 1))
    return lambda x: layer.apply(state, x, mutable=["cache"], **keywords)


def of_a_recurrence(api, **keywords):
    def step(state, x):
        return 0.5 * state + x, state

    def function(x):
        output, cache = Layer.of(api, "Recurrent")({}, None, step, jnp.ones((2, 8)), x, **keywords)
        return output, jax.tree.leaves(cache)

    return function


def with_a_cache_as_long_as_the_prompt(x):
    layer = fca.MultiHeadAttention(2, decode=True)
    return layer.apply(layer.init(jax.random.key(0), x), x, mutable=["cache"])


def differentiated(function):
    return jax.grad(lambda x: function(x)[0].sum())


def mapped(function):
    return lambda x: jax.vmap(function)(jnp.stack([x, -x]))


def scores(x):
    return {"bias": lambda distances: jnp.sin(distances)[None], "sinks": jnp.float32([1, -1])}


def padded(x):
    return {"lengths": jnp.stack([jnp.int32(x.shape[1]), jnp.int32(x.shape[1] // 2)])}


def masked(x):
    return {"mask": nn.make_attention_mask(x[..., 0] < 9, x[..., 0] < 1)}


def blocks(x):
    return {"block_ids": (x[..., 0] > 0).astype(int), "prefix_lengths": 1} | scores(x)


RING = {"window": 4, "rewind_slack": 2}
ROPE = {"rope": fca.Rotary()}
ONE = np.int32([1, 0])
QUICK = {
    "uncached": lambda: of_a_layer(keywords=lambda x: scores(x) | padded(x), **ROPE),
    "cached": lambda: of_a_layer(held=[3, 0], keywords=lambda x: masked(x) | padded(x), **ROPE),
    "int8 ring": lambda: of_a_layer("nnx", [3, 1], scores, cache_dtype="int8", **RING),
}
OTHERS = {
    "uncached window": lambda: of_a_layer("nnx", None, lambda x: scores(x) | masked(x), **RING),
    "uncached blocks": lambda: of_a_layer(keywords=blocks),
    "segments": lambda: of_a_layer(keywords=lambda x: {"segment_ids": x[..., 0] > 0}, **ROPE),
    "bidirectional": lambda: of_a_layer(causal=False, keywords=padded, **ROPE),
    "bidirectional bias": lambda: of_a_layer(causal=False, keywords=scores),
    "cached bias": lambda: of_a_layer(held=[3, 0], keywords=scores, cache_dtype="bfloat16"),
    "cached blocks": lambda: of_a_layer(held=[0, 0], keywords=blocks),
    "mask of slots": lambda: of_a_layer(held=[3, 0], keywords=lambda x: {"mask": noise(24) < 1}),
    "masked ring": lambda: of_a_layer("linen", [3, 2], lambda x: masked(x) | padded(x), **RING),
    "chunks": lambda: of_a_layer(held=[3, 2], chunk_size=4),
    "peek": lambda: of_a_layer(held=[3, 1], keywords=lambda x: {"mode": "peek"} | scores(x)),
    "peek at a ring": lambda: of_a_layer("nnx", [3, 1], lambda x: {"mode": "peek"}, **RING),
    "first call": lambda: of_a_layer(keywords=lambda x: {"mode": "prefill"}, max_length=24),
    "first call in NNX": lambda: of_a_layer("nnx", None, lambda x: {"mode": "prefill"}, **RING),
    "sized by the prompt": lambda: with_a_cache_as_long_as_the_prompt,
    "static_kv": lambda: of_a_layer(held=[3, 0], source=True, static_kv=True),
    "static_kv bias": lambda: of_a_layer("nnx", [3, 0], scores, source=True, static_kv=True),
    "constant lengths": lambda: of_a_layer(held=[3, 0], keywords=lambda x: {"lengths": ONE}),
    "uncached constant lengths": lambda: of_a_layer(keywords=lambda x: {"lengths": ONE}),
    "reference": lambda: of_a_layer(held=[3, 0], keywords=scores, backend="reference", **RING),
    "own attention_fn": lambda: of_a_layer(
        held=[3, 0], attention_fn=lambda q, k, v, mask: nn.dot_product_attention(q, k, v, mask=mask)
    ),
    "gradient": lambda: differentiated(of_a_layer(held=[3, 0], **RING)),
    "vmap": lambda: mapped(of_a_layer(held=[3, 0])),
    "counter": lambda: of_positions(True),
    "counter with lengths": lambda: of_positions(True, lengths=ONE),
    "no counter": lambda: of_positions(False, lengths=ONE),
    "positions": lambda: of_a_toy(),
    "uncached positions": lambda: of_a_toy(decode=False),
    "accelerated stack": lambda: of_a_toy(fca.accelerate, scanned=True, windows=(4, 4)),
    "recurrent": lambda: of_a_recurrence("linen", mode="prefill"),
    "recurrent in NNX": lambda: of_a_recurrence("nnx", mode="prefill", lengths=ONE),
    "uncached recurrent": lambda: of_a_recurrence("linen"),
}


@pytest.mark.parametrize("constraints", [(), pytest.param(("t <= 16",), marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_a_pass_exports_with_a_symbolic_length(name, constraints):
    function = jax.jit((QUICK | OTHERS)[name]())
    shape = jax.export.symbolic_shape("2, t, 8", constraints=constraints)
    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(
        jax.ShapeDtypeStruct(shape, np.float32)
    )
    for x in (noise(2, 1, 8), noise(2, 11, 8)):
        jax.tree.map(close, exported.call(x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["uncached", "uncached window", "int8 ring"])
def test_a_symbolic_batch_and_a_length_of_several_blocks(name):
    function = jax.jit((QUICK | OTHERS)[name]())
    shape = "batch, t, 8" if name == "uncached window" else "2, t, 8"
    exported = jax.export.export(function)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    )
    jax.tree.map(close, exported.call(noise(2, 300, 8)), function(noise(2, 300, 8)))


RESULTS = {
    "Generation": lambda *args: fca.generate(*args, 2, return_cache=True, top_logprobs=2),
    "Beams": lambda *args: fca.beam_search(*args, 2),
    "Scores": lambda *args: fca.score(*args, ids(1, 2), entropy=True),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_survives_serialization(name):
    model, variables = toy()
    function = jax.jit(lambda tokens: RESULTS[name](model, variables, tokens))
    tokens = ids(1, 3)
    restored = jax.export.deserialize(jax.export.export(function)(tokens).serialize())
    result = restored.call(tokens)
    assert type(result) is getattr(fca, name)
    jax.tree.map(close, result, function(tokens))

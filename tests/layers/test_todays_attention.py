"""Blocks, chunks, peeking, shared and latent keys, crossed with one another against NumPy."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.layers import oracle
from tests.layers.apis import Layer, both_apis
from tests.toys import close, noise, random_variables

TOTAL, WIDTH = 18, 6
BLOCKS = np.array([[0, 1, 1, 1, 0, 0, 2, 2, 3, 3, 3, 0, 0, 0, 1, 1, 0, 0], [4, 4] + [0] * 16])


def bias(distances):
    return jnp.sin(distances)[None] * jnp.arange(1.0, 5.0)[:, None]


def oracle_bias(distances):
    return np.sin(distances)[None] * np.arange(1.0, 5.0)[:, None, None]


class Pair(nn.Module):
    """One layer, and a second that reads its keys."""

    fields: tuple

    @nn.compact
    def __call__(self, query, key, value, **arguments):
        first, second = (fca.CachedAttention(**dict(self.fields)) for _ in range(2))
        return both(first, second, query, key, value, **arguments)


class NNXPair(nnx.Module):
    def __init__(self, fields):
        self.first, self.second = (fca.nnx.CachedAttention(**dict(fields)) for _ in range(2))

    def __call__(self, *arrays, **arguments):
        return both(self.first, self.second, *arrays, **arguments)


def both(first, second, query, key, value, biased=False, **arguments):
    terms = {"bias": bias} if biased else {}
    own, kv = first(
        query, key, None if first.value_dim else value, return_kv=True, **terms, **arguments
    )
    return own, second(-query, shared_kv=kv, **terms)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("mode", "biased"))
def call(api, fields, cache, *arrays, **arguments):
    if api == "linen":
        mutable = [] if arguments["mode"] == "peek" else ["cache"]
        outputs, state = Pair(fields).apply({"cache": cache}, *arrays, mutable=mutable, **arguments)
        return outputs, state.get("cache", cache)
    model = NNXPair(fields)
    nnx.update(model, cache)
    return model(*arrays, **arguments), nnx.state(model, nnx.Cache)


@pytest.mark.slow
@settings(max_examples=45)
@given(
    api=st.sampled_from(["linen", "nnx"]),
    fields=st.fixed_dictionaries(
        {"backend": st.sampled_from(["auto", "xla"])},
        optional={
            "window": st.just(4),
            "chunk_size": st.just(6),
            "value_dim": st.just(5),
            "cache_dtype": st.just("int8"),
            "rope": st.just(fca.Rotary()),
        },
    ),
    blocks=st.booleans(),
    biased=st.booleans(),
    data=st.data(),
)
def test_any_split_of_any_combination(api, fields, blocks, biased, data):
    if "value_dim" in fields:
        fields.pop("rope", None)
    arrays = [noise(2, TOTAL, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    ids = BLOCKS * blocks
    options = {name: fields.get(name) for name in ("window", "chunk_size", "value_dim")}
    options |= {"rope": "rope" in fields, "int8": "cache_dtype" in fields}
    options |= {"bias": oracle_bias} if biased else {}
    query, key, value = arrays
    expected = [
        [
            oracle.attention(s * query[r], key[r], value[r], block_ids=ids[r], **options)
            for r in (0, 1)
        ]
        for s in (1, -1)
    ]
    fields = (*fields.items(), ("decode", True), ("rewind_slack", 1))
    model = (Pair(fields), {}) if api == "linen" else (NNXPair(fields),)
    example = {"block_ids": ids} if blocks else {}
    cache = fca.init_cache(*model, *arrays, max_length=TOTAL, **example)
    assert sum("cache_index" in str(path) for path, _ in jax.tree.leaves_with_path(cache)) == 1

    done = np.zeros(2, int)
    for _ in range(6):
        whole = [
            [
                n
                for n in range(WIDTH + 1)
                if at + n <= TOTAL
                and (at + n in (0, TOTAL) or not row[at + n] == row[at + n - 1] > 0)
            ]
            for at, row in zip(done, ids, strict=True)
        ]
        lengths = np.array([data.draw(st.sampled_from(sizes[::-1])) for sizes in whole])
        columns = np.arange(2)[:, None], (done[:, None] + np.arange(WIDTH)).clip(0, TOTAL - 1)
        given = {"lengths": lengths, "biased": biased} | (
            {"block_ids": ids[columns]} if blocks else {}
        )
        for mode in ("peek", "prefill"):
            outputs, cache = call(
                api, fields, cache, *(x[columns] for x in arrays), mode=mode, **given
            )
            for output, wanted in zip(outputs, expected, strict=True):
                for row, (at, n) in enumerate(zip(done, lengths, strict=True)):
                    close(
                        output[row, :n], wanted[row][at : at + n], 3e-2 if options["int8"] else 1e-4
                    )
            done += lengths * (mode == "prefill")
            assert fca.cache_lengths(cache).tolist() == done.tolist()
    fca.check_cache(cache)


@pytest.mark.parametrize("fields", [{}, {"chunk_size": 6, "value_dim": 5}])
def test_an_uncached_pass_trains_through_shared_keys_and_blocks(fields):
    arrays = [noise(1, TOTAL, heads, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    model, weights = (
        Pair((*fields.items(), ("causal", True))),
        noise(TOTAL, 4, fields.get("value_dim", 8)),
    )

    def ours(key):
        shared = model.apply({}, arrays[0], key, arrays[2], block_ids=BLOCKS[:1])[1]
        return (shared[0] * weights).sum()

    def theirs(key):
        output = oracle.attention(
            -arrays[0][0], key[0], arrays[2][0], block_ids=BLOCKS[0], **fields
        )
        return (output * weights).sum()

    direction, key = noise(*arrays[1].shape, seed=7), arrays[1].astype(float)
    value, gradient = jax.jit(jax.value_and_grad(ours))(arrays[1])
    close(value, theirs(key), 1e-4)
    slope = (theirs(key + 1e-6 * direction) - theirs(key - 1e-6 * direction)) / 2e-6
    close((gradient * direction).sum(), slope, 1e-3)


@both_apis
def test_a_block_is_neither_continued_nor_rewound_into(api):
    layer, x = Layer.of(api, "CachedAttention", decode=True, max_length=9), noise(2, 3, 1, 4)
    _, cache = layer({}, None, x, x, x, block_ids=[[0, 1, 1], [1, 1, 0]])
    with pytest.raises(fca.CacheError, match="Row 0 ends in a block that this call continues"):
        layer({}, cache, x, x, x, block_ids=np.ones((2, 3), int))
    y, after = jax.jit(lambda c: layer({}, c, x, x, x, block_ids=np.ones((2, 3), int)))(cache)
    assert np.isnan(y).all((1, 2, 3)).tolist() == [True, False]
    with pytest.raises(fca.CacheError, match=r"Row 0 .* block in one call"):
        fca.check_cache(after)
    with pytest.raises(fca.CacheError, match=r"Row 1 cannot be rewound by 2 .* block"):
        fca.rewind(cache, [0, 2])
    with pytest.raises(fca.CacheError, match="Row 1 ends in a block"):
        layer({}, fca.rewind(cache, [0, 1]), x, x, x, block_ids=[[2, 2, 2], [1, 0, 0]])


@both_apis
def test_the_drop_in_layers_share_keys_and_take_chunks(api):
    layer, x = (
        Layer.of(api, num_heads=2, decode=True, chunk_size=3, rope=fca.Rotary()),
        noise(1, 5, 8),
    )
    variables = layer.variables(x)
    (y, kv), _ = layer(variables, layer.empty(variables, x, max_length=None), x, return_kv=True)
    close(y[0], oracle.multi_head(variables["params"], x[0], rope=True, chunk_size=3), 1e-4)
    shared, cache = layer(variables, None, -x, shared_kv=kv)
    close(
        shared[0],
        oracle.multi_head(variables["params"], -x[0], x[0], rope=True, chunk_size=3),
        1e-4,
    )
    assert not cache


def test_a_latent_cache_holds_each_number_once_and_survives_a_file(tmp_path):
    turned = fca.Rotary(pairing="adjacent", frequencies=[0] * 256 + [0.1] * 32)
    layer = fca.CachedAttention(decode=True, value_dim=512, rope=turned, max_length=4)
    query, key = noise(1, 2, 2, 576), noise(1, 2, 1, 576)
    y, state = layer.apply({}, query, key, block_ids=[[1, 1]], mutable=["cache"])
    assert y.shape == (1, 2, 2, 512)
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim > 1) == 4 * 576
    fca.save_cache(tmp_path / "cache", state["cache"])
    jax.tree.map(np.testing.assert_array_equal, fca.load_cache(tmp_path / "cache"), state["cache"])


def test_positions_and_recurrent_state_are_peeked_at_too():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, mode):
            sums = fca.Recurrent()(lambda s, x: (s + x, s + x), jnp.zeros(1), x, mode=mode)
            return fca.Positions()(x[..., None], mode=mode), sums

    _, state = Model().apply({}, jnp.ones((1, 3)), "prefill", mutable=["cache"])
    positions, sums = Model().apply(state, jnp.ones((1, 2)), "peek")
    assert (positions.tolist(), sums.tolist()) == ([[3, 4]], [[4, 5]])


X = noise(1, 2, 1, 4)


@pytest.mark.parametrize(
    ("fields", "arrays", "arguments", "message"),
    [
        ({}, 3, {"block_ids": [[1, 1]]}, "not causal"),
        ({"causal": True}, 3, {"block_ids": [1, 1]}, "one id for each token"),
        ({}, 3, {"mode": "peek"}, "was given none"),
        ({"value_dim": 2}, 3, {}, r"as `\(query, key\)`"),
        ({"value_dim": 2, "rope": fca.Rotary()}, 2, {}, "would rotate"),
        ({"static_kv": True}, 3, {"return_kv": True}, "are for self-attention"),
        ({"static_kv": True, "chunk_size": 2}, 3, {}, "is for self-attention"),
        ({}, 1, {"shared_kv": (X, X)}, "what `return_kv=True` gave"),
        ({}, 3, {"shared_kv": None}, "takes only a query"),
        ({"window": 1}, 1, {"shared_kv": None}, "needs the `window`"),
    ],
)
def test_what_cannot_be_done_is_named(fields, arrays, arguments, message):
    if arguments == {"shared_kv": None}:
        arguments = {"shared_kv": fca.CachedAttention().apply({}, X, X, X, return_kv=True)[1]}
    with pytest.raises((TypeError, ValueError), match=message):
        fca.CachedAttention(**fields).apply({}, *[X] * arrays, **arguments)


@pytest.mark.parametrize("how", ["eager", "jit", "remat"])
def test_a_cache_that_lacks_a_layer_is_refused_though_the_layer_could_make_its_own(how):
    class Two(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = nn.remat(fca.SelfAttention) if how == "remat" else fca.SelfAttention
            for name in "ab":
                x = layer(1, decode=True, max_length=8, name=name)(x)
            return x

    x = noise(1, 2, 4)
    variables = random_variables(Two(), x)
    apply = functools.partial(Two().apply, mutable=["cache"])
    apply = jax.jit(apply) if how == "jit" else apply
    y, state = apply(variables, x)
    assert np.isfinite(y).all()
    for kept in "ab":
        lacking = variables | {"cache": {kept: state["cache"][kept]}}
        if how == "jit":
            assert np.isnan(apply(lacking, x)[0]).all()
        else:
            with pytest.raises(fca.CacheError, match="nothing for this layer"):
                apply(lacking, x)

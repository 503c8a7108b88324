"""Bias, sinks, prefixes and segments, alone and combined, on both APIs, against a NumPy oracle."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.cache.operations import with_prefix_lengths
from tests.layers import oracle
from tests.layers.apis import Layer, both_apis
from tests.toys import close, noise

ROWS, TOTAL, FEATURES, HEADS = 3, 14, 16, 4
# A value for every distance, so that a wrong sign or offset shows.
TABLE, SINKS = noise(HEADS, 64, seed=1), noise(HEADS, seed=2)
FIELDS = {
    "ring": {"window": 3, "rewind_slack": 1},
    "int8": {"cache_dtype": jnp.int8},
    "rope": {"rope": fca.Rotary()},
    "softcap": {"logit_softcap": 2.0},
    "xla": {"backend": "xla"},
    # Dropout that drops nothing sends the call through Flax's own attention.
    "weights": {"dropout_rate": 1e-12},
}


def bias(distances, table=TABLE):
    return jnp.asarray(table)[:, jnp.clip(distances + 32, 0, 63)]


def expected_of(features, params, x, **options):
    options |= {name: name in features for name in ("rope", "int8")}
    return oracle.multi_head(
        params,
        x,
        window=3 if "ring" in features else None,
        softcap=2.0 if "softcap" in features else None,
        bias=(lambda distances: TABLE[:, distances + 32]) if "bias" in features else None,
        sinks=SINKS if "sinks" in features else None,
        **options,
    )


@functools.cache
def built(api, features, **fields):
    """The layer's weights, its jitted call with these features, and a maker of empty caches."""
    for name in features.split():
        fields |= FIELDS.get(name, {})
    layer = Layer.of(api, num_heads=HEADS, num_kv_heads=2, **fields)
    x = noise(ROWS, TOTAL, FEATURES)
    variables = Layer.of(api, num_heads=HEADS, num_kv_heads=2).variables(x)
    variables = jax.tree.map(lambda leaf: leaf / 2, variables)
    fixed = {name: v for name, v in {"bias": bias, "sinks": SINKS}.items() if name in features}

    @jax.jit
    def call(cache, x, **arguments):
        if "weights" in features:
            arguments |= layer.dropout_arguments()
        return layer(variables, cache, x, **fixed, **arguments)

    @functools.cache
    def empty(**arguments):
        return layer.empty(variables, x, max_length=TOTAL, deterministic=True, **arguments)

    return variables["params"], call, empty


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def counts(data, most):
    return np.int32([data.draw(st.integers(0, most)) for _ in range(ROWS)])


@pytest.mark.parametrize(
    ("api", "features"),
    [
        ("linen", "bias sinks prefix rope softcap int8"),
        ("nnx", "bias sinks prefix ring"),
        slow("nnx", "bias sinks prefix ring softcap weights"),
        slow("linen", "bias sinks prefix ring int8 weights"),
        slow("linen", "bias xla"),
        slow("nnx", "sinks"),
        slow("linen", "prefix"),
    ],
)
@settings(max_examples=10)
@given(data=st.data())
def test_any_split(api, features, data):
    params, call, empty = built(api, features, decode=True)
    x = noise(ROWS, TOTAL, FEATURES, seed=data.draw(st.integers(0, 9)))
    prefix = counts(data, 6 if "prefix" in features else 0)
    arguments = {"prefix_lengths": prefix} if "prefix" in features else {}
    cache = empty(**dict.fromkeys(arguments, 0))
    expected = [expected_of(features, params, x[row], prefix=prefix[row]) for row in range(ROWS)]

    done = np.zeros(ROWS, np.int32)
    for width in data.draw(st.lists(st.sampled_from([1, 6]), min_size=2, max_size=6)):
        lengths = np.minimum(counts(data, width), TOTAL - done)
        lengths = np.where(done + lengths < prefix, prefix * (prefix <= width), lengths)
        chunk = np.full((ROWS, width, FEATURES), np.nan, np.float32)
        for row, (first, n) in enumerate(zip(done, lengths, strict=True)):
            chunk[row, :n] = x[row, first : first + n]
        output, cache = call(cache, chunk, lengths=lengths, **arguments)
        # A key that lies on the edge between two int8 codes may be rounded either way.
        tolerance = 2e-3 if "int8" in features else 2e-5
        for row, (first, n) in enumerate(zip(done, lengths, strict=True)):
            close(np.asarray(output)[row, :n], expected[row][first : first + n], tolerance)
        done += lengths
    fca.check_cache(cache)


@pytest.mark.parametrize(
    ("api", "features", "causal"),
    [
        ("linen", "bias sinks rope softcap", False),
        ("nnx", "bias sinks rope ring", True),
        ("linen", "prefix", True),
        slow("nnx", "bias sinks softcap weights", False),
    ],
)
@settings(max_examples=10)
@given(data=st.data())
def test_each_segment_is_a_sequence_of_its_own(api, features, causal, data):
    params, call, _ = built(api, features, decode=False, causal=causal)
    x, lengths = noise(ROWS, TOTAL, FEATURES), counts(data, TOTAL)
    ends = np.random.default_rng(data.draw(st.integers(0, 99))).random((ROWS, TOTAL)) < 0.25
    runs, prefix = np.cumsum(ends, axis=1), counts(data, 4 if "prefix" in features else 0)
    arguments = {"prefix_lengths": prefix} if "prefix" in features else {}
    # An id that comes again is another sequence.
    output = np.asarray(call(None, x, lengths=lengths, segment_ids=runs % 2, **arguments)[0])
    for row, length in enumerate(lengths):
        for run in set(runs[row, :length]):
            at = np.flatnonzero(runs[row, :length] == run)
            expected = expected_of(features, params, x[row, at], causal=causal, prefix=prefix[row])
            close(output[row, at], expected, 2e-5)


@both_apis
def test_a_prefix_with_no_cache_and_the_gradients_of_bias_and_sinks(api):
    layer = Layer.of(api, "CachedAttention", causal=True, window=3)
    x, prefix = noise(2, 6, HEADS, 2), np.array([5, 0])

    def ours(table, sinks):
        options = {"bias": functools.partial(bias, table=table), "sinks": sinks}
        return jnp.sin(layer({}, None, x, x, x, prefix_lengths=prefix, **options)[0]).sum()

    def theirs(step):
        table, sinks = TABLE + step * directions[0], SINKS + step * directions[1]
        options = {"window": 3, "bias": lambda distances: table[:, distances + 32], "sinks": sinks}
        rows = [
            oracle.attention(r, r, r, prefix=n, **options) for r, n in zip(x, prefix, strict=True)
        ]
        return np.sin(rows).sum()

    directions = noise(HEADS, 64, seed=3).astype(float), noise(HEADS, seed=4).astype(float)
    value, gradients = jax.jit(jax.value_and_grad(ours, (0, 1)))(TABLE, SINKS)
    close(value, theirs(0))
    slope = sum(np.vdot(*pair) for pair in zip(gradients, directions, strict=True))
    close(slope, (theirs(1e-5) - theirs(-1e-5)) / 2e-5, 1e-4)


def test_a_prefix_arrives_in_one_call_and_is_not_rewound_into():
    _, call, empty = built("linen", "bias sinks prefix rope softcap int8", decode=True)
    x, prefix, cache = noise(ROWS, 6, FEATURES), np.int32([4, 4, 0]), empty(prefix_lengths=0)
    output, after = call(cache, x, lengths=np.int32([6, 3, 3]), prefix_lengths=prefix)
    assert np.isnan(np.asarray(output)[:, 0]).all(-1).tolist() == [False, True, False]
    with pytest.raises(fca.CacheError, match=r"Row 1 .* whole prefix"):
        fca.check_cache(after)
    with pytest.raises(fca.CacheError, match="prefix"):
        fca.rewind(after, [3, 0, 0])
    with pytest.raises(fca.CacheError, match="in one call"):
        call.__wrapped__(cache, x[:, :3], prefix_lengths=prefix)


def test_a_prefix_that_comes_with_the_cache_opens_a_causal_mask_but_not_its_padding():
    params, call, empty = built("linen", "", decode=True)
    x, prefix, shown = noise(ROWS, 6, FEATURES), [4, 0, 6], np.arange(6) != 2
    mask = nn.make_causal_mask(x[..., 0], dtype=bool) & shown[None, None, None]
    output, _ = call(with_prefix_lengths(empty(), prefix), x, mask=mask)
    for row, n in enumerate(prefix):
        expected = expected_of("", params, x[row], prefix=n, mask=shown)
        close(np.asarray(output)[row, shown], expected[shown], 2e-5)


@both_apis
def test_positions_start_again_with_each_segment(api):
    layer, tokens = Layer.of(api, "Positions", limit=3), np.zeros((2, 6), np.int32)
    segment_ids = np.array([[7, 7, 7, 2, 2, 7], [0, 1, 1, 1, 1, 1]])
    positions, _ = layer({}, None, tokens, segment_ids=segment_ids, lengths=[6, 4])
    assert positions.tolist() == [[0, 1, 2, 0, 1, 0], [0, 0, 1, 2, 2, 2]]
    with pytest.raises(fca.CacheOverflowError, match="Row 1 needs 5 positions"):
        layer({}, None, tokens, segment_ids=segment_ids)


@both_apis
@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"causal": True}, {"bias": np.zeros((2, 3, 3))}, "must be a function"),
        ({"causal": True}, {"bias": lambda d: d[:, None]}, r"must return \[heads, n\]"),
        ({}, {"sinks": np.zeros(3)}, "each of the 2 heads"),
        ({}, {"prefix_lengths": 2}, "causal=True"),
        ({"causal": True}, {"prefix_lengths": -1}, "cannot be negative"),
        ({"causal": True}, {"prefix_lengths": [1, 2]}, "one value per row"),
        ({}, {"segment_ids": np.zeros(3, int)}, "one id for each token"),
        ({}, {"segment_ids": np.zeros((1, 3))}, "must hold integers"),
        (
            {"decode": True, "max_length": 4},
            {"segment_ids": np.zeros((1, 3), int), "prefix_lengths": 2},
            "not both",
        ),
        ({"static_kv": True}, {"segment_ids": np.zeros((1, 3), int)}, "`static_kv`"),
        ({"static_kv": True, "window": 2}, {}, "`window` is for self-attention"),
    ],
)
def test_bad_arguments(api, fields, arguments, message):
    x = noise(1, 3, 2, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        Layer.of(api, "CachedAttention", **fields)({}, None, x, x, x, **arguments)

"""A direct call of a model: padding on the left, segments, masks, and layers that disagree."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.agents import LIMIT, PARAMS, Agent, Kind, agree, alone, history, part
from tests.layers.apis import Layer, both_apis
from tests.toys import close, noise, random_variables

KINDS = [
    Kind(recurrent=True),
    Kind(window=3, scanned=True, cache_dtype=jnp.int8),
    Kind("nnx", window=4, recurrent=True, scanned=True),
]
ROWS, WIDTH = 2, 6
# For each column: 1 continues a row, 2 starts an episode, and 0 and 3 are padding on either side.
columns = st.tuples(st.integers(0, WIDTH), st.lists(st.integers(1, 2), max_size=WIDTH)).map(
    lambda drawn: ([0] * drawn[0] + [1] + drawn[1] + [3] * WIDTH)[:WIDTH]
)


def empty(kind, rows=ROWS, max_length=20):
    return fca.init_cache(*kind.model(), history(rows, 1), max_length=max_length)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_padding_and_segments_equal_each_episode_alone(kind):
    start = empty(kind)
    call = jax.jit(lambda cache, x, mask: kind.apply(fca.with_attention_mask(cache, mask), x))

    @settings(max_examples=12)
    @given(st.lists(st.lists(columns, min_size=ROWS, max_size=ROWS), min_size=3, max_size=3))
    def check(calls):
        cache, episodes = start, [[[]] for _ in range(ROWS)]
        for seed, marks in enumerate(np.array(calls)):
            inputs = history(ROWS, WIDTH, seed=seed) | {"episode": (marks != 1).cumsum(1)}
            outputs, cache = jax.device_get(
                call(cache, inputs, mask := (marks == 1) | (marks == 2))
            )
            for row, column in np.argwhere(mask):
                episodes[row] += [[]] * int(marks[row, column] == 2)
                episodes[row][-1].append(part((inputs, outputs), row, column))
        for episode in filter(None, sum(episodes, [])):  # noqa: RUF017
            inputs, outputs = jax.tree.map(lambda *x: np.stack(x), *episode)
            del inputs["episode"]
            agree(outputs, alone(kind, inputs), kind)
        assert fca.cache_lengths(cache).tolist() == [len(row[-1]) for row in episodes]
        assert jax.tree.map(jnp.shape, cache) == jax.tree.map(jnp.shape, start)

    check()


def test_segments_may_hold_more_than_the_capacity_but_none_alone():
    kind, inputs = Kind(), history(2, 7)
    inputs["episode"] = np.array([[0, 0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 1, 2, 2]])
    outputs, cache = jax.jit(kind.apply)(empty(kind, max_length=3), inputs)
    assert np.isnan(outputs["value"]).any(1).tolist() == [False, True]
    for raises in (lambda: fca.check_cache(cache), lambda: kind.apply(empty(kind, 2, 3), inputs)):
        with pytest.raises(fca.CacheOverflowError, match="Row 1 needs a capacity of 4"):
            raises()


ALIBI = lambda distances: -jnp.abs(distances)[None] * jnp.array([[0.5], [0.1]])  # noqa: E731


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"chunk_size": 3}, {}),
        ({}, {"bias": ALIBI, "sinks": jnp.ones(2)}),
        ({"window": 3}, {"bias": ALIBI, "sow_weights": True}),
    ],
    ids=["chunks", "bias", "weights"],
)
def test_other_features_follow_segments(fields, arguments):
    layer = Layer.of("linen", num_heads=2, decode=True, causal=True, rope=fca.Rotary(), **fields)
    x, ids = noise(1, 11, 8), np.array([[0] * 6 + [1] * 4 + [1]])
    variables = layer.variables(x)
    cache, outputs = layer.empty(variables, x, max_length=8), []
    for columns in (slice(4), slice(4, 10), slice(10, 11)):
        y, cache = layer(variables, cache, x[:, columns], segment_ids=ids[:, columns], **arguments)
        outputs.append(y)
    expected = [
        layer(variables, None, p, mode="full", **arguments)[0] for p in (x[:, :6], x[:, 6:])
    ]
    close(jnp.hstack(outputs), jnp.hstack(expected))


class Everything(nn.Module):
    decode: bool = True

    @nn.compact
    def __call__(self, x, source, blocks, mask=None):
        fields = {"decode": self.decode, "causal": True, "rope": fca.Rotary()}
        y, kv = fca.MultiHeadAttention(2, **fields)(x, block_ids=blocks, mask=mask, return_kv=True)
        y += fca.MultiHeadAttention(2, **fields)(y, shared_kv=kv, mask=mask)
        y += fca.MultiHeadAttention(2, decode=self.decode, static_kv=True)(y, source, bias=ALIBI)
        return fca.Recurrent(self.decode).parallel(running_sum, jnp.zeros_like(y[:, 0]), y)


def running_sum(state, x, lengths):
    return state + x.sum(1), state[:, None] + x.cumsum(1)


def test_other_features_follow_padding_on_the_left():
    x, source, blocks = noise(2, 7, 8), noise(2, 3, 8), np.array([[0, 0, 0, 1, 1, 0, 0]] * 2)
    real = np.array([[0, 0, 1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0]], bool)
    variables = random_variables(Everything(), x, source, blocks)
    cache = fca.init_cache(Everything(), variables, x, source, blocks, max_length=8)
    given = np.where(real[..., None], x, np.nan), source, blocks, nn.make_attention_mask(real, real)
    cache = fca.with_attention_mask(cache, real)
    y, state = Everything().apply(variables | {"cache": cache}, *given, mutable=["cache"])
    fca.check_cache(state["cache"])
    for row, mask in enumerate(real):
        given = x[row, mask][None], source[row][None], blocks[row, mask][None]
        close(y[row, mask], Everything(False).apply(variables, *given)[0], 1e-4)


def test_a_recurrence_that_holds_tokens_outside_its_input_is_refused():
    x, layer = noise(1, 3, 2), fca.Recurrent(True)

    def gated(state, inputs, lengths):
        return running_sum(state, inputs * x, lengths)

    cache = layer.init({}, running_sum, x[:, 0], x, method="parallel")["cache"]
    variables = {"cache": fca.with_attention_mask(cache, [[0, 1, 1]])}
    with pytest.raises(ValueError, match="pass that array in `x`"):
        layer.apply(variables, gated, x[:, 0], x, method="parallel", mutable=["cache"])


def test_a_bad_attention_mask_is_named_or_flagged(tmp_path):
    kind, inputs = Kind(), history(2, 3)
    cache = empty(kind)
    for mask, words in [
        ([[1, 0, 1], [1, 1, 1]], "one run"),
        ([[0, -1e9, 0]] * 2, "one run"),
        ([1, 1, 1], "shape"),
    ]:
        with pytest.raises(ValueError, match=words):
            fca.with_attention_mask(cache, mask)
    with pytest.raises(ValueError, match="mask for 5 tokens"):
        kind.apply(masked := fca.with_attention_mask(cache, np.ones((2, 5))), inputs)
    for use in (
        lambda: fca.save_cache(tmp_path / "x", masked),
        lambda: fca.insert_rows(cache, [0, 1], masked),
    ):
        with pytest.raises(fca.CacheError, match="with_attention_mask"):
            use()
    call = jax.jit(lambda mask: kind.apply(fca.with_attention_mask(cache, mask), inputs))
    outputs, flagged = call(np.array([[1, 0, 1], [0, 1, 1]]))
    assert np.isnan(outputs["value"]).any(1).tolist() == [True, False]
    with pytest.raises(fca.CacheError, match="one run"):
        fca.check_cache(flagged)


@pytest.mark.parametrize("window", [None, 4])
def test_a_call_with_no_cache_and_no_size_names_both_ways_on(window):
    layer, x = fca.SelfAttention(2, decode=True, window=window), noise(1, 3, 8)
    variables = layer.init(jax.random.key(0), x)
    assert fca.cache_lengths(variables.pop("cache")).tolist() == [0]
    with pytest.raises(fca.CacheError, match=r"`prefill\(.*`init_cache`"):
        layer.apply(variables, x, mutable=["cache"])


@pytest.mark.parametrize(
    "kind", [Kind(recurrent=True, scanned=True), Kind("nnx", recurrent=True)], ids=str
)
def test_a_first_call_prefills_every_layer_if_attention_has_a_size(kind, monkeypatch):
    fields = kind.attention | {"max_length": 9}
    rows, expected = history(1, 5), alone(kind, part(history(1, 5), 0))
    monkeypatch.setattr(Kind, "attention", fields)
    _, cache = kind.apply({}, part(rows, slice(None), slice(4)))
    outputs, _ = kind.apply(cache, part(rows, slice(None), slice(4, 5)))
    agree(part(outputs, 0, 0), part(expected, 4))


class TestTokensThatAMaskHides:
    x = noise(2, 7, 8)
    real = np.array([[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1]], bool)

    def prefilled(self, api, under=jax.jit):
        layer = Layer.of(api, num_heads=2, decode=True, causal=True, rope=fca.Rotary())
        variables = layer.variables(self.x)
        call = under(lambda cache, x, mask: layer(variables, cache, x, mask=mask))
        cache = layer.empty(variables, self.x, max_length=9)
        for columns in (slice(2), slice(2, 4)):
            real = self.real[:, columns]
            _, cache = call(cache, self.x[:, columns], nn.make_attention_mask(real, real))
        keys = self.real[:, None, None]
        return call, cache, layer(variables, None, self.x, mask=keys, mode="full")[0]

    @both_apis
    def test_a_later_mask_of_the_calls_tokens_hides_those_at_the_start(self, api):
        call, cache, expected = self.prefilled(api)
        for t in (4, 5):
            y, cache = call(cache, self.x[:, t : t + 1], np.ones((2, 1, 1, 1)))
            close(y[0, 0], expected[0, t])
            assert np.isnan(y[1]).all()

    def test_a_mask_of_the_slots_hides_any(self):
        call, cache, expected = self.prefilled("linen")
        slots = np.pad(self.real, ((0, 0), (0, 2)))[:, None, None]
        y, cache = call(cache, self.x[:, 4:], slots)
        close(y, expected[:, 4:])
        fca.check_cache(cache)

    def test_a_call_with_no_mask_is_a_fault(self):
        call, cache, _ = self.prefilled("linen")
        y, missed = call(cache, self.x[:, 4:5], None)
        assert np.isnan(y).all()
        assert np.isnan(call(missed, self.x[:, 5:6], np.ones((2, 1, 1, 9)))[0]).all()
        eager, cache, _ = self.prefilled("linen", lambda f: f)
        for use in (lambda: eager(cache, self.x[:, 4:5], None), lambda: fca.check_cache(cache)):
            with pytest.raises(fca.CacheError, match="with_attention_mask"):
                use()

    def test_they_can_be_rewound(self):
        call, cache, expected = self.prefilled("linen")
        fca.check_cache(cache := fca.rewind(cache, [4, 1]))
        y, _ = call(cache, self.x[:, 3:4], None)
        assert np.isfinite(y).all() and fca.cache_lengths(cache).tolist() == [0, 3]
        call, cache, expected = self.prefilled("linen")
        y, _ = call(fca.rewind(cache, 1), self.x[:, 3:5], np.ones((2, 1, 2, 2)))
        close(y[0], expected[0, 3:5])


@pytest.mark.parametrize(
    "kind", [Kind(), Kind(scanned=True), Kind("nnx"), Kind("nnx", scanned=True)], ids=str
)
def test_positions_past_their_limit_reach_the_output(kind):
    call = jax.jit(kind.apply)
    cache = fca.with_lengths(empty(kind, max_length=LIMIT + 8), [LIMIT, 3])
    outputs, cache = call(call(cache, history(2, LIMIT))[1], history(2, 1))
    assert np.isnan(outputs["value"][:, 0]).tolist() == [True, False]
    with pytest.raises(fca.CacheOverflowError, match=f"Row 0 needs {LIMIT + 1} positions"):
        fca.check_cache(cache)


@pytest.mark.parametrize("kind", [Kind(), Kind(scanned=True), Kind("nnx")], ids=str)
def test_layers_that_disagree_reach_the_output(kind):
    _, cache = kind.apply(empty(kind), history(2, 3))
    name = "Positions_0" if kind.api == "linen" else "positions"
    cache[name] = fca.rewind(cache[name], [0, 1])
    outputs, _ = jax.jit(kind.apply)(cache, history(2, 1))
    assert np.isnan(outputs["value"][:, 0]).tolist() == [False, True]
    if not kind.scanned:
        with pytest.raises(fca.CacheError, match="Layers disagree"):
            kind.apply(cache, history(2, 1))


@both_apis
@pytest.mark.parametrize("name", ["lengths", "segment_ids"])
def test_an_argument_that_only_some_layers_get_is_refused(api, name):
    def body(positions, attention, x, value):
        return attention(*[x + positions(x[..., 0])[..., None, None]] * 3, **{name: value})

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, *args):
            return body(fca.Positions(True), fca.CachedAttention(True, max_length=8), *args)

    class NNX(nnx.Module):
        def __init__(self):
            self.positions = fca.nnx.Positions(True)
            self.attention = fca.nnx.CachedAttention(decode=True, max_length=8)

        def __call__(model, *args):  # The first parameter may have any name.
            return body(model.positions, model.attention, *args)

    call = lambda *x: Linen().apply({}, *x, mutable=["cache"]) if api == "linen" else NNX()(*x)  # noqa: E731
    with pytest.raises(fca.ModelContractError, match=f"is given `{name}`, unlike Positions"):
        jax.jit(call)(noise(1, 3, 1, 2), np.array([2] if name == "lengths" else [[0, 0, 1]]))


def test_a_step_through_a_layer_with_no_cache_is_refused():
    layers = [lambda x: x + fca.Positions()(x)[..., None], fca.SelfAttention(1, decode=True)]
    model = nn.Sequential(layers)
    variables = model.init(jax.random.key(0), noise(1, 4, 2))
    with pytest.raises(fca.ModelContractError, match="uses its cache, unlike Positions"):
        model.apply(variables, noise(1, 1, 2), mutable=["cache"])


def test_a_loop_within_one_call_is_no_disagreement():
    def several_calls(agent, rows):
        first = agent(part(rows, slice(None), slice(2)))
        return first, agent(part(rows, slice(None), slice(2, 4)))

    kind, rows = Kind(scanned=True), history(2, 4)
    variables = {"params": PARAMS, "cache": empty(kind)}
    call = jax.jit(lambda v: Agent(kind).apply(v, rows, method=several_calls, mutable=["cache"]))
    (_, second), _ = call(variables)
    agree(part(second, 1), part(alone(kind, part(rows, 1)), slice(2, 4)))


def test_an_nnx_layer_that_holds_a_cache_must_be_told_what_to_do():
    layer, x = fca.nnx.CachedAttention(causal=True), noise(1, 4, 2, 4)
    expected = layer(x, x, x)
    layer.init_cache((1, 8, 0))
    with pytest.raises(fca.CacheError, match="has not been told"):
        layer(x, x, x)
    close(layer(x, x, x, decode=False), expected)
    model = Kind("nnx").model()[0]
    nnx.update(model, empty(Kind("nnx")))
    model.positions.decode = False
    with pytest.raises(fca.ModelContractError, match="uses its cache, unlike Positions"):
        model(history(2, 2))


@both_apis
@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_flaxs(api, broadcast):
    fields = {"dropout_rate": 0.5, "broadcast_dropout": broadcast}
    layer, x = Layer.of(api, "CachedAttention", causal=True, **fields), noise(2, 5, 2, 4)
    key = jax.random.key(0) if api == "linen" else nnx.Rngs(jax.random.key(0)).dropout()
    mask = nn.make_causal_mask(x[..., 0, 0])
    expected = nn.dot_product_attention(x, x, x, mask=mask, dropout_rng=key, **fields)
    close(layer({}, None, x, x, x, **layer.dropout_arguments())[0], expected)
    close(
        layer({}, None, x, x, x, deterministic=True)[0],
        nn.dot_product_attention(x, x, x, mask=mask),
    )
    with pytest.raises(ValueError, match="deterministic"):
        layer({}, None, x, x, x)

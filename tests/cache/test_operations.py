import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

import flax_cached_attn as fca
from tests.toys import close, feed, ids, noise, random_variables, toy


def filled(lengths=(12, 3), **fields):
    model, variables = toy(**fields)
    tokens = ids(2, 12)
    cache = fca.init_cache(model, variables, tokens, max_length=16)
    return feed(model, variables, cache, tokens, np.array(lengths))[1]


def test_rewind_and_reset_move_no_keys():
    cache = filled()
    for changed in (fca.rewind(cache, [2, 0]), fca.reset(cache, [True, False])):
        layers = (c["Block_0"]["MultiHeadAttention_0"] for c in (cache, changed))
        assert len({id(layer["cached_key"]) for layer in layers}) == 1


@pytest.mark.parametrize(
    ("windows", "amounts", "message"),
    [((None,), [0, 4], "Row 1 .* holds 3"), ((3,), [6, 0], "Row 0 .* `rewind_slack`")],
)
def test_rewinding_too_far(windows, amounts, message):
    cache = filled(windows=windows)
    with pytest.raises(fca.CacheError, match=message):
        fca.rewind(cache, amounts)
    flagged = jax.jit(fca.rewind)(cache, np.array(amounts))
    with pytest.raises(fca.CacheError, match="was rewound"):
        fca.check_cache(flagged)
    logits, _ = feed(*toy(windows=windows), flagged, ids(2, 12), np.array([1, 1]))
    assert np.isnan(logits[:, 0, 0]).tolist() == [amount > 0 for amount in amounts]


def test_small_rewinds_of_a_ring_add_up():
    with pytest.raises(fca.CacheError, match="rewind_slack"):
        fca.rewind(fca.rewind(filled(windows=(3,)), [3, 0]), [3, 0])


def test_shrinking_below_the_content():
    with pytest.raises(fca.CacheOverflowError, match="capacity of 12"):
        fca.resize_cache(filled(), 8)
    with pytest.raises(fca.CacheOverflowError, match="capacity of 12"):
        fca.check_cache(jax.jit(fca.resize_cache, static_argnums=1)(filled(), 8))


def test_selecting_changes_the_batch_and_flags_rows_that_do_not_exist():
    assert fca.cache_lengths(fca.select_rows(filled(), [1, 0, -1])).tolist() == [3, 12, 3]
    with pytest.raises(IndexError, match="has 2 rows"):
        fca.select_rows(filled(), [2])
    with pytest.raises(fca.CacheError, match=r"Row 1 .* out of range"):
        fca.check_cache(jax.jit(fca.select_rows)(filled(), np.array([0, 2])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: fca.reset(cache, [0, 1]), "boolean mask"),
        (lambda cache: fca.select_rows(cache, [True, False]), "integers"),
        (lambda cache: fca.rewind(cache, -1), "negative"),
        (lambda cache: fca.with_lengths(cache, [1, 2, 3]), "one value per row"),
        (lambda cache: fca.insert_rows(cache, [0, 0], cache), "twice"),
        (lambda cache: fca.insert_rows(cache, [0, 1], filled(windows=(3,))), "does not fit"),
        (lambda cache: fca.cache_lengths({"params": {}, "cache": cache}), "all the variables"),
        (lambda cache: fca.cache_lengths({}), "no layers"),
        (lambda cache: jax.jit(fca.check_cache)(cache), "outside `jit`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(filled())


@pytest.mark.parametrize("name", ["steps", "cache_index"])
def test_a_foreign_leaf_is_named(name):
    with pytest.raises(fca.CacheError, match=f"'own/{name}'.*`Positions`"):
        fca.rewind(filled() | {"own": {name: jnp.zeros(2, jnp.int32)}}, 1)


def test_layers_that_disagree_are_found():
    cache = filled() | {"Positions_0": filled(lengths=(11, 3))["Positions_0"]}
    with pytest.raises(fca.CacheError, match="disagree"):
        fca.check_cache(cache)


def test_a_frozen_cache_stays_frozen():
    assert isinstance(fca.reset(FrozenDict(filled()), True), FrozenDict)


def test_a_policy_whose_rows_reset_at_episode_ends():
    policy = nn.Sequential(
        (fca.MultiHeadAttention(2, decode=True, window=4, rope=fca.Rotary()), nn.Dense(3))
    )
    observations, starts = noise(2, 30, 8), np.zeros((2, 30), bool)
    starts[0, [10, 20]] = starts[1, 20] = True
    variables = random_variables(policy, observations)

    def step(cache, inputs):
        observation, start = inputs
        action, cache = feed(policy, variables, fca.reset(cache, start), observation[:, None])
        return cache, action[:, 0]

    cache = fca.init_cache(policy, variables, observations, max_length=None)
    _, actions = jax.lax.scan(step, cache, (observations.swapaxes(0, 1), starts.T))
    whole = jax.jit(lambda x: policy.apply(variables, x, mode="full"))
    for row, first, stop in [(0, 0, 10), (0, 10, 20), (0, 20, 30), (1, 0, 20), (1, 20, 30)]:
        close(actions[first:stop, row], whole(observations[row, first:stop]))

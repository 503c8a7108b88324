"""Layers that share their counters in generation's loops."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.cache.packed import PackedCache
from tests.toys import VOCABULARY, ids, random_variables


def model_of(*options):
    layers = [fca.SelfAttention(2, decode=True, rope=fca.Rotary(), **o) for o in options]
    model = nn.Sequential([nn.Embed(VOCABULARY, 8), *layers, nn.Dense(VOCABULARY)])
    return model, random_variables(model, ids(1, 1))


@pytest.fixture(scope="module")
def generated():
    model, variables = model_of({}, {"window": 4}, {}, {"window": 4}, {"window": 5})
    out = fca.generate(model, variables, [[1, 2, 3, 4, 5, 6], [7]], 3, return_cache=True)
    return model, variables, out.cache


def test_only_layers_that_are_alike_share(generated):
    cache = generated[2]
    held = PackedCache.of(cache)
    # A linear layer has a marker and three counters, and a ring has one more.
    assert len(jax.tree.leaves(cache)) - len(held.arrays) == 4 + 5
    jax.tree.map(np.testing.assert_array_equal, held.cache, cache)


def test_a_returned_cache_can_be_donated(generated):
    model, variables, cache = generated
    cache = fca.generate(model, variables, [[1], [2]], 2, cache=cache, return_cache=True).cache
    rewound = jax.jit(fca.rewind, donate_argnums=0)(cache, 0)
    assert fca.cache_lengths(rewound).tolist() == [12, 7]


@pytest.mark.parametrize(
    "leaf, row, message", [("cache_fault", -2, "out of range"), ("cache_index", 3, "different")]
)
def test_what_is_wrong_in_one_layer_ends_its_row(generated, leaf, row, message):
    model, variables, cache = generated
    layer = cache["layers_3"]
    damaged = cache | {"layers_3": layer | {leaf: layer[leaf].at[1].set(row)}}

    @jax.jit
    def continued(cache):
        options = {"cache": cache, "max_length": 256, "return_cache": True}
        return fca.generate(model, variables, ids(2, 1), 2, **options)

    out = continued(damaged)
    assert out.finish_reason.tolist() == [fca.FinishReason.LENGTH, fca.FinishReason.NON_FINITE]
    with pytest.raises(fca.CacheError, match=f"Row 1 .*{message}"):
        fca.check_cache(out.cache)

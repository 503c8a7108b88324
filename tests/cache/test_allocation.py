"""Caches of models that are put together in unusual ways."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import flax_cached_attn as fca
from tests.toys import Block, Toy, close, greedy, ids, noise, random_variables, rows, toy

X = noise(2, 3, 8)


def capacities(cache):
    return {x.shape[1] for path, x in jax.tree.leaves_with_path(cache) if "cached_key" in str(path)}


class Outer(nn.Module):
    """Calls an inner model's `apply`, and keeps that model's cache within its own."""

    own_size: int | None = None

    @nn.compact
    def __call__(self, tokens):
        inner, variables = Toy(limit=None, parent=None), {"params": self.variables["params"]}
        if self.has_variable("cache", "inner"):
            variables["cache"] = self.get_variable("cache", "inner")
        elif self.own_size:
            variables["cache"] = fca.init_cache(inner, variables, tokens, max_length=self.own_size)
        logits, state = inner.apply(variables, tokens, mutable=["cache"])
        self.put_variable("cache", "inner", state["cache"])
        return logits


class Reversing(Toy):
    def apply(self, variables, tokens, **options):
        return super().apply(variables, self.vocabulary - 1 - tokens, **options)


@pytest.mark.slow
def test_a_model_that_applies_an_inner_one():
    inner, variables = toy(limit=None)
    assert capacities(fca.init_cache(Outer(), variables, ids(1, 2), max_length=64)) == {64}
    assert rows(fca.generate(Outer(), variables, [[3]], 4)) == [greedy(inner, variables, [3], 4)]
    with pytest.raises(fca.CacheError, match=r"max_length=64.*capacity of 8"):
        fca.init_cache(Outer(own_size=8), variables, ids(1, 2), max_length=64)


def test_a_model_that_overrides_apply():
    plain, variables = toy()
    assert capacities(fca.init_cache(Reversing(), variables, ids(1, 2), max_length=32)) == {32}
    expected = greedy(plain, variables, [12, 11, 10], 1)
    assert expected != greedy(plain, variables, [0, 1, 2], 1)
    assert rows(fca.generate(Reversing(), variables, [[0, 1, 2]], 1)) == [expected]


def test_an_apply_that_cannot_return_a_cache_is_refused():
    class Narrow(Toy):
        def apply(self, variables, tokens):
            return super().apply(variables, tokens)

    with pytest.raises(fca.ModelContractError, match="overrides `apply`"):
        fca.init_cache(Narrow(), toy()[1], ids(1, 2), max_length=8)


def test_a_scan_with_the_cache_on_another_axis_is_explained():
    def stack(axis):
        axes = {"variable_axes": {"params": 0, "cache": axis}, "split_rngs": {"params": True}}
        return nn.scan(Block, length=2, **axes)((("decode", True),))

    with pytest.raises(fca.CacheError, match="stacked on axis 0"):
        fca.init_cache(stack(1), random_variables(stack(0), X, None), X, None, max_length=4)


def test_a_mode_passes_through_remat_as_a_static_argument():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, mode):
            return fca.SelfAttention(2, causal=True, max_length=4)(x, mode=mode)

    layer, variables = nn.remat(Layer, static_argnums=(2,))(), random_variables(Layer(), X, "full")
    output, state = jax.jit(lambda: layer.apply(variables, X, "prefill", mutable=["cache"]))()
    close(output, jax.jit(lambda: Layer().apply(variables, X, "full"))())
    assert fca.cache_lengths(state["cache"]).tolist() == [3, 3]


def test_the_lengths_of_a_cache_that_vmap_returned():
    layer, x = fca.CachedAttention(decode=True, max_length=4), jnp.ones((1, 3, 1, 2))
    fill = jax.vmap(lambda n: layer.apply({}, x, x, x, lengths=n, mutable=["cache"])[1]["cache"])
    cache = jax.jit(fill)(jnp.array([3, 1]))
    with pytest.raises(fca.CacheError, match=r"jax\.vmap\(cache_lengths\)"):
        fca.cache_lengths(cache)
    assert jax.jit(fca.cache_lengths)(cache).tolist() == [-1]
    assert jax.vmap(fca.cache_lengths)(cache).tolist() == [[3], [1]]

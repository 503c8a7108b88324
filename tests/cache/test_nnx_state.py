"""The cache functions and files take `nnx.state(model, nnx.Cache)`, and dicts with int keys."""

import chex
import jax
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import close, ids, nnx_toy, toy, uncached

FIELDS = {"windows": (3, None)}
TOKENS = ids(2, 6)


def call(model, tokens):
    """On a copy, so that the program compiles once."""
    logits, cache = _call(*nnx.split(model), tokens)
    nnx.update(model, cache)
    return logits


@jax.jit(static_argnums=0)
def _call(graph, state, tokens):
    model = nnx.merge(graph, state, copy=True)
    return model(tokens), nnx.state(model, nnx.Cache)


def with_cache():
    model = nnx_toy(**FIELDS)
    nnx.update(model, fca.init_cache(model, TOKENS, max_length=12))
    return model


@pytest.mark.parametrize("plain", [False, True], ids=["state", "dict"])
def test_every_function_returns_what_update_accepts(plain, tmp_path):
    model = with_cache()

    def change(function, *args):
        state = nnx.state(model, nnx.Cache)
        state = nnx.to_pure_dict(state) if plain else state
        before = jax.tree.map(lambda leaf: leaf, state)
        changed = function(state, *args)
        assert jax.tree.structure(changed) == jax.tree.structure(state)
        chex.assert_trees_all_equal(state, before)
        nnx.update(model, changed)
        return changed

    change(fca.with_lengths, [6, 4])
    call(model, TOKENS)
    first = fca.select_rows(change(jax.jit(fca.rewind), 1), [0])
    change(fca.select_rows, [1, 1])
    change(fca.reset, [False, True])
    change(fca.insert_rows, [1], first)
    change(fca.resize_cache, 20)
    fca.save_cache(tmp_path / "cache", state := change(fca.resize_cache, 12))
    fca.check_cache(state)
    assert fca.cache_lengths(state).tolist() == [3, 5]

    nnx.update(model := with_cache(), fca.load_cache(tmp_path / "cache"))
    logits = call(model, TOKENS)
    for row, held in enumerate([TOKENS[1, :3], TOKENS[0, :5]]):
        close(logits[row], uncached(*toy(**FIELDS), [*held, *TOKENS[row]])[len(held) :])

"""A table that positions index limits them, and numbers find a branch in any table or matrix."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids

LOOKUPS = {
    "an index": (lambda table, at: table[at], 8),
    "an offset": (lambda table, at: jnp.take(table, at + 2, axis=0), 6),
    "every other": (lambda table, at: table[at // 2], 16),
    "from the first": (lambda table, at: table[at[:, :1] + jnp.arange(at.shape[1])[None]], 8),
    "clipped": (lambda table, at: table[jnp.minimum(at, 7)], None),
    "wrapped": (lambda table, at: table[at % 8], None),
}


class Model(nn.Module):
    case: str
    decode: bool = True

    @nn.compact
    def __call__(self, tokens):
        table = self.param("table", nn.initializers.normal(1.0), (8, 8))
        x = nn.Embed(VOCABULARY, 8)(tokens)
        x += LOOKUPS[self.case][0](table, fca.Positions(self.decode)(tokens))
        return nn.Dense(VOCABULARY)(x + fca.SelfAttention(2, decode=self.decode, causal=True)(x))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Model("an index", False).init)(jax.random.key(0), ids(1, 4))


@pytest.mark.parametrize("case", LOOKUPS)
def test_generation_may_reach_the_end_of_a_table_and_not_pass_it(case, variables):
    prompts, limit = ids(2, 3), LOOKUPS[case][1]
    out = fca.generate(Model(case), variables, prompts, (limit or 20) - 3)
    logits = Model(case, False).apply(variables, np.hstack([prompts, out.tokens]))
    close(out.logprobs, jax.nn.log_softmax(logits[:, 2:-1]).max(-1), 1e-4)
    if limit:
        with pytest.raises(fca.CacheOverflowError, match=rf"table .* has {limit}\."):
            fca.generate(Model(case), variables, prompts, limit - 1)


def test_in_a_loop_a_row_past_the_end_gives_nan_and_the_others_go_on(variables):
    model = Model("an index")
    _, cache = fca.prefill(model, variables, [[1] * 7, [1] * 3], max_length=32)
    for is_past in (False, True):
        logits, cache = fca.step(model, variables, jnp.array([2, 2]), cache=cache)
        assert np.isnan(logits).any(-1).tolist() == [is_past, False]
    with pytest.raises(fca.CacheError, match="Row 0 has more tokens than the table"):
        fca.check_cache(cache)
    with pytest.raises(fca.CacheOverflowError, match="8 positions"):
        fca.prefill(model, variables, [[1] * 9], max_length=32)


def test_a_branch_that_differs_for_one_id_of_many_is_found():
    class Rare(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(50_000, 4)(tokens)
            if tokens.shape[1] > 1:
                x = jnp.where((tokens == 31_415)[..., None], 1.0, x)
            return nn.Dense(50_000)(fca.SelfAttention(1, decode=True)(x))

    shapes = jax.eval_shape(Rare().init, jax.random.key(0), ids(1, 1))
    with pytest.raises(fca.ModelContractError, match="other results in a call of"):
        jax.eval_shape(lambda v: fca.generate(Rare(), v, ids(1, 3), 2), shapes)


def test_a_model_that_gives_nan_for_an_id_past_its_table_is_still_judged():
    class Guarded(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = jnp.where(
                (tokens < VOCABULARY)[..., None], nn.Embed(VOCABULARY, 4)(tokens), jnp.nan
            )
            x = x + x if tokens.shape[1] > 1 else 2 * x
            return nn.Dense(VOCABULARY)(fca.SelfAttention(1, decode=True)(x))

    variables = Guarded().init(jax.random.key(0), ids(1, 1))
    assert fca.generate(Guarded(), variables, ids(1, 3), 2).lengths.tolist() == [2]


def test_a_step_that_swaps_two_large_matrices_is_refused():
    class Swapped(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = fca.SelfAttention(1, decode=True)(nn.Embed(VOCABULARY, 64)(tokens))
            gate, up = nn.Dense(2048, use_bias=False)(x), nn.Dense(2048, use_bias=False)(x)
            return nn.silu(gate) * up if tokens.shape[1] > 1 else nn.silu(up) * gate

    shapes = jax.eval_shape(Swapped().init, jax.random.key(0), ids(1, 1))
    with pytest.raises(fca.ModelContractError, match="other results in a call of"):
        jax.eval_shape(lambda v: fca.generate(Swapped(), v, ids(1, 3), 2), shapes)

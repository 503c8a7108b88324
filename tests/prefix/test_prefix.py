import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from flax_cached_attn.prefix import index as prefix_index
from flax_cached_attn.prefix import store as prefix
from tests.toys import close, constant, ids, rows, toy

LONG = ids(150).tolist()


def through(store, pair, prompts, new=2):
    """What was reused, once the result is seen to be a cold run's."""
    warm, cold = (
        fca.generate(*pair, prompts, new, prefix_cache=store),
        fca.generate(*pair, prompts, new),
    )
    assert rows(warm) == rows(cold)
    close(warm.logprobs, cold.logprobs, 1e-2 if pair[0].cache_dtype else 1e-5)
    return warm.reused.tolist()


def test_the_same_prompts_twice():
    store, prompts = fca.PrefixCache(2**20), [[4], [1, 2, 3]]
    assert [through(store, toy(), prompts) for _ in range(2)] == [[0, 0], [0, 2]]


@pytest.mark.parametrize(
    "fields", [{"kv_heads": 1}, {"windows": (None, None), "scanned": True, "cache_dtype": "int8"}]
)
@settings(max_examples=10)
@given(st.lists(st.integers(0, 150), min_size=2, max_size=2))
def test_each_row_reuses_the_part_that_it_shares(fields, shared):
    store, pair = fca.PrefixCache(2**20), toy(limit=None, **fields)
    fca.generate(*pair, [LONG, LONG], 0, prefix_cache=store)
    prompts = [LONG[:n] + [([*LONG, 0][n] + 1) % 13] * (160 - n) for n in shared]
    warm = fca.generate(*pair, prompts, 2, prefix_cache=store)
    assert warm.reused.tolist() == shared
    close(
        warm.logprobs,
        fca.generate(*pair, prompts, 2).logprobs,
        1e-2 if pair[0].cache_dtype else 1e-5,
    )


def test_the_answer_is_kept_for_the_next_turn():
    store = fca.PrefixCache(2**20)
    answers = rows(fca.generate(*toy(), [[1, 2], [3]], 8, prefix_cache=store))
    assert through(store, toy(), [[1, 2, *answers[0], 5], [3, *answers[1], 5]]) == [9, 8]


def test_a_ring_serves_only_what_it_still_holds():
    store, pair = fca.PrefixCache(2**20), toy(windows=(3, None))
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]
    through(store, pair, [prompt, prompt])
    assert through(store, pair, [[*prompt[:9], 0], [*prompt[:4], 0]]) == [9, 0]


def test_other_weights_or_another_model_get_nothing():
    store, prompts, (model, variables) = fca.PrefixCache(2**20), [[1, 2, 3]] * 2, toy()
    through(store, toy(), prompts)
    assert through(store, toy(1), prompts) == [0, 0]
    assert through(store, (model.clone(windows=(2,)), toy(1)[1]), prompts) == [0, 0]
    mutable = jax.tree.map(np.array, variables)
    assert [through(store, (model, mutable), prompts) for _ in range(2)] == [[0, 0], [2, 2]]
    mutable["params"]["Embed_0"]["embedding"] += 1
    assert through(store, (model, mutable), prompts) == [0, 0]


def test_the_least_recently_used_leaves_first():
    page = 64 * 2 * 2 * 4 * 4
    store = fca.PrefixCache(2 * page)

    def reused(token):
        return through(store, toy(), [[token] * 3] * 2)[0]

    assert [reused(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 2, 0, 2, 0]
    assert store.nbytes == 2 * page
    assert through(small := fca.PrefixCache(page - 1), toy(), [[1, 2]] * 2) == [0, 0]
    assert small.nbytes == 0


def test_a_prompt_with_infinite_keys_leaves_nothing_behind():
    model, variables = toy(windows=(3, None))
    table = variables["params"]["Embed_0"]["embedding"].at[12].set(jnp.inf)
    pair = model, {"params": variables["params"] | {"Embed_0": {"embedding": table}}}
    store = fca.PrefixCache(2**20)
    out = fca.generate(*pair, [[1, 2, 3, 4, 12, 5], [6, 7]], 1, prefix_cache=store)
    assert out.finish_reason.tolist() == [fca.FinishReason.NON_FINITE, fca.FinishReason.LENGTH]
    assert through(store, pair, [[1, 2, 3, 4, 5], [6, 7, 8]], new=1) == [0, 2]


def test_a_lookup_compares_few_of_many_entries(monkeypatch):
    pair, store = constant(np.zeros(16)), fca.PrefixCache(2**26)
    prompts = [[1, 1, n // 256, n // 16 % 16, n % 16, 2] for n in range(2048)]
    for first in range(0, 2048, 32):
        fca.generate(*pair, prompts[first : first + 32], 1, prefix_cache=store)
    compared, common_length = [], prefix_index.common_length
    for module in (prefix, prefix_index):
        monkeypatch.setattr(
            module, "common_length", lambda *keys: compared.append(1) or common_length(*keys)
        )
    out = fca.generate(*pair, [[*p[:5], 3] for p in prompts[::64]], 1, prefix_cache=store)
    assert out.reused.tolist() == [5] * 32 and 32 <= len(compared) < 32 * 16


KEYS = st.lists(st.sampled_from(b"ab"), max_size=6).map(bytes)


@given(st.lists(KEYS, max_size=20), KEYS)
def test_the_index_equals_a_search_of_every_key(keys, query):
    index = prefix_index.PrefixIndex()
    for number, key in enumerate(keys):
        index.add(key, number)
    for number in range(0, len(keys), 3):
        index.remove(keys[number], number)
    kept = [number for number in range(len(keys)) if number % 3]

    def longest(numbers):
        sizes = range(len(query) + 1)
        return max((s for n in numbers for s in sizes if keys[n].startswith(query[:s])), default=0)

    assert longest(index.neighbors(query)) == longest(kept)
    assert sorted(index.prefixes_of(query)) == [n for n in kept if query.startswith(keys[n])]


def test_it_is_refused_under_jit():
    store = fca.PrefixCache(2**20)
    with pytest.raises(TypeError, match="under `jit`"):
        jax.jit(lambda: fca.generate(*toy(), [[1]], 1, prefix_cache=store))()

"""Static keys, recurrent state and bidirectional prefixes in files, beams and the prefix cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from flax_cached_attn.cache.packed import PackedCache
from tests.cache import hybrid
from tests.cache.hybrid import VARIABLES, Hybrid
from tests.toys import close, ids, rows

FIXTURE = Path(__file__).parent.parent / "data/cache_v2.safetensors"
TOKENS = (np.arange(2 * 14) ** 2 % 13).reshape(2, 14)
SOURCE = hybrid.sources(0, 1)


def started(model):
    """Two rows of 5 and 3 tokens, the first with a prefix of 4."""
    cache = hybrid.empty(model, 2, prefix=True)
    return hybrid.feed(model, cache, TOKENS[:, :7], np.array([5, 3]), SOURCE, np.array([4, 0]))[1]


def version_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["version"]


def test_a_version_2_file_continues():
    """It was saved from `{"models": {0: started(Hybrid())}}`, and must never be made again."""
    cache = fca.load_cache(FIXTURE)["models"][0]
    new, none = TOKENS[:, 7:], np.zeros(2, int)
    logits, _ = hybrid.feed(Hybrid(), cache, new, np.array([7, 7]), 0 * SOURCE, none)
    for row, (held, prefix) in enumerate([(5, 4), (3, 0)]):
        expected = hybrid.oracle(Hybrid(), [*TOKENS[row, :held], *new[row]], SOURCE[row], prefix)
        close(logits[row], expected[held:], 1e-4)


def test_a_file_has_the_oldest_version_that_can_hold_it(tmp_path):
    path, old = tmp_path / "cache", fca.load_cache(FIXTURE.with_name("cache_v1.safetensors"))
    new = fca.load_cache(FIXTURE)["models"][0]["stack"]
    caches = [old, {"0": old, "%#0": old}, {0: old}, *({name: new[name]} for name in new)]
    for cache, version in zip(caches, "112222", strict=True):
        fca.save_cache(path, cache)
        assert version_of(path) == version
        chex.assert_trees_all_equal(fca.load_cache(path), cache, strict=True)
        assert len(safetensors.numpy.load_file(path)) == len(jax.tree.leaves(cache))


def test_version_2_needs_the_checksum_of_its_header(tmp_path):
    (path := tmp_path / "cache").write_bytes(FIXTURE.read_bytes().replace(b"header_", b"Header_"))
    with pytest.raises(fca.CacheError, match="header is damaged"):
        fca.load_cache(path)


def test_state_of_any_plain_type_is_saved_and_a_random_key_is_refused(tmp_path):
    path, entry = tmp_path / "cache", fca.load_cache(FIXTURE)["models"][0]["stack"]["Recurrent_0"]
    for dtype in ("complex64", "uint8", "int16", "uint32"):
        cache = entry | {"state_0": np.arange(4).reshape(2, 2).astype(dtype)}
        fca.save_cache(path, cache)
        chex.assert_trees_all_equal(fca.load_cache(path), jax.device_put(cache), strict=True)
    with pytest.raises(fca.CacheError, match=r"Cannot save 'state_0'.*key"):
        fca.save_cache(path, entry | {"state_0": jax.random.split(jax.random.key(0), (2, 2))})


def test_a_refused_rewind_names_its_cause():
    cache = fca.load_cache(FIXTURE)["models"][0]["stack"]
    for rewind in (lambda c: fca.rewind(c, [0, 1]), jax.jit(lambda c: fca.rewind(c, 1))):
        with pytest.raises(fca.CacheError, match=r"Recurrent_0.*recurrent state"):
            rewind(cache)
    del cache["Recurrent_0"]
    with pytest.raises(fca.CacheError, match=r"Row 0 .* first 4 of 5 end with a prefix"):
        fca.rewind(cache, 2)
    assert fca.cache_lengths(fca.rewind(cache, [1, 2])).tolist() == [4, 1]


def test_an_inserted_row_brings_its_prefix_to_a_cache_that_had_none():
    attention = fca.load_cache(FIXTURE)["models"][0]["stack"]["CachedAttention_0"]
    plain = {name: leaf for name, leaf in attention.items() if name != "prefix_lengths"}
    joined = fca.insert_rows(plain, [1, 0], attention)
    assert joined["prefix_lengths"].tolist() == [[0, 4]] * 2
    assert not fca.insert_rows(joined, [1, 0], plain)["prefix_lengths"].any()


@pytest.mark.slow
def test_recurrent_state_follows_its_beam():
    prompts = [[1, 2, 3], [4]]
    out = fca.beam_search(Hybrid(), VARIABLES, prompts, 6, row_kwargs={"source": SOURCE})
    for prompt, source, beams, scores in zip(prompts, SOURCE, out.tokens, out.scores, strict=True):
        expected = [hybrid.logprobs(Hybrid(), prompt, b.tolist(), source).mean() for b in beams]
        close(scores, expected, 1e-4)


def through(store, model, prompts, prefixes=None, source=SOURCE, by="row_kwargs"):
    """What was reused and the answers, once their log-probabilities are seen to be right."""
    options = {"row_kwargs": {"source": source}, "prefix_cache": store}
    if prefixes and by == "row_kwargs":
        options[by]["prefix"] = np.array(prefixes)
    elif prefixes:
        options[by] = prefixes
    out = fca.generate(model, VARIABLES, prompts, 3, **options)
    for row, answer in enumerate(rows(out)):
        prefix = prefixes[row] if prefixes else 0
        expected = hybrid.logprobs(model, prompts[row], answer, source[row], prefix)
        close(out.logprobs[row], expected, 1e-4)
    return out.reused.tolist(), rows(out)


def test_recurrent_state_is_reused_only_where_a_snapshot_was_taken():
    store, model, (first, second) = fca.PrefixCache(2**20), Hybrid(), TOKENS[:, :6].tolist()
    reused, answers = through(store, model, [first, second])
    assert reused == [0, 0]
    other = (answers[1][0] + 1) % 13
    assert through(store, model, [[*first, *answers[0], 1], [*second, other, 2]])[0] == [8, 6]
    assert through(store, model, [[*first[:5], 0, 0], [*second, 3]], source=SOURCE)[0] == [0, 6]
    assert through(store, model, [[*first, 3], [*second, 3]], source=SOURCE[::-1])[0] == [0, 0]


@pytest.mark.parametrize(
    "by", [pytest.param("row_kwargs", marks=pytest.mark.slow), "prefix_lengths"]
)
def test_a_bidirectional_prefix_is_reused_whole_or_not_at_all(by):
    store, model, long = fca.PrefixCache(2**20), Hybrid(recurrent=False), ids(80).tolist()

    def changed(at):
        return [*long[:at], (long[at] + 1) % 13, *long[at + 1 :]]

    def reused(prompts, prefixes):
        return through(store, model, prompts, prefixes, SOURCE[[0, 0]], by)[0]

    assert reused([long, long], [70, 70]) == [0, 0]
    # The first shares a whole page of tokens with `long`, and none of that page's keys.
    assert reused([changed(69), changed(70)], [70, 70]) == [0, 70]
    assert reused([changed(69), long], [70, 71]) == [79, 0]
    assert reused([long, long[:70]], [0, 70]) == [0, 0]


class Illustrated(nn.Module):
    @nn.compact
    def __call__(self, tokens, image):
        x = self.get_variable("params", "embedding")[tokens] + image
        x = fca.CachedAttention(decode=True)(*[x[:, :, None]] * 3)[:, :, 0]
        return x @ self.get_variable("params", "head")


def test_a_prompt_is_reused_only_with_the_same_prompt_kwargs():
    store, first = fca.PrefixCache(2**20), TOKENS[0, :4].tolist()

    def run(prompt, image_at):
        image = np.zeros((1, len(prompt), hybrid.FEATURES), np.float32)
        image[0, image_at] = 1
        arguments, options = (
            (Illustrated(), VARIABLES, [prompt], 3),
            {"prompt_kwargs": {"image": image}},
        )
        warm = fca.generate(*arguments, **options, prefix_cache=store, check_model=False)
        close(warm.logprobs, fca.generate(*arguments, **options, check_model=False).logprobs)
        return warm

    second = [*first, *rows(run(first, [1]))[0], 5]
    assert [run(second, at).reused.item() for at in ([1], [2], [1, 5])] == [6, 0, 0]


def test_a_row_with_nan_in_its_state_is_not_stored():
    store = fca.PrefixCache(2**20)
    cache = fca.load_cache(FIXTURE)["models"][0]["stack"]["Recurrent_0"]
    cache["state_1"] = cache["state_1"].at[1, 0, 0].set(jnp.nan).at[0, 1].set(-jnp.inf)
    context = fca.prefix.store.Context(bytes(32), (), "auto")
    prompts = [TOKENS[0, :6], TOKENS[1, :4]]
    store._store(cache, [context, context], [prompt[:-1] for prompt in prompts])
    empty = PackedCache.of_agreeing(fca.reset(cache, True))
    assert store._restore(lambda: empty, [context] * 2, prompts, 0)[1].tolist() == [0, 3]


@pytest.mark.slow
def test_on_a_mesh():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.cache.on_a_mesh"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)

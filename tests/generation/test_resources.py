"""Generation within bounds of capacity, memory and time, and under JAX's stricter settings."""

import functools
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.decoding import beams, caches, loop, prefill, sizes
from flax_cached_attn.decoding.inspection import inspect_model
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.generation import pacing
from flax_cached_attn.model.protocol import adapt
from tests.toys import Constant, compilations, constant, greedy, ids, rows, toy

COUNTING = constant(np.roll(np.eye(7), 1, axis=1))


@pytest.mark.slow
def test_max_length_keeps_the_capacity_of_a_scanned_chat_and_flags_an_overflow():
    model, variables = toy(limit=None)
    empty = fca.init_cache(model, variables, ids(2, 1), max_length=16)

    def turn(cache, prompts):
        options = {"cache": cache, "return_cache": True, "prompt_lengths": np.array([1, 3])}
        out = fca.generate(model, variables, prompts, 4, max_length=16, **options)
        return out.cache, (out.tokens, out.finish_reason)

    prompts = ids(3, 2, 3)
    cache, (tokens, finish) = jax.lax.scan(turn, empty, prompts)
    history = []
    for prompt, answer in zip(prompts[:, 0, :1].tolist(), tokens[:, 0].tolist(), strict=True):
        assert answer == greedy(model, variables, history + prompt, 4)
        history += prompt + answer
    assert np.argwhere(finish == fca.FinishReason.NON_FINITE).tolist() == [[2, 1]]
    with pytest.raises(fca.CacheOverflowError, match="Row 1"):
        fca.check_cache(cache)


def test_without_it_a_traced_cache_grows_and_a_warning_names_the_option():
    empty = fca.init_cache(*COUNTING, ids(1, 1), max_length=256)

    def turn(cache):
        return fca.generate(*COUNTING, [[1]], 6, cache=cache, return_cache=True).cache

    with pytest.warns(UserWarning, match="max_length=256"):
        grown = jax.eval_shape(turn, empty)
    assert grown["CachedAttention_0"]["cached_key"].shape[1] == 512


@pytest.mark.slow
def test_top_k_without_jit():
    with jax.disable_jit():
        out = fca.generate(*COUNTING, [[1]], 1, key=jax.random.key(0), top_k=1, check_model=False)
    assert rows(out) == [[2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.1, "min_p": 0.1},
        {"draft": fca.PromptLookup(2)},
        {"draft": fca.Draft(*COUNTING, 2)},
    ],
    ids=["top_p", "lookup", "draft"],
)
def test_under_strict_dtype_promotion(options):
    with jax.numpy_dtype_promotion("strict"):
        out = fca.generate(*COUNTING, [[1]], 3, key=jax.random.key(0), top_k=1, **options)
    assert rows(out) == [[2, 3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "prompt", "function"),
    [
        (loop, "decode", 1, fca.generate),
        (beams, "search_on", 1, functools.partial(fca.beam_search, num_beams=1)),
        (prefill, "prefill", 8000, functools.partial(fca.generate, check_model=False)),
    ],
    ids=["decode", "beams", "prefill"],
)
def test_ctrl_c_finds_most_of_the_work_not_yet_begun(module, name, prompt, function, monkeypatch):
    program, fed = getattr(module, name), []

    def interrupted(*args):
        results = jax.tree.leaves(
            program(*args), is_leaf=lambda x: isinstance(x, PackedCache | dict)
        )
        leaves = jax.tree.leaves_with_path([getattr(x, "cache", x) for x in results])
        fed.extend(int(leaf[0]) for path, leaf in leaves if "cache_index" in str(path))
        signal.raise_signal(signal.SIGINT)

    interrupted.compile_ahead = lambda *args: None
    monkeypatch.setattr(module, name, interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            function(*COUNTING, [[1] * prompt], 100)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < fed[0] < (prompt + 100) / 3


def test_a_run_is_sized_by_the_time_that_the_last_one_took(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    for step_seconds, expected in ((0.0015, [32, 133, 133]), (3, [1, 1, 1])):
        pace, runs = pacing.SliceSizer(), []
        for _ in range(3):
            now[0] += pace.steps * step_seconds
            pace.wait_for(jax.device_put(0))
            runs.append(pace.steps)
        assert runs == expected


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_prefill_without_logits_at_holds_under_a_gigabyte(accelerator, monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: accelerator)
    model = nn.Sequential(
        [nn.Embed(32_000, 8), fca.SelfAttention(1, decode=True), nn.Dense(32_000)]
    )
    tokens, lengths = np.zeros((256, 512), np.int32), np.full(256, 512, np.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), tokens[:1, :1])
    runner, chunk = Runner.of(adapt(model, variables), 256), sizes.chunk_width(512, 256, 32_000)
    cache = caches.empty_cache(info := inspect_model(runner, 256), 256, 512, None)
    lowered = prefill.prefill.lower(runner, cache, tokens, lengths, lengths, chunk, info)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 10**9


@pytest.mark.parametrize(("batch", "chunk"), [(1, 1024), (8, 1024), (64, 128), (1000, 8)])
def test_a_pass_on_an_accelerator_is_bounded_over_all_rows(batch, chunk, monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: True)
    assert sizes.chunk_width(4096, batch) == chunk


def test_a_models_own_error_is_the_one_that_is_raised():
    class Failing(Constant):
        def __call__(self, tokens):
            if tokens.shape[1] > 1:
                raise ValueError("The router is not set up.")
            return super().__call__(tokens)

    with pytest.raises(ValueError, match="router is not set up"):
        fca.generate(Failing(), COUNTING[1], [[1, 2, 3]], 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_too_many_beams_samples_or_drafts_are_refused_within_4_gb():
    program = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
import numpy as np, pytest, flax_cached_attn as fca
from tests.toys import Constant
pair = Constant(), {"params": {"table": np.zeros((4, 4), np.float32)}}
for call in (
    lambda: fca.beam_search(*pair, [[1]], 8, num_beams=10**6),
    lambda: fca.beam_search(*pair, [[1]] * 1000, 8, num_beams=1000),
    lambda: fca.generate(*pair, [[1]], 8, num_samples=10**9, temperature=0),
    lambda: fca.PromptLookup(10**9),
):
    with pytest.raises(ValueError, match="limit"):
        call()
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": "1"}
    environment |= {"OPENBLAS_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], cwd=root, env=environment, check=True)


def test_a_few_tokens_take_two_programs_of_which_one_samples():
    model, variables = toy()
    model = model.clone(name="counted")  # so that no earlier test has compiled it
    key = jax.random.key(0)
    with compilations() as names:
        fca.generate(model, variables, [[1, 2, 3, 4]], 2, temperature=0.7, key=key)
    assert sorted(names) == ["jit(decode)", "jit(short_prompts)"]

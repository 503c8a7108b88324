"""An engine loses no token and keeps no weights, whatever happens around it."""

import gc
import signal
import sys
import tracemalloc
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.generation.test_engine import ROTARY, drain, record, rotary_engine
from tests.toys import Constant, constant, greedy, nnx_toy, rows, toy

ERROR = fca.FinishReason.ERROR


@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_a_step_loses_and_repeats_nothing():
    expected = [greedy(*toy(**ROTARY), [n], 10) for n in range(4)]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for moment in range(1, 1500, 37):
            engine, answers, lines = rotary_engine(), {}, iter(range(10**6))
            requests = [engine.add([n], 10) for n in range(4)]

            def interrupt(frame, event, argument, lines=lines, moment=moment):
                if "flax_cached_attn/generation" not in frame.f_code.co_filename:
                    return None
                if next(lines) == moment:
                    signal.raise_signal(signal.SIGINT)
                return interrupt

            sys.settrace(interrupt)
            try:
                updates = engine.step()
            except KeyboardInterrupt:
                updates = []
            finally:
                sys.settrace(None)
            record(updates, answers)
            drain(engine, answers)
            assert [answers[request][0] for request in requests] == expected
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_processor_that_raises_ends_the_request_with_a_reason():
    def failing(logits):
        raise ZeroDivisionError("no table")

    engine = fca.Engine(*constant([0, 1]), max_rows=1, max_length=8, processors=[failing])
    request = engine.add([0], 2)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    assert engine.busy
    (update,) = engine.step()
    assert (update.request, update.finish_reason) == (request, ERROR)
    assert "no table" in str(update.error) and not engine.busy


def test_donated_weights_end_their_requests_by_name_and_later_ones_run():
    model, variables = toy(**ROTARY)
    current = jax.tree.map(jax.numpy.copy, variables)
    engine, answers = fca.Engine(model, current, max_rows=3, max_length=48), {}
    old = [engine.add([n], 30) for n in range(4)]
    record(engine.step(), answers)
    current["params"] = jax.jit(lambda x: jax.tree.map(lambda x: x + 0, x), donate_argnums=0)(
        current["params"]
    )
    new = engine.add([5], 9)
    updates = engine.step()
    assert ["donates" in str(u.error) for u in updates if u.request in old] == [True] * 4
    record(updates, answers)
    assert drain(engine, answers)[new][0] == greedy(model, variables, [5], 9)


def test_numpy_weights_are_those_at_add_also_for_a_prefix_cache():
    table, store = np.eye(4, dtype=np.float32), fca.PrefixCache(2**20)
    options = {"max_rows": 2, "max_length": 8, "prefix_cache": store}
    engine = fca.Engine(Constant(), {"params": {"table": table}}, **options)
    first = engine.add([1, 1], 2)
    table[:, 3] = 5
    second = engine.add([1, 1], 2)
    table[:, 2] = 9
    answers = drain(engine)
    assert (answers[first][0], answers[second][0], second.reused) == ([1, 1], [3, 3], 0)


@pytest.mark.slow
def test_an_idle_engine_keeps_no_weights_alive():
    model, handles, old = nnx_toy(seed=5), [], []
    engine = fca.Engine(model, max_rows=2, max_length=16)
    for _ in range(7):
        handles.append(engine.add([1, 2], 3))
        drain(engine)
        old.append(weakref.ref(model.head.kernel.get_value()))
        nnx.update(model, jax.tree.map(lambda x: x + 0.01, nnx.state(model, nnx.Param)))
    gc.collect()
    assert not any(weights() is not None for weights in old[1:])


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_memory_follows_the_tokens_of_many_ragged_prompts():
    prompts, pair = [[1, 0, 1]] * 400 + [[1] * 8000], constant([0, 1])
    assert peak_bytes(lambda: fca.generate(*pair, prompts, 1, max_rows=4)) < 400 * 8000 * 4 / 2


@pytest.mark.slow
def test_a_huge_limit_allocates_a_small_cache():
    stream = fca.stream(*constant([0, 1]), [[1]], 10**7, eos_id=1)
    assert len(list(stream)) == 1 and rows(stream.result) == [[1]]
    assert stream._rows.state.tokens.shape[1] <= 16384

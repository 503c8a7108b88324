"""The native top-k and top-p filters, beside those in XLA, on rows of every size."""

import functools

import jax
import numpy as np
import pytest

from flax_cached_attn.kernels import native
from flax_cached_attn.sampling import filters

pytestmark = pytest.mark.skipif(
    not native.status().automatic or jax.default_backend() != "cpu", reason="needs the CPU kernels"
)


@pytest.mark.parametrize("size", [1, 5, 64, 1000, 5003])
@pytest.mark.parametrize("step", [0, 0.25, 100])
def test_native_filters_keep_the_tokens_that_xla_keeps(size, step):
    """Logits that are multiples of `step` tie; with the largest step, all of them do."""
    random = np.random.default_rng(size)
    logits = random.normal(0, 3, (8, size)).astype(np.float32)
    logits = np.round(logits / step) * np.float32(step) if step else logits
    logits[::3, 1::2] = -np.inf
    logits -= logits.max(-1, keepdims=True)
    k = np.int32([0, 1, 2, 7, 50, size, size + 1, 2**31 - 1])[:, None]
    p = np.float32([1, 1e-9, 0.13, 0.47, 0.71, 0.87, 0.93, 0.987])[:, None]
    for chosen, in_xla, limits in (
        (filters.top_k, filters._top_k, k),
        (filters.top_p, filters._top_p, p),
    ):
        run = jax.jit(functools.partial(chosen, backend="auto"))
        assert "fca_filter" in run.lower(logits, limits).as_text()
        np.testing.assert_array_equal(run(logits, limits), in_xla(logits, limits))

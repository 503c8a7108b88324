"""The reductions over the vocabulary, beside NumPy's in float64."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_cached_attn.kernels import native
from flax_cached_attn.sampling.peaks import Peak

ODD_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38]


@functools.partial(jax.jit, static_argnames="backend")
def reduced(logits, backend="auto"):
    peak = Peak(logits, backend)
    return peak.token, peak.logit, peak.log_mass, peak.is_usable


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("size", [1, 5, 64, 1000, 50257])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    scale=st.sampled_from([0, 1, 1000]),
    odd=st.lists(st.tuples(st.integers(-70, 70), st.sampled_from(ODD_VALUES)), max_size=3),
)
def test_reductions_equal_numpys(backend, size, seed, scale, odd):
    logits = np.random.default_rng(seed).normal(0, scale, (2, 2, size)).astype(np.float32)
    logits[0, 1], logits[1, 0] = logits[0, 1].round(), -np.inf  # ties, and no allowed token
    for place, value in odd:
        logits[..., place % size] = value
    token, greatest, total, is_usable = map(np.asarray, reduced(logits, backend))
    no_nan = ~np.isnan(logits).any(-1)
    np.testing.assert_array_equal(token[no_nan], logits.argmax(-1)[no_nan])
    np.testing.assert_array_equal(greatest[no_nan], logits.max(-1)[no_nan])
    np.testing.assert_array_equal(is_usable, np.isfinite(logits.max(-1)))
    with np.errstate(invalid="ignore"):
        expected = np.log(np.exp(np.float64(logits) - logits.max(-1, keepdims=True)).sum(-1))
    np.testing.assert_allclose(total, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.skipif(
    not native.status().automatic or jax.default_backend() != "cpu", reason="needs the CPU kernels"
)
def test_one_native_call_serves_them_all():
    compiled = reduced.lower(np.zeros((3, 100), np.float32)).compile().as_text()
    assert compiled.count('custom_call_target="fca_peaks"') == 1


def test_they_can_be_mapped_and_differentiated():
    logits = np.random.default_rng(0).normal(size=(3, 2, 40)).astype(np.float32)

    def loss(logits):
        token, _, total, _ = reduced(logits)
        return total.sum(), token

    gradient, token = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(logits)
    np.testing.assert_array_equal(token, logits.argmax(-1))
    np.testing.assert_allclose(gradient, jax.nn.softmax(logits), rtol=1e-5)

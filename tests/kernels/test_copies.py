import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_cached_attn.kernels.copies import write
from tests.toys import noise

compiled = jax.jit(write, static_argnames=("wrap", "backend"))


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(
    ("batch", "time", "capacity"), [(1, 1, 4), (2, 5, 3), (2, 20, 9), (1, 20, 30)]
)
@pytest.mark.parametrize(
    ("backend", "dtype"), [("auto", "int8"), ("xla", "float32"), ("xla", jnp.bfloat16)]
)
@settings(max_examples=20)
@given(data=st.data())
def test_only_real_tokens_are_written(backend, dtype, batch, time, capacity, wrap, data):
    buffer, tokens = ((30 * noise(batch, n, 2, seed=n)).astype(dtype) for n in (capacity, time))
    expected, offsets, lengths = buffer.copy(), [], []
    for row in range(batch):
        offsets.append(data.draw(st.integers(0, 100 if wrap else capacity)))
        lengths.append(
            data.draw(st.integers(0, time if wrap else min(time, capacity - offsets[-1])))
        )
        for t in range(lengths[-1]):
            expected[row, (offsets[-1] + t) % capacity] = tokens[row, t]
    counts = map(functools.partial(np.array, dtype=np.int32), (offsets, lengths))
    np.testing.assert_array_equal(
        compiled(buffer, tokens, *counts, wrap=wrap, backend=backend), expected
    )

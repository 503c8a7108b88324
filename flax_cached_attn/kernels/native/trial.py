"""The trial of a build that has never run on real hardware: each of its kernels, beside XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from flax_cached_attn.kernels import native, reference, trials
from flax_cached_attn.kernels.call import SHORT_CHUNK
from flax_cached_attn.kernels.native import copies, logits, matmul
from flax_cached_attn.kernels.native.layouts import Layout
from flax_cached_attn.kernels.native.program import Expression, Program
from flax_cached_attn.kernels.trials import numbers

_STORED = (jnp.float32, jnp.bfloat16, jnp.int8)
# A kernel's result, and XLA's.
Pair = tuple[Any, Any]


def failure() -> str | None:
    """How the loaded build fails, or `None` if it passes."""
    sample = functools.partial(trials.sample_call, query=jnp.float32)
    calls = [sample(stored=dtype, time=2, has_window=True) for dtype in _STORED]
    inputs = {
        "calls": [*calls, sample(stored=jnp.float32, time=SHORT_CHUNK + 4, has_softcap=True)],
        "x": numbers(40, 70) / 64,
        "weights": [numbers(70, 70, dtype=dtype) for dtype in _STORED],
    }
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return "could not be run (JAX has no CPU device)"
    return trials.failure(_all_kernels, inputs, device, tolerance=1e-4)


def _all_kernels(inputs: dict[str, Any]) -> Pair:
    x, weights = inputs["x"], inputs["weights"]
    pairs = [(native.attend(call), reference.attend(call)) for call in inputs["calls"]]
    for rows in (x[:5], x):  # Few rows and many take different paths.
        pairs += [_product(rows, w, transposed) for w in weights for transposed in (False, True)]
    pairs += [(copies.zeros([x])[0], jnp.zeros_like(x)), _filters(), _peaks(x)]
    pairs += [_copies(weights[0]), _elementwise(jnp.abs(weights[0]) + 0.1)]
    return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]


def _product(x: Float[Array, "rows size"], weights: Array, transposed: bool) -> Pair:
    ours = matmul.matmul(x[None], weights, None, groups=1, columns=70, transposed=transposed)
    return ours[0], x @ (weights.T if transposed else weights).astype(x.dtype)


def _copies(table: Float[Array, "rows size"]) -> Pair:
    ids = jnp.int32([9, 2])
    written = copies.write(table[None], table[None, :2], ids[:1], ids[1:])[0]
    return (copies.take(table, ids), written), (table[ids], table.at[9:11].set(table[:2]))


def _filters() -> Pair:
    """Each token is half as likely as the one before it, so both filters keep the first three."""
    halves = 0.5 ** jnp.arange(70, dtype=jnp.float32)[None]
    keep = functools.partial(logits.keep_likeliest, jnp.log(halves))
    kept = keep(jnp.full((1, 1), 3), by_mass=False), keep(jnp.full((1, 1), 0.8), by_mass=True)
    return [jnp.exp(row) for row in kept], [halves.at[:, 3:].set(0)] * 2


def _peaks(x: Float[Array, "rows size"]) -> Pair:
    expected = x.argmax(1), x.max(1), jax.nn.logsumexp(x, 1) - x.max(1)
    return tuple(logits.find_peak(x)), expected


def _elementwise(x: Float[Array, "size size"]) -> Pair:
    program, given = Program(), Layout.new(x.shape, np.dtype(np.float32))
    loads = [Expression.of(given), Expression.of(given.transposed((1, 0)))]
    results, expected = [], []
    for count, names in ((1, ("rsqrt", "tanh", "logistic")), (2, ("sub", "mul", "div", "max"))):
        for name in names:
            results.append(Layout.new(x.shape, given.buffer.dtype))
            program.evaluate(Expression.apply(name, *loads[:count]), results[-1])
            expected.append(getattr(lax, name)(*(x, x.T)[:count]))
    results.append(Layout.new(x.shape[:1], given.buffer.dtype))
    program.evaluate(loads[0], results[-1].broadcast(x.shape, (0,)), is_sum=True)
    found = program.run({given.buffer: x}, [result.buffer for result in results])
    return [found[result.buffer] for result in results], [*expected, x.sum(1)]

"""Compares a kernel with plain XLA on small fixed inputs, before `"auto"` relies on it.

Each process makes its own trials, and might find otherwise than the rest. So a program that
several processes share takes no kernel that needs one.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Shaped

from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.lowering import in_isolation

NOT_AMONG_PROCESSES = "processes that share a mesh must all make the same choice"


def refusal(kernel: str, how_it_failed: str | None) -> str | None:
    """Why the kernel of this name is not taken, if it failed. The user is then warned."""
    if how_it_failed is None:
        return None
    reason = f"{kernel} {how_it_failed}"
    warnings.warn(f"XLA runs in place of our kernel, because {reason}.", stacklevel=2)
    return reason


def failure(
    both: Callable[[Any], tuple[Any, Any]], inputs: Any, device: Any, tolerance: float
) -> str | None:
    """How a kernel fails on this device, or `None` if the kernel passes.

    Args:
        both: Gives the kernel's results for the inputs, and then XLA's.
        inputs: NumPy arrays.
        device: Where to run both.
        tolerance: The error that is allowed, relative to a result or to 1, whichever is larger.
    """

    def results() -> Any:
        placed = jax.device_put(inputs, device)
        with jax.default_matmul_precision("highest"):
            return jax.device_get(jax.jit(both).lower(placed).compile()(placed))

    try:
        found, expected = map(jax.tree.leaves, in_isolation(results))
    except Exception as error:  # Whatever goes wrong, XLA can still serve the caller.
        cause = str(error).strip().partition("\n")[0]
        return f"could not be run ({type(error).__name__}: {cause})"
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        worst = (np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)).max()
        if not worst <= tolerance:
            return f"differed from XLA by {worst:.2g}, where {tolerance} is allowed"
    return None


def numbers(*shape: int, dtype: Any = np.float32, seed: int = 0) -> Shaped[np.ndarray, "..."]:
    """Fixed random numbers: normally distributed, or for int8 spread over its whole range."""
    random = np.random.default_rng([seed, *shape])
    if np.dtype(dtype) == np.int8:
        return random.integers(-127, 128, shape, np.int8)
    return random.standard_normal(shape, np.float32).astype(dtype)


def sample_call(
    *,
    query: Any,
    stored: Any,
    time: int,
    group: int = 4,
    dims: tuple[int, int] = (64, 64),
    has_window: bool = False,
    has_softcap: bool = False,
    is_unstored: bool = False,
) -> Call:
    """A call with these dtypes, on two KV heads.

    One row is nearly full, or has gone round its ring; the other is short and padded.
    """
    capacity = 150 + time

    def keys_and_values(slots: int) -> tuple[Stored, Stored]:
        def part(seed: int) -> Stored:
            data: Any = numbers(2, slots, 2, dims[seed], dtype=stored, seed=seed)
            scale = (1 + np.abs(numbers(2, slots, 2, seed=seed))) / 128
            return Stored(data, scale if data.dtype == np.int8 else None)

        return part(0), part(1)

    key, value = keys_and_values(capacity)
    fields: dict[str, Any] = {
        "query": numbers(2, time, 2 * group, dims[0], dtype=query, seed=2),
        "offsets": np.array([capacity + 40 if has_window else 147, 5], np.int32),
        "lengths": np.array([time, time // 2], np.int32),
    }
    return Call(
        key=key,
        value=value,
        unstored=keys_and_values(time) if is_unstored else None,
        window=140 if has_window else None,
        scale=2 / dims[0] ** 0.5,  # A few keys then have most of the weight, and a wrong one shows.
        softcap=5.0 if has_softcap else None,
        **fields,
    )

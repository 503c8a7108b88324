"""A check to run on your own model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.operations import check_cache, resize_cache, with_lengths
from flax_cached_attn.decoding import model_check
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.empty_cache import empty_cache
from flax_cached_attn.model.protocol import AttentionLog, Method, PassFlags, adapt, framework_of

__all__ = ["assert_cache_consistent"]

# The lengths to which a short input is drawn out: the first that the model takes.
_LONG = (512, 256, 128, 64, 32, 16, 8)
_MOST_OUTPUTS = 2**25


def assert_cache_consistent(
    model: Any,
    variables: Any = None,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
    method: Method = None,
    model_kwargs: Mapping[str, Any] | None = None,
    row_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    """Checks that a model gives the same outputs however its input is split into calls.

    It compares one prefill with two chunks, with single tokens, and with padded ragged chunks.
    A short input is also drawn out to as many as 512 tokens, which shows a mask of limited reach.

    Args:
        model: A linen module built on this package's layers with `decode=True`, or an NNX module
            built on them. A parameter named `positions` is given the tokens' positions.
        variables: A linen module's variables. An NNX module has none, and `inputs` follow it.
        inputs: `[batch, time]` ids or `[batch, time, features]`, with at least two steps.
        tolerance: The largest difference allowed, as a fraction of the largest output. `None`:
            1e-4, or 3e-2 if the outputs or the cache are narrower than float32.
        method: The method to call in place of `__call__`, or its name.
        model_kwargs: Keywords for the model that all rows share.
        row_kwargs: Keywords for the model that have a row for each row of `inputs`.
        **kwargs: More `model_kwargs`, where their names are not among those above.

    Raises:
        AssertionError: With the first difference and its likely cause.
    """
    if framework_of(model) == "nnx" and inputs is None:
        variables, inputs = None, variables
    adapted, log = adapt(model, variables, method), AttentionLog()
    if inputs is None:
        raise TypeError("`assert_cache_consistent` needs `inputs`, such as `[batch, time]` ids.")
    inputs = jnp.asarray(inputs)
    if inputs.ndim < 2 or inputs.shape[1] < 2:
        raise ValueError(f"`inputs` must be [batch, time, ...] with time >= 2, got {inputs.shape}.")
    batch, time = inputs.shape[:2]
    kwargs = _joined(batch, kwargs, model_kwargs or {}, row_kwargs or {})
    takes_positions = "positions" in adapted.parameters and "positions" not in kwargs

    def keywords(positions: Any) -> dict[str, Any]:
        return kwargs | ({"positions": positions} if takes_positions else {})

    try:
        audit, start = (
            PassFlags(allocate=True, audit=True, unsized=True),
            jnp.zeros((batch, 1), jnp.int32),
        )
        jax.eval_shape(
            lambda m, x: m.apply({}, (x,), keywords(start), audit), adapted, inputs[:, :1]
        )
        empty = empty_cache(adapted, (inputs,), keywords(start.repeat(time, 1)), time)
    except (CacheError, ModelContractError) as error:
        raise AssertionError(str(error)) from error
    apply = jax.jit(lambda m, cache, x, at: m.apply(cache, (x,), keywords(at), PassFlags(), log))

    def fed_in(chunks: Sequence[Any], inputs: Any = inputs, cache: Any = empty) -> np.ndarray:
        """The outputs if each call takes so many tokens of each row."""
        time, done = inputs.shape[1], np.zeros(batch, int)
        rows: list[list[np.ndarray]] = [[] for _ in range(batch)]
        for chunk in chunks:
            counts = np.broadcast_to(chunk, batch)
            columns = np.minimum(done[:, None] + np.arange(counts.max()), time - 1)
            x = inputs[np.arange(batch)[:, None], columns]
            with jax.default_matmul_precision("highest"):
                output, cache = apply(
                    adapted, with_lengths(cache, counts), x, columns.astype(np.int32)
                )
            if getattr(output, "shape", ())[:2] != x.shape[:2]:
                raise AssertionError(
                    f"For inputs of shape {x.shape} the model must return one [batch, time, ...] "
                    f"array; it returned {jax.tree.map(jnp.shape, output)}."
                )
            for row, piece in enumerate(np.asarray(output)):
                rows[row].append(piece[: counts[row]])
            done += counts
        check_cache(cache)
        return np.stack([np.concatenate(pieces) for pieces in rows])

    whole = fed_in([time])
    uncached = [path for path, keys in log.keys.items() if keys == time]
    if not np.isfinite(whole.astype(np.float64)).all():
        raise AssertionError("The outputs of one prefill are not finite.")
    layers = entries(empty).values()
    if tolerance is None:
        widths = [whole.dtype.itemsize] + [x.data.dtype.itemsize for e in layers for x in e.stored]
        tolerance = 1e-4 if min(widths) >= 4 else 3e-2
    whole = whole.astype(np.float64)
    bound = tolerance * np.abs(whole).max()

    def agrees_at_first() -> bool:
        return bool(np.abs(fed_in([1] * 3).astype(np.float64) - whole[:, :3]).max() <= bound)

    ragged = 1 + np.arange(batch) % (time - 1)
    splits: dict[str, list[Any]] = {
        "two chunks": [time // 2, time - time // 2],
        "single tokens": [1] * time,
        "ragged chunks": [ragged, time - ragged],
    }
    for name, chunks in splits.items():
        errors = np.abs(fed_in(chunks).astype(np.float64) - whole).reshape(batch, time, -1).max(-1)
        for step, row in np.argwhere(~(bound >= errors.T))[:1]:
            in_first_call = step < np.broadcast_to(chunks[0], batch)[row]
            cause = _cause(
                name,
                in_first_call,
                takes_positions or any(entry.gives_positions for entry in layers),
            )
            if name != "ragged chunks" and step > 2 and not in_first_call and agrees_at_first():
                cause = model_check.OWN_MASK
            for path in uncached[:1]:
                cause = model_check.flax_layer_cause(path)
            raise AssertionError(
                f"Fed as {name}, row {row} differs from one prefill at position {step}, by "
                f"{errors[row, step]:.3g} where {bound:.3g} is allowed. {cause}"
            )

    limits = [entry.limit for entry in layers if entry.gives_positions and entry.limit]
    longest = min([_MOST_OUTPUTS // whole[:, 0].size, *limits])
    for length in (n for n in _LONG if time < n <= longest):
        longer = inputs[:, np.random.default_rng(0).integers(0, time, length)]
        cache = resize_cache(empty, length)
        try:
            whole = fed_in([length], longer, cache).astype(np.float64)
        except (AssertionError, IndexError, TypeError, ValueError):
            continue  # The model has a block size.
        if not np.isfinite(whole).all():
            continue  # It has run off a table of positions.
        errors = np.abs(fed_in([length // 2] * 2, longer, cache).astype(np.float64) - whole)
        # Among so many tokens rounding has outliers, but a mask changes all of the last ones.
        typical = np.median(errors[:, -length // 8 :].reshape(batch, length // 8, -1).max(-1))
        if not typical <= (bound := tolerance * np.abs(whole).max()):
            raise AssertionError(
                f"Drawn out to {length} tokens and fed as two chunks, the input differs from one "
                f"prefill by {typical:.3g} where {bound:.3g} is allowed. {model_check.OWN_MASK}"
            )
        break


def _joined(
    batch: int, kwargs: Mapping[str, Any], shared: Mapping[str, Any], rows: Mapping[str, Any]
) -> dict[str, Any]:
    """All of the model's keywords in one dict."""
    if twice := (kwargs.keys() & shared.keys()) | (rows.keys() & {*kwargs, *shared}):
        raise ValueError(f"The model's keywords {sorted(twice)} are given twice.")
    for path, leaf in jax.tree.leaves_with_path(dict(rows)):
        if getattr(leaf, "shape", ())[:1] != (batch,):
            raise ValueError(
                f"row_kwargs{jax.tree_util.keystr(path)} must be an array with one row for each "
                f"of the {batch} rows of `inputs`; its shape is {getattr(leaf, 'shape', None)}. "
                "What all rows share goes in `model_kwargs`."
            )
    return {**kwargs, **shared, **rows}


def _cause(split: str, in_first_call: bool, has_positions: bool) -> str:
    if in_first_call:
        return (
            "That is within the first call, so the model looks at later tokens or at the input's "
            "length: look for attention without `decode=True`, or pooling or normalising over time."
        )
    if split == "ragged chunks":
        return model_check.MIXED_ROWS
    return model_check.position_cause(has_positions)

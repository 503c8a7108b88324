"""A check to run on your own model."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.operations import check_cache, with_lengths
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.empty_cache import empty_cache
from flax_cached_attn.model.protocol import (
    AttentionLog,
    Method,
    Model,
    PassFlags,
    adapt,
    framework_of,
)
from flax_cached_attn.proof.masks import Request, TooLong
from flax_cached_attn.proof.traces import Inputs, Subject, types_of
from flax_cached_attn.proof.verdict import Proof

__all__ = ["assert_cache_consistent"]

# Masks are checked on the first of these lengths that the model takes.
_LONG = (4096, 1024, 256, 64, 16)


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

    It proves the model from its trace, as `generate` does, and checks its masks on the input,
    repeated to as many as 4,096 tokens. It then compares one prefill with two chunks,
    single tokens and ragged chunks, which also tests the function of a `Recurrent`.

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
        AssertionError: With the line of the model that is at fault, or the first difference.
    """
    if framework_of(model) == "nnx" and inputs is None:
        variables, inputs = None, variables
    adapted = adapt(model, variables, method)
    if inputs is None:
        raise TypeError("`assert_cache_consistent` needs `inputs`, such as `[batch, time]` ids.")
    inputs = jnp.asarray(inputs)
    if inputs.ndim < 2 or inputs.shape[1] < 2:
        raise ValueError(f"`inputs` must be [batch, time, ...] with time >= 2, got {inputs.shape}.")
    batch, time = inputs.shape[:2]
    rows = dict(row_kwargs or {})
    kwargs = _joined(batch, kwargs, model_kwargs or {}, rows)
    takes_positions = "positions" in adapted.parameters and "positions" not in kwargs

    def keywords(positions: Any) -> dict[str, Any]:
        return kwargs | ({"positions": positions} if takes_positions else {})

    try:
        audit, start = (
            PassFlags(allocate=True, audit=True, unsized=True),
            jnp.zeros((batch, 1), jnp.int32),
        )
        _, unsized = jax.eval_shape(
            lambda m, x: m.apply({}, (x,), keywords(start), audit), adapted, inputs[:, :1]
        )
        empty = empty_cache(adapted, (inputs,), keywords(start.repeat(time, 1)), time)
        shared = {name: value for name, value in kwargs.items() if name not in rows}
        _prove(adapted, shared, rows, takes_positions, inputs, unsized)
    except (CacheError, ModelContractError) as error:
        raise AssertionError(str(error)) from error
    apply = jax.jit(lambda m, cache, x, at: m.apply(cache, (x,), keywords(at), PassFlags()))

    def fed_in(chunks: Sequence[Any]) -> np.ndarray:
        """The outputs if each call takes so many tokens of each row."""
        cache, done = empty, np.zeros(batch, int)
        outputs: list[list[np.ndarray]] = [[] for _ in range(batch)]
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
                outputs[row].append(piece[: counts[row]])
            done += counts
        check_cache(cache)
        return np.stack([np.concatenate(pieces) for pieces in outputs])

    whole = fed_in([time])
    if not np.isfinite(whole.astype(np.float64)).all():
        raise AssertionError("The outputs of one prefill are not finite.")
    layers = entries(empty).values()
    if tolerance is None:
        widths = [whole.dtype.itemsize] + [x.data.dtype.itemsize for e in layers for x in e.stored]
        tolerance = 1e-4 if min(widths) >= 4 else 3e-2
    whole = whole.astype(np.float64)
    bound = tolerance * np.abs(whole).max()

    ragged = 1 + np.arange(batch) % (time - 1)
    splits: dict[str, list[Any]] = {
        "two chunks": [time // 2, time - time // 2],
        "single tokens": [1] * time,
        "ragged chunks": [ragged, time - ragged],
    }
    for name, chunks in splits.items():
        errors = np.abs(fed_in(chunks).astype(np.float64) - whole).reshape(batch, time, -1).max(-1)
        for step, row in np.argwhere(~(bound >= errors.T))[:1]:
            raise AssertionError(
                f"Fed as {name}, row {row} differs from one prefill at position {step}, by "
                f"{errors[row, step]:.3g} where {bound:.3g} is allowed. Look for a `Recurrent` "
                "whose function loses some of its state or reads the padding, or raise `tolerance`."
            )


def _prove(
    model: Model, shared: Any, rows: Any, takes_positions: bool, inputs: Any, cache: Any
) -> None:
    def call(given: Inputs, flags: PassFlags, log: AttentionLog) -> Any:
        model, shared = given.shared
        keywords = shared.unpack() | given.rows
        keywords |= {"positions": given.positions} if takes_positions else {}
        keywords |= {} if given.logits_at is None else {"logits_at": given.logits_at}
        return model.apply(given.cache, (given.tokens,), keywords, flags, log)

    given, time = Inputs((model, PackedTree.pack(shared)), rows, inputs, {}), inputs.shape[1]
    limit = min(filter(None, (entry.limit for entry in entries(cache).values())), default=None)
    types = types_of(given._replace(cache=cache))
    subject = Subject(model.name, call, types, limit, "logits_at" in model.parameters)
    proof = Proof(subject)
    proof.lengths.check(lambda: subject, time)
    lengths = [min(n, limit or n) for n in _LONG] if proof.builds_masks else []
    for length in [n for n in lengths if n > time] + [time] * proof.builds_masks:
        repeated = given._replace(tokens=np.asarray(inputs)[:, np.arange(length) % time])
        request = Request(repeated, np.full(len(inputs), length, np.int32), Groups())
        with contextlib.suppress(*[TooLong] * (length > time)):
            return proof.masks.check(lambda: subject, lambda: request, 0, length, 0, False)  # noqa: B023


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

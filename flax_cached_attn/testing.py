"""A check to run on your own model."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.operations import check_cache, with_lengths
from flax_cached_attn.core.jaxprs import draws_in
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
from flax_cached_attn.proof.masks import Request
from flax_cached_attn.proof.traces import Inputs, Subject, Trial, types_of
from flax_cached_attn.proof.verdict import Proof, TooLong

__all__ = ["assert_cache_consistent"]

# Masks are checked on the first of these lengths that the model takes.
_LONG = (4096, 1024, 256, 64, 16)


def assert_cache_consistent(
    model: Any,
    variables: Any = None,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
    has_aux: bool = False,
    method: Method = None,
    model_kwargs: Mapping[str, Any] | None = None,
    row_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    """Checks that a model gives the same outputs however its input is split into calls.

    It proves the model from its trace, as `generate` does, and checks its masks on the input,
    repeated to as many as 4,096 tokens. It then compares one prefill with two chunks,
    single tokens and ragged chunks, which also tests the function of a `Recurrent`. If its layers
    have other rows than its input, as attention along time for each patch of a video does, it
    only compares one prefill with two chunks and single tokens.

    Args:
        model: A linen module built on this package's layers with `decode=True`, or an NNX module
            built on them. A parameter named `positions` is given the tokens' positions.
        variables: A linen module's variables. An NNX module has none, and `inputs` follow it.
        inputs: `[batch, time]` ids or `[batch, time, features]`, with at least two steps.
        tolerance: The largest difference allowed, as a fraction of the largest output. `None`:
            1e-4, or 3e-2 if the outputs or the cache are narrower than float32.
        has_aux: Whether the model returns `(outputs, aux)`. Whatever in `aux` has a value for each
            token is compared too. The outputs may be any pytree of `[batch, time, ...]` arrays.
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
        audit = PassFlags(allocate=True, audit=True, unsized=True)
        start = jnp.zeros((batch, 1), jnp.int32)
        jaxpr, (_, unsized) = jax.make_jaxpr(
            lambda m, x: m.apply({}, (x,), keywords(start), audit), return_shape=True
        )(adapted, inputs[:, :1])
        empty = empty_cache(adapted, (inputs,), keywords(start.repeat(time, 1)), time)
        shared = {name: value for name, value in kwargs.items() if name not in rows}
        has_its_rows = all(entry.batch == (batch,) for entry in entries(empty).values())
        if has_its_rows:
            trial = Trial(adapted.name, unsized, draws_in(jaxpr), takes_any_batch=True)
            _prove(adapted, shared, rows, takes_positions, has_aux, inputs, trial)
    except (CacheError, ModelContractError) as error:
        raise AssertionError(str(error)) from error

    @jax.jit
    def apply(model: Model, cache: Cache, x: Array, positions: Array) -> tuple[list[Array], Cache]:
        result, cache = model.apply(cache, (x,), keywords(positions), PassFlags())
        return _per_token(result, {x.shape[:2]}, has_aux), cache

    def fed_in(chunks: Sequence[Any]) -> list[np.ndarray]:
        """Each of the outputs, if each call takes so many tokens of each row."""
        cache, done = empty, np.zeros(batch, int)
        outputs: list[list[list[np.ndarray]]] = [[] for _ in range(batch)]
        for chunk in chunks:
            counts = np.broadcast_to(chunk, batch)
            columns = np.minimum(done[:, None] + np.arange(counts.max()), time - 1)
            x = inputs[np.arange(batch)[:, None], columns]
            cache = with_lengths(cache, counts) if has_its_rows else cache
            with jax.default_matmul_precision("highest"):
                arrays, cache = apply(adapted, cache, x, columns.astype(np.int32))
            for row, count in enumerate(counts):
                outputs[row].append([np.asarray(array)[row, :count] for array in arrays])
            done += counts
        check_cache(cache)
        joined = [[*map(np.concatenate, zip(*pieces, strict=True))] for pieces in outputs]
        return [*map(np.stack, zip(*joined, strict=True))]

    wholes = fed_in([time])
    if not all(np.isfinite(whole.astype(np.float64)).all() for whole in wholes):
        raise AssertionError("The outputs of one prefill are not finite.")
    if tolerance is None:
        types = [x.dtype for x in wholes if jnp.issubdtype(x.dtype, jnp.floating)]
        types += [x.data.dtype for entry in entries(empty).values() for x in entry.stored]
        tolerance = 1e-4 if all(dtype.itemsize >= 4 for dtype in types) else 3e-2

    ragged = 1 + np.arange(batch) % (time - 1)
    splits: dict[str, list[Any]] = {
        "two chunks": [time // 2, time - time // 2],
        "single tokens": [1] * time,
    }
    if has_its_rows:
        splits["ragged chunks"] = [ragged, time - ragged]
    for name, chunks in splits.items():
        for whole, output in zip(wholes, fed_in(chunks), strict=True):
            _compare(name, whole.astype(np.float64), output.astype(np.float64), tolerance)


def _per_token(result: Any, shapes: set[tuple[int, ...]], has_aux: bool) -> list[Array]:
    """The arrays of a model's result whose first axes are one of these `[batch, time]` shapes."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    outputs, aux = map(jax.tree.leaves, result if has_aux and is_pair else (result, None))
    found = {jnp.shape(leaf)[:2] for leaf in outputs}
    if (has_aux and not is_pair) or not found or found - shapes:
        wanted = "`(outputs, aux)`, with outputs that are" if has_aux else "only"
        raise AssertionError(
            f"For inputs that start with {max(shapes)} the model must return {wanted} [batch, "
            f"time, ...] arrays; it returned {jax.tree.map(jnp.shape, result)}. Set `has_aux` to "
            "suit it, or pass a `method`."
        )
    return outputs + [leaf for leaf in aux if jnp.shape(leaf)[:2] in shapes]


def _compare(split: str, whole: np.ndarray, output: np.ndarray, tolerance: float) -> None:
    bound = tolerance * np.abs(whole).max()
    errors = np.abs(output - whole).reshape(*whole.shape[:2], -1).max(-1)
    for step, row in np.argwhere(~(bound >= errors.T))[:1]:
        raise AssertionError(
            f"Fed as {split}, row {row} differs from one prefill at position {step}, by "
            f"{errors[row, step]:.3g} where {bound:.3g} is allowed. Look for a `Recurrent` "
            "whose function loses some of its state or reads the padding, and for an "
            "`attention_fn` or an expert that scales by all of its tokens. If this is only "
            "rounding, raise `tolerance`."
        )


def _prove(
    model: Model,
    shared: Any,
    rows: Any,
    takes_positions: bool,
    has_aux: bool,
    inputs: Any,
    trial: Trial,
) -> None:
    def call(flags: PassFlags, given: Inputs, log: AttentionLog | None) -> Any:
        model, shared = given.shared
        keywords = shared.unpack() | given.rows
        keywords |= {"positions": given.positions} if takes_positions else {}
        keywords |= {} if given.logits_at is None else {"logits_at": given.logits_at}
        result, cache = model.apply(given.cache, (given.tokens,), keywords, flags, log)
        shapes = {given.tokens.shape[:2]}
        shapes |= set() if given.logits_at is None else {(len(given.tokens), 1)}
        return _per_token(result, shapes, has_aux), cache

    given, time = Inputs((model, PackedTree.pack(shared)), rows, inputs, {}), inputs.shape[1]
    subject = functools.partial(Subject, call, types_of(given))
    try:
        subject().trace(trial, (len(inputs) + 1, 1), None)
    except Exception:  # such as where an argument that all rows share has a batch axis
        trial = dataclasses.replace(trial, takes_any_batch=False)
    proof = Proof(trial, subject, time)
    proof.admit_shape(subject, (len(inputs), 1))
    proof.admit_shape(subject, inputs.shape[:2], "logits_at" in model.parameters)
    lengths = [min(n, trial.limit or n) for n in _LONG] if proof.masks(subject, time) else []
    for length in [n for n in lengths if n > time] + [time] * bool(lengths):
        repeated = given._replace(tokens=np.asarray(inputs)[:, np.arange(length) % time])
        request = Request(repeated, np.full(len(inputs), length, np.int32), Groups())
        with contextlib.suppress(*[TooLong] * (length > time)):
            if masks := proof.masks(subject, length):
                return masks.check(lambda: request, 0, length, 0, False)  # noqa: B023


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

"""What a `Recurrent` layer does: it keeps a model's own state for each row, in the cache."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.attention import segments, stand_ins
from flax_cached_attn.attention.layer_cache import LayerCache, Mode
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import OwnState

# A pytree of `[batch, ...]` arrays.
State = Any
# (state, one token's input) -> (state, its output)
Step = Callable[[State, Any], tuple[State, Any]]
# (state, a call's inputs, each row's real tokens) -> (state after them, the outputs)
Chunk = Callable[[State, Any, Int[Array, " batch"]], tuple[State, Any]]


def token_shape(x: Any) -> tuple[int, ...]:
    """The `[batch, time]` with which every array of an input begins."""
    shapes = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(x)}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        raise ValueError(
            "`Recurrent` takes `[batch, time, ...]` arrays that agree in batch and time, got "
            f"{jax.tree.map(jnp.shape, x)}."
        )
    return shape


def over_chunk(
    cache: LayerCache, function: Chunk, initial: State, x: Any, mode: Mode, lengths: Any
) -> Any:
    """Calls `function` from each row's state, keeps the state that it returns, and gives `y`."""

    def checked(state: State, x: Any, run: Run, restarts: None) -> tuple[State, Any]:
        if run.starts is not None:
            _check_holds_no_tokens(function, token_shape(x))
        return function(state, x, jnp.asarray(run.lengths))

    return _kept(cache, checked, initial, x, mode, lengths, None)


def _check_holds_no_tokens(function: Chunk, shape: tuple[int, ...]) -> None:
    """Only `x` has its padding moved, so nothing else may be laid out in the call's columns."""
    held: list[Any] = []
    while isinstance(function, functools.partial):
        held, function = [held, function.args, function.keywords], function.func
    if inspect.isfunction(function):
        held += [inspect.getclosurevars(function).nonlocals, function.__defaults__]
    if any(getattr(leaf, "shape", ())[:2] == shape for leaf in jax.tree.leaves(held)):
        raise ValueError(
            f"The function of a `Recurrent` holds an array that starts with the call's shape, "
            f"{shape}. After `with_attention_mask` only `x` has its padding moved to the right, so "
            "pass that array in `x`, which may be a pytree."
        )


def _kept(
    cache: LayerCache,
    function: Callable[[State, Any, Run, Any], tuple[State, Any]],
    initial: State,
    x: Any,
    mode: Mode,
    lengths: Any,
    segment_ids: Any,
) -> Any:
    """Calls `function(state, x, run, restarts)` with each row's real tokens on the left.

    `restarts` marks the tokens that start a segment, if the call has `segment_ids`.
    """
    batch, time = shape = token_shape(x)
    initial = jax.tree.map(jnp.asarray, initial)
    arrays, structure = jax.tree.flatten(initial)
    if not arrays or any(array.shape[:1] != (batch,) for array in arrays):
        raise ValueError(
            f"`initial` must be a pytree of `[batch, ...]` arrays with a batch of {batch}, got "
            f"{jax.tree.map(jnp.shape, initial)}."
        )
    cached = cache.is_used(mode, time)
    entry = cache.read(OwnState, (batch,), time) if cached else None
    entry = cache.begin(entry, shape, cached, mode, lengths, segment_ids)
    segment_ids = segments.checked(segment_ids, shape, cached)
    is_marked = cached and cache.flags.marks
    if is_marked and segment_ids is not None:
        # A row starts again where its caller says so, which is no concern of the proof's.
        segment_ids = stand_ins.stood_in(segment_ids, jnp.zeros_like)
    run = Run.of(entry, lengths, shape)

    # NNX's `init_cache` does not know the shapes, and leaves an entry with no arrays.
    empty = tuple(jnp.zeros_like(array, array.dtype) for array in arrays)
    before = OwnState.empty((batch,), state=empty) if entry is None else entry
    before = before.replace(state=before.state or empty)
    if [(a.shape, a.dtype) for a in before.state] != [(a.shape, a.dtype) for a in arrays]:
        wanted = before.replace(state=empty).describe()
        raise cache.misfit(f"it holds {before.describe()}, and `initial` is {wanted}")
    start, counts, restarts = before, jnp.asarray(run.lengths), None
    if segment_ids is not None:
        positions = segments.positions(run.to_left(segment_ids), before.index)
        start, skipped = counters.before_last_segment(before, positions, counts)
        counts, restarts = counts - skipped, (positions == 0) & run.is_real_on_the_left
    after = counters.advance(start, counts, time)
    kept = jax.tree.unflatten(structure, before.state)
    state = initial if entry is None else _where(before.index == 0, initial, kept)

    # NaN in padding would otherwise reach the state, or the gradients.
    real = run.is_real_on_the_left
    cleared = _where(real, run.to_left(x), jax.tree.map(jnp.zeros_like, x))
    state, y = _checked(function(state, cleared, run, restarts), initial)
    if cached:
        state = _where(after.index > start.index, state, kept)
        after = after.replace(state=tuple(jax.tree.leaves(state)))
        cache.write(before if cache.only_allocates else after)
    failed = (after.fault != 0)[:, None] & real
    y = run.back(jax.tree.map(lambda leaf: _nan_where(failed, leaf), y))
    return stand_ins.recurrent(y, x) if is_marked else y


def over_tokens(
    cache: LayerCache,
    step: Step,
    initial: State,
    x: Any,
    mode: Mode,
    lengths: Any,
    segment_ids: Any,
    makes_parameters: bool = False,
) -> Any:
    """Runs `step` over each row's real tokens.

    If `step` `makes_parameters`, it is first called outside the scan, where they cannot be made.
    """
    shape = token_shape(x)

    def scan(state: State, x: Any, run: Run, restarts: Any) -> tuple[State, Any]:
        def one_token(state: State, inputs: Any) -> tuple[State, Any]:
            x, is_real, restarts = inputs
            if restarts is not None:
                state = _where(restarts, initial, state)
            new, y = _checked(step(state, x), state)
            return _where(is_real, new, state), y

        # A step that divides by a norm of zeros would make the gradients NaN, though it is dropped.
        real = run.is_real_on_the_left
        x = _where(real, x, jax.tree.map(jnp.ones_like, x))
        inputs = (x, real, restarts)
        if shape[1] == 1 or makes_parameters:
            last, y = one_token(state, jax.tree.map(lambda leaf: leaf[:, 0], inputs))
            if shape[1] == 1:
                return last, jax.tree.map(lambda leaf: leaf[:, None], y)
        last, y = jax.lax.scan(one_token, state, _time_first(inputs))
        return last, _time_first(y)

    return _kept(cache, scan, initial, x, mode, lengths, segment_ids)


def _checked(result: Any, like: State) -> tuple[State, Any]:
    """A function's `(state, y)`, with the state in the dtypes of `like`."""

    def types(state: State) -> Any:
        return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", state)

    def fits(new: Array, old: Array) -> bool:
        truncates = _is_float(new) and not _is_float(old)
        return jnp.shape(new) == old.shape and not truncates

    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(
            f"The function of a `Recurrent` must return `(state, y)`, got {type(result).__name__}."
        )
    state, y = result
    structures = {jax.tree.structure(state), jax.tree.structure(like)}
    if not (len(structures) == 1 and jax.tree.all(jax.tree.map(fits, state, like))):
        raise ValueError(
            f"The function of a `Recurrent` must return a state like `initial`, {types(like)}; it "
            f"returned {types(state)}."
        )
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, like), y


def _where(chosen: Bool[Array, "..."], first: Any, second: Any) -> Any:
    """Chooses between two pytrees by their leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(_leading(chosen, b), a, b), first, second)


def _nan_where(failed: Bool[Array, "batch time"], y: Array) -> Array:
    if jnp.shape(y)[:2] != failed.shape:
        raise ValueError(
            f"The outputs of a `Recurrent` must have a row for each row and token of its input, "
            f"{failed.shape}; one has shape {jnp.shape(y)}."
        )
    return jnp.where(_leading(failed, y), jnp.nan, y) if _is_float(y) else y


def _leading(flags: Bool[Array, "..."], array: Array) -> Bool[Array, "..."]:
    return flags.reshape(flags.shape + (1,) * (jnp.ndim(array) - flags.ndim))


def _time_first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.inexact)

"""`prefill` and `step`: the parts of `generate`, for a loop of the caller's own."""

import functools
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Bool, Int

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries, in_form_of
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.checks import as_array, at_top_level, is_traced, numpy_for, under_jit
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.sharding import Placement, Split, keeping_layout, under_automatic_axes
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.decoding import features, model_check, own_loop, sizes
from flax_cached_attn.decoding.prefill import unknown_outputs
from flax_cached_attn.decoding.prompts import FEATURES, Prompts
from flax_cached_attn.decoding.runner import Outputs
from flax_cached_attn.errors import CacheError, CacheOverflowError, ModelContractError
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.options import (
    GenerateOptions,
    PrefillOptions,
    StepOptions,
    with_options,
)
from flax_cached_attn.generation.prefiller import Prefiller, finish
from flax_cached_attn.generation.step_checks import check_before_step
from flax_cached_attn.model.protocol import Model, Variables, adapt

# The model's outputs, and its cache.
Fed = tuple[Any, Any]


@overload
def prefill(model: Any, variables: Variables, inputs: Any, **options: Any) -> Fed: ...
@overload
def prefill(model: Any, inputs: Any, **options: Any) -> Fed: ...
@with_options(PrefillOptions)  # type: ignore[misc]
def prefill(model: Any, variables: Variables | None, inputs: Any, **options: Any) -> Fed:
    """Feeds prompts of any lengths. Returns each row's last outputs, `[batch, ...]`, and the cache.

    It proves the model and takes the fast path, as `generate` does, and compiles for a few widths
    of prompt. It works under `jit`, `scan`, `vmap` and `grad`.

    Args:
        model: A linen or NNX module that maps `[batch, time, ...]` inputs to `[batch, time, ...]`
            outputs, through this package's layers. Either may be a pytree of such arrays.
        variables: A linen model's variables. Leave it out for an NNX model.
        inputs: Those inputs; or a list of rows of any lengths, such as lists of ids.

    Example:
        >>> import jax, jax.numpy as jnp, flax.linen as nn, flax_cached_attn as fca
        >>> attention = fca.SelfAttention(2, decode=True, rope=fca.Rotary())
        >>> model = nn.Sequential([nn.Embed(50, 16), attention, nn.Dense(50)])
        >>> variables = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
        >>> logits, cache = fca.prefill(model, variables, [[5, 0, 6], [7]], max_length=32)
        >>> logits, cache = fca.step(model, variables, fca.sample(logits), cache=cache)
        >>> logits.shape, fca.cache_lengths(cache).tolist()
        ((2, 50), [4, 2])
    """
    own, given = PrefillOptions(**options), features.Inputs.of_prompts(inputs)
    shared = GenerateOptions.among(options).replace(prompt_kwargs=given.among(own.prompt_kwargs))
    if own.cache is not None and own.max_length is None:
        shared = shared.replace(max_length=model_check.capacity_of(own.cache))
    width = given.tokens.shape[1] if hasattr(given.tokens, "shape") else None
    work = functools.partial(_prefill, all_outputs=bool(own.all_outputs), width=width)
    layout = functools.partial(_layout, own.cache)
    modes: dict[str, Any] = {"differentiable": True, "in_own_loop": True, "layout": layout}
    return with_batch(work, model, variables, given.tokens, 0, shared, **modes)


def _prefill(batch: Batch, all_outputs: bool, width: int | None) -> Fed:
    """`width` is that of the caller's array, if the prompts came as one."""
    model, runner = Prefiller(batch), batch.runner
    width = width or batch.prompts.longest
    prompts = features.padded_with_last(batch.prompts.padded(width))
    capacity = _checked_capacity(model, batch, prompts)
    slots = capacity or sizes.bucket(prompts.longest)
    if batch.traced or all_outputs or FEATURES in prompts.kwargs or model.info.has_segments:
        cache, outputs = _in_stretches(model, batch, prompts, slots, all_outputs)
    else:
        cache, outputs, *_ = finish(model.prefill(runner, prompts, slots))
    if all_outputs:
        outputs = own_loop.in_columns(outputs, _real_columns(batch, width))
    if is_traced(prompts.lengths):
        cache, outputs = own_loop.with_bad_rows(cache, outputs, _bad_padding(batch))
    plain, given = model.returned(cache, slots, longest=0), batch.options.cache
    cache = runner.model.export_cache(plain) if given is None else in_form_of(given, plain)
    return _handed_back(batch.placement, outputs.aux, cache)


def _handed_back(placement: Placement, outputs: Any, cache: Cache) -> Fed:
    """On a mesh every device gets all of the outputs, as it does from a traced call."""
    if placement.mesh is None:
        return outputs, cache
    whole = jax.device_put(outputs, NamedSharding(placement.mesh, PartitionSpec()))
    return whole, placement.hand_back(cache)


def _checked_capacity(model: Prefiller, batch: Batch, prompts: Prompts) -> int | None:
    """Raises unless the prompts can be fed. Returns the capacity, or `None` if nothing has one."""
    info, runner, capacity = model.info, batch.runner, None
    if any(entry.resizable for entry in info.entries.values()):
        capacity = batch.options.max_length or info.limit(resizable=True)
        if not capacity:
            raise CacheError(
                "`prefill` needs `max_length`: the most tokens that a row is to hold, with those "
                "of later steps. Pass it, or a `cache` to continue."
            )
    _check_ids(features.ids_in(prompts, info), info.vocabulary if runner.model.is_bundled else None)
    if not info.has_segments:  # A row that starts again may be fed more than it has room for.
        _check_room(model, prompts, capacity)
    elif runner.gives_positions:
        raise ModelContractError(
            f"{runner.model.name} gives its layers `segment_ids`, and the `positions` that "
            "`prefill` gives it would not start again with them. Take them from `Positions`."
        )
    model.check_loop(runner, prompts, model_check.horizon(info, capacity))
    return capacity


def _check_ids(ids: Int[Any, "batch time *codebooks"], vocabulary: int | None) -> None:
    if not is_traced(ids) and ids.min() < 0:
        raise ValueError(
            f"Prompt {np.argwhere(ids < 0)[0, 0]} holds the id {ids.min()}. If it is padding, say "
            "so with `prompt_lengths` or `attention_mask`. If the model gives negative numbers a "
            "meaning, pass its inputs in a dict, whose integers are not taken for ids."
        )
    if vocabulary is not None:
        Prompts(ids, np.zeros(len(ids), np.int32)).check_ids(vocabulary)


def _check_room(model: Prefiller, prompts: Prompts, capacity: int | None) -> None:
    try:
        model.check_fits(prompts, np.zeros(len(prompts), np.int32))
    except CacheOverflowError as error:
        remedy = f"Pass `max_length={error.needed}`, and more for the steps that follow."
        limit = f"the capacity is {capacity}. {remedy}"
        if error.needed > (positions := model.positions or error.needed):
            limit = f"the model has {positions} positions. Use a shorter input."
        raise CacheOverflowError(
            f"With these prompts a row would hold {error.needed} tokens, but {limit}", error.needed
        ) from None


def _in_stretches(
    model: Prefiller, batch: Batch, prompts: Prompts, slots: int, all_outputs: bool
) -> tuple[PackedCache, Any]:
    """Feeds the prompts. Returns the cache, and the last outputs or a list of each stretch's.

    Under `jit` there is one stretch. Otherwise each chunk is one, so that few widths compile.
    """
    info, longest, runner = model.info, prompts.longest, model.prepared(batch.runner)
    (start, _), _ = model.start(runner, prompts, slots)
    start = model.with_groups(start, prompts)
    chunk = model.chunk_width(longest, len(prompts), all_outputs)
    is_int8 = any(x.scale is not None for entry in info.entries.values() for x in entry.stored)
    # Integers carry no gradient from one chunk to the next.
    if info.sees_ahead or info.has_segments or (batch.traced and is_int8):
        chunk = max(chunk, sizes.bucket(longest, 1))
    else:
        chunk = model.unbroken(prompts, chunk)
    if is_staged := batch.traced and under_jit():
        chunk = sizes.even_chunk(longest, chunk)

    def feed(chunk: int) -> tuple[PackedCache, Any]:
        cache, as_before, parts = start, keeping_layout(start), []
        last: Outputs | None = None
        if not all_outputs:
            last = batch.placement.adopt(unknown_outputs(info, len(prompts), np))
        size = longest if is_staged else chunk
        for first in range(0, longest, size):
            stretch = _stretch(prompts, first, size)
            cache, outputs = own_loop.feed(runner, as_before(cache), stretch, last, chunk, info)
            parts.append(outputs)
            last = None if all_outputs else outputs
        return cache, parts if all_outputs else last

    return model.in_width(feed, chunk, longest)


def _stretch(prompts: Prompts, first: int, size: int) -> Prompts:
    """So many columns of the prompts. Those past the end repeat the last."""
    starts = np.full(len(prompts), first, np.int32)
    columns = prompts.tokens, dict(prompts.kwargs), prompts.block_ids
    tokens, kwargs, blocks = jax.tree.map(lambda x: read_columns(x, starts, size), columns)
    return Prompts(tokens, (prompts.lengths - first).clip(0, size), kwargs, None, blocks)


def _bad_padding(batch: Batch) -> Bool[Any, " batch"]:
    """The rows whose traced length or mask would have raised. They have been fed nothing."""
    if batch.options.cache is None:
        return batch.prompts.lengths == 0
    if (mask := batch.options.attention_mask) is not None:
        return (as_array(mask) != 0).sum(1) != batch.prompts.lengths
    return as_array(batch.options.prompt_lengths) != batch.prompts.lengths


def _real_columns(batch: Batch, width: int) -> Bool[Any, "batch width"]:
    if (mask := batch.options.attention_mask) is not None:
        return as_array(mask) != 0
    lengths = batch.prompts.lengths
    return numpy_for(lengths).arange(width)[None] < lengths[:, None]


@overload
def step(model: Any, variables: Variables, inputs: Any, *, cache: Cache, **options: Any) -> Fed: ...
@overload
def step(model: Any, inputs: Any, *, cache: Cache, **options: Any) -> Fed: ...
@with_options(StepOptions)  # type: ignore[misc]
def step(
    model: Any, variables: Variables | None, inputs: Any, *, cache: Cache, **options: Any
) -> Fed:
    """Feeds one position of each row. Returns its outputs, `[batch, ...]`, and the cache.

    It proves the model and takes the fast path, as `generate` does. It works under `jit`, `scan`,
    `vmap` and `grad`. A row whose id is negative, as one from `sample` may be, is flagged.

    Args:
        model: A linen or NNX module, as for `prefill`.
        variables: A linen model's variables. Leave it out for an NNX model.
        inputs: An array of `[batch, ...]` with no axis of time, or a pytree of them.
        cache: From `prefill`, `init_cache` or an earlier step. Its memory is reused, so go on with
            the cache that is returned. A row that `with_lengths` gives 0 is left as it is.
    """
    own, adapted = StepOptions(**options), adapt(model, variables, options.get("method"))
    inputs = features.checked_position(inputs)
    keywords = PackedTree.pack(_keywords(own))
    arguments, explicit = (adapted, cache, inputs, keywords), ExplicitAxes.of(adapted, inputs)
    check_before_step(cache)
    if not at_top_level():

        def traced(arguments: tuple[Model, Cache, Any, PackedTree]) -> Fed:
            return own_loop.step(*arguments, own.check_model, None, explicit)

        return under_automatic_axes(traced, arguments, functools.partial(_layout, cache))
    placement = Placement.of_mesh(adapted, None)
    if placement.mesh is None:
        return own_loop.step(*arguments, own.check_model, None, explicit)
    with placement.active():
        arguments = placement.adopt(arguments)
        split, as_before = _split_of(arguments[1], placement), keeping_layout(arguments[1])
        outputs, cache = own_loop.step(*arguments, own.check_model, split, explicit)
        return _handed_back(placement, outputs, as_before(cache))


def _split_of(cache: Cache, placement: Placement) -> Split | None:
    """That of the cache's keys, so that no step moves them, however its inputs are laid out."""
    keys = [entry.key.data for entry in entries(cache).values() if entry.holds_keys]
    if placement.split is None or not keys:
        return placement.split
    spec = tuple(keys[0].sharding.spec)
    return Split.of_spec(placement.split.mesh, (spec + (None,) * (keys[0].ndim - len(spec)))[-4:])


def _keywords(options: StepOptions) -> dict[str, dict[str, Any]]:
    """The model's keywords that were given. Usually there are none, which costs nothing to pack."""
    names = "model_kwargs", "row_kwargs", "prompt_kwargs"
    return {name: dict(given) for name in names if (given := getattr(options, name))}


def _layout(cache: Cache | None) -> tuple[PartitionSpec, Any]:
    """Of a traced call's results. A given cache keeps its own, as the carry of a loop must."""
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, cache)
    return PartitionSpec(), PartitionSpec() if cache is None else specs

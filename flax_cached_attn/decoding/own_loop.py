"""The compiled programs of `prefill` and `step`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache import counters, operations
from flax_cached_attn.cache.entry import BAD_ARGUMENT, OUT_OF_STEP, Cache, by_rows
from flax_cached_attn.cache.leaves import entries, in_form_of
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.decoding import features, model_check
from flax_cached_attn.decoding.inspection import ModelInfo, inspected
from flax_cached_attn.decoding.prefill import in_chunks
from flax_cached_attn.decoding.prompts import Prompts, checked_kwargs
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model.programs import program
from flax_cached_attn.model.protocol import Model


@program(static=(4, 5), donate_argnums=1)
def feed(
    runner: Runner,
    packed: PackedCache,
    prompts: Prompts,
    last: Outputs | None,
    chunk: int,
    info: ModelInfo,
) -> tuple[PackedCache, Outputs]:
    """Feeds a stretch of the prompts.

    Returns the cache, and `last` with the last outputs of the rows that had tokens in this stretch.
    If `last` is `None`, it returns the outputs of every token.
    """
    is_bad = features.has_negative_id(prompts, info)
    cache = operations.with_fault(packed.cache, is_bad, BAD_ARGUMENT)
    runner, lengths = runner.with_prompts(prompts), prompts.lengths
    cache, outputs = in_chunks(runner, cache, prompts.tokens, lengths, chunk, last is not None)
    if last is not None:
        outputs = outputs.map(lambda new, old: by_rows(lengths > 0, new, old), last)
    return PackedCache.of(cache), outputs


@program(donate_argnums=0)
def with_bad_rows(
    packed: PackedCache, outputs: Outputs, rows: Bool[Array, " batch"]
) -> tuple[PackedCache, Outputs]:
    return packed.changed(operations.with_fault, rows, BAD_ARGUMENT), outputs.with_nan(rows)


@program()
def in_columns(parts: list[Outputs], is_real: Bool[Array, "batch width"]) -> Outputs:
    """Joins the stretches' outputs, and moves each row's to the columns of its real tokens."""
    rows, sources = jnp.arange(len(is_real))[:, None], is_real.cumsum(1) - 1

    def placed(*stretches: Array) -> Array:
        moved = jnp.concatenate(stretches, axis=1).at[rows, sources].get(mode="clip")
        return by_rows(~is_real, jnp.zeros((), moved.dtype), moved)

    return jax.tree.map(placed, *parts)


@program(static=(4, 5, 6), donate_argnums=1)
def step(
    model: Model,
    given: Any,
    inputs: Any,
    keywords: PackedTree,
    proves: bool,
    split: Split | None,
    explicit: ExplicitAxes | None,
) -> tuple[Any, Any]:
    """Feeds one position of each row. Returns the outputs, and the cache in the form of `given`.

    The model and the cache are checked as this is traced, so a later call pays nothing for that.
    """
    kwargs = keywords.unpack()
    position = features.Inputs.of_position(inputs)
    batch = len(position.tokens)
    prompt_kwargs = checked_kwargs(position.among(kwargs.get("prompt_kwargs")), (batch, 1))
    prompts = Prompts(position.tokens, np.ones(batch, np.int32), prompt_kwargs)
    runner = Runner.of(
        model, batch, kwargs.get("model_kwargs"), kwargs.get("row_kwargs"), prompt_kwargs
    )
    runner = runner.replace(in_own_loop=True, split=split, explicit=explicit)
    try:
        runner, info = inspected(runner, batch)
    except Exception as error:
        _ask_about_time(error, inputs)
        raise
    cache = model.import_cache(given)
    length = model_check.horizon(info, model_check.check_cache_fits(info, cache, batch))
    runner = model_check.proved(runner, info, length) if proves else runner
    model_check.check_steps(runner, prompts, length)

    lengths = _lengths_of_step(cache, batch)
    is_bad = features.has_negative_id(prompts, info) & (lengths > 0)
    cache = operations.with_fault(cache, is_bad, BAD_ARGUMENT)
    cache = operations.with_fault(cache, operations.rows_out_of_step(cache), OUT_OF_STEP)
    cache = PackedCache.of(operations.with_lengths(cache, lengths)).cache
    outputs, cache = runner.with_prompts(prompts).feed(
        cache, prompts.tokens, lengths, in_prompt=jnp.zeros(batch, jnp.int32), continues=True
    )
    return outputs.map(lambda x: x[:, 0]).aux, in_form_of(given, cache)


def _ask_about_time(error: Exception, inputs: Any) -> None:
    """Adds to an error that may come from inputs with an axis of time, as `apply` takes them."""
    may_have_time = all(
        leaf.ndim > 1 and (leaf.shape[1] == 1 or jnp.issubdtype(leaf.dtype, jnp.integer))
        for leaf in jax.tree.leaves(inputs)
    )
    if not may_have_time or getattr(error, "breach", None):
        return
    question = (
        "`step` takes one position of each row, with no axis of time. If that is the second axis "
        f"of {jax.tree.map(jnp.shape, inputs)}, drop it, or feed several with `prefill(cache=)`."
    )
    if isinstance(error, ModelContractError):
        error.args = (f"{question} Otherwise: {error}",)
    else:
        error.add_note(question)


def _lengths_of_step(cache: Cache, batch: int) -> Int[Array, " batch"]:
    """1 for each row, or 0 for one that `with_lengths` leaves as it is."""
    entry = next(iter(entries(cache).values()))
    lengths, _ = counters.real_run(entry, None, entry.index.shape, 1)
    return jnp.asarray(lengths).reshape(-1, batch)[0]

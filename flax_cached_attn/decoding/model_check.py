"""Puts the model of a generation to the proof."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache import operations
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.trees import absorb_changes
from flax_cached_attn.decoding.inspection import ModelInfo, inspected, resized
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner, arguments_of
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model import waiting
from flax_cached_attn.model.protocol import AttentionLog, PassFlags
from flax_cached_attn.proof.masks import Request
from flax_cached_attn.proof.traces import Inputs, Subject, types_of
from flax_cached_attn.proof.verdict import Proof

# A cache that has only rings sets no limit.
_LENGTH_FOR_RINGS = 1024


def checked(runner: Runner, batch: int, proves: bool) -> tuple[Runner, ModelInfo, Proof | None]:
    """The runner with what its model's trial and proof have settled; and those two."""
    runner, info = inspected(runner, batch)
    if not proves or runner.model.is_bundled:
        return runner, info, None
    proof = prove(runner, info)
    runner = runner.replace(drops_masks=proof.drops_masks, renews_keys=proof.renews_keys)
    if runner.in_own_loop and proof.builds_masks:
        watches = proof.masks.follow_tokens(lambda: _subject(runner, info))
        runner = runner.replace(watches_masks=watches)
    return runner, info, proof


def check_cache_fits(info: ModelInfo, cache: Cache, batch: int) -> int | None:
    """Raises unless the model can continue this cache with so many rows. Returns its capacity."""
    found = entries(cache)
    if found.keys() == {f"cache/{path}" for path in info.entries}:
        raise CacheError('This is the whole state that `apply` returned; pass `state["cache"]`.')
    operations.check_same_layers(info.entries, found, "`cache` does not fit the model")
    if (shape := next(iter(found.values())).batch) != (batch,):
        raise CacheError(
            f"`cache` has batch shape {shape}, but there are {batch} prompts. "
            "Choose or repeat its rows with `select_rows`."
        )
    return capacity_of(cache)


def capacity_of(cache: Cache) -> int | None:
    """The greatest of its layers' capacities; `None` if it has only rings and the like."""
    return max((x.limit for x in entries(cache).values() if x.resizable), default=None)


def horizon(info: ModelInfo, capacity: int | None) -> int:
    """The length to check a model for, if its caller may go on for as long as the cache lets it."""
    return min(capacity or _LENGTH_FOR_RINGS, info.limit(resizable=False) or 2**31)


def prove(runner: Runner, info: ModelInfo) -> Proof:
    """Raises unless the model can be cached in short calls, its masks aside. It is proved once."""
    if info.proof is None:
        try:
            with waiting.compiling():
                info.proof = Proof(_subject(runner, info))
        except ModelContractError as error:
            for path in list(_other_state(runner, info))[:1]:
                error.args = (f"{runner.model.explain_other_state(path)} {error}",)
            raise
    return info.proof


def check_request(
    prepared: Callable[[], Runner], info: ModelInfo, prompts: Prompts, new: int, held: int
) -> None:
    """Raises unless the model's branches and masks hold for the prompts and `new` more tokens.

    Args:
        prepared: Gives the model, with a row for each prompt. Most checks do not need it.
        info: With its proof.
        prompts: Or whole texts.
        new: The most tokens that a row may add.
        held: The most that a row of a continued cache already holds.
    """

    def request() -> Request:
        whole = prompts.extended(np.zeros((len(prompts), new + 1), np.int32), np.int32(new))
        inputs = _inputs(prepared().with_prompts(whole), whole.tokens)
        return Request(inputs, prompts.lengths, Groups(whole.prefix_lengths, whole.block_ids))

    @functools.cache
    def subject() -> Subject:
        return _subject(prepared(), info)

    info.proof.lengths.check(subject, held + prompts.longest + new)
    if info.proof.builds_masks:
        has_groups = prompts.prefix_lengths is not None or prompts.block_ids is not None
        info.proof.masks.check(subject, request, held, prompts.longest, new, has_groups)


def check_steps(runner: Runner, info: ModelInfo, position: Prompts, length: int) -> None:
    """Likewise for steps like this one, until a row holds `length` tokens."""
    if runner.watches_masks:  # Its layers see to it that no token is taken for padding.
        subject = functools.cache(lambda: _subject(runner, info))
        info.proof.lengths.check(subject, length)
        info.proof.masks.check_for_real_tokens(subject, length)
    else:
        check_request(lambda: runner, info, position, length - 1, 0)


def _inputs(runner: Runner, tokens: Any) -> Inputs:
    return Inputs((runner.model, runner.kwargs), runner.row_kwargs, tokens, runner.prompt_kwargs)


def _subject(runner: Runner, info: ModelInfo) -> Subject:
    abstract = _abstract(runner, info)

    def call(inputs: Inputs, flags: PassFlags, log: AttentionLog) -> tuple[Any, Any]:
        model, kwargs = inputs.shared
        own = abstract.replace(model=model, kwargs=kwargs, row_kwargs=inputs.rows)
        keywords = own.row_keywords(
            inputs.tokens, inputs.logits_at, inputs.positions, inputs.extras
        )
        try:
            return own.apply(flags, inputs.cache, inputs.tokens, keywords, log)
        finally:
            absorb_changes(abstract)

    tokens = jax.ShapeDtypeStruct((_batch(info), 1), jnp.int32)
    limit = min(filter(None, map(info.limit, (False, True))), default=None)
    types = _inputs(abstract, tokens)._replace(cache=info.shapes)
    return Subject(runner.model.name, call, types, limit, info.takes_logits_at, info.numbers)


def _batch(info: ModelInfo) -> int:
    return next(iter(info.entries.values())).batch[0]


def _abstract(runner: Runner, info: ModelInfo) -> Runner:
    """Its types, for the batch of the trial pass."""
    rows = jax.tree.map(lambda leaf: resized(leaf, 0, _batch(info)), runner.per_row)
    return types_of(runner.replace(**rows))


def _other_state(runner: Runner, info: ModelInfo) -> dict[str, Any]:
    """By path, what the model would write outside the cache if every collection let it."""

    def written(runner: Runner, tokens: Any) -> dict[str, Any]:
        keywords = runner.kwargs.unpack() | runner.row_keywords(tokens)
        return runner.model.other_state(*arguments_of(tokens, keywords))

    tokens = jax.ShapeDtypeStruct((_batch(info), 1), jnp.int32)
    try:
        return jax.eval_shape(written, _abstract(runner, info), tokens)
    except Exception:  # such as a model that then trains, and wants a key for its dropout
        return {}
    finally:
        absorb_changes(runner)

"""Puts the model of a generation to the proof."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache import operations
from flax_cached_attn.cache.allocation import resized
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.trees import absorb_changes
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner, arguments_of
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model import waiting
from flax_cached_attn.proof.masks import Request
from flax_cached_attn.proof.traces import Inputs, Trial, types_of
from flax_cached_attn.proof.verdict import Proof

# A cache that has only rings sets no limit.
_LENGTH_FOR_RINGS = 1024


def proved(runner: Runner, info: ModelInfo, length: int) -> Runner:
    """The runner with its model's proof, which is made once. The bundled models need none.

    Raises unless one pass over `length` tokens is sound, its masks aside.
    """
    if runner.model.is_bundled:
        return runner
    if info.proof is None:
        trial = Trial(runner.model.name, info.shapes, info.draws, info.takes_any_batch)
        try:
            with waiting.compiling():
                info.proof = Proof(trial, runner.subject, length)
        except ModelContractError as error:
            for path in list(_other_state(runner, trial.batch))[:1]:
                error.args = (f"{runner.model.explain_other_state(path)} {error}",)
            raise
    masks = info.proof.masks(runner.subject, length) if runner.in_own_loop else None
    return runner.replace(proof=info.proof, watches_masks=bool(masks and masks.follow_tokens))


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


def check_request(
    proof: Proof, prepared: Callable[[], Runner], prompts: Prompts, new: int, held: int
) -> None:
    """Raises unless the model's branches and masks hold for the prompts and `new` more tokens.

    Args:
        proof: The model's.
        prepared: Gives the model, with a row for each prompt. Most checks do not need it.
        prompts: Or whole texts.
        new: The most tokens that a row may add.
        held: The most that a row of a continued cache already holds.
    """

    def request() -> Request:
        whole = prompts.extended(np.zeros((len(prompts), new + 1), np.int32), np.int32(new))
        runner = prepared().with_prompts(whole)
        shared = runner.model, runner.kwargs
        inputs = Inputs(shared, runner.row_kwargs, whole.tokens, runner.prompt_kwargs)
        return Request(inputs, prompts.lengths, Groups(whole.prefix_lengths, whole.block_ids))

    if masks := proof.masks(lambda: prepared().subject(), held + prompts.longest + new):
        has_groups = prompts.prefix_lengths is not None or prompts.block_ids is not None
        masks.check(request, held, prompts.longest, new, has_groups)


def check_steps(runner: Runner, position: Prompts, length: int) -> None:
    """Likewise for steps like this one, until a row holds `length` tokens."""
    if runner.proof is None:
        return
    if not runner.watches_masks:
        check_request(runner.proof, lambda: runner, position, length - 1, 0)
    elif masks := runner.proof.masks(runner.subject, length):
        masks.check_for_real_tokens(length)  # Its layers see that no token is taken for padding.


def _other_state(runner: Runner, batch: int) -> dict[str, Any]:
    """By path, what the model would write outside the cache if every collection let it."""

    def written(runner: Runner, tokens: Any) -> dict[str, Any]:
        keywords = runner.kwargs.unpack() | runner.row_keywords(runner.inputs(tokens, {}))
        return runner.model.other_state(*arguments_of(tokens, keywords))

    rows = jax.tree.map(lambda leaf: resized(leaf, 0, batch), runner.per_row)
    tokens = jax.ShapeDtypeStruct((batch, 1), jnp.int32)
    try:
        return jax.eval_shape(written, types_of(runner.replace(**rows)), tokens)
    except Exception:  # such as a model that then trains, and wants a key for its dropout
        return {}
    finally:
        absorb_changes(runner)

"""Puts the model of a generation to the proof."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.core.trees import absorb_changes
from flax_cached_attn.decoding.inspection import ModelInfo, resized
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model import waiting
from flax_cached_attn.model.protocol import AttentionLog, PassFlags
from flax_cached_attn.proof.masks import Request
from flax_cached_attn.proof.traces import Inputs, Subject, types_of
from flax_cached_attn.proof.verdict import Proof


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
        return runner.model.other_state((tokens,), keywords)

    tokens = jax.ShapeDtypeStruct((_batch(info), 1), jnp.int32)
    try:
        return jax.eval_shape(written, _abstract(runner, info), tokens)
    except Exception:  # such as a model that then trains, and wants a key for its dropout
        return {}
    finally:
        absorb_changes(runner)

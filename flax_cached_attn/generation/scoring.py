"""`score`: the log-probabilities of given continuations."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from jaxtyping import Float, Int

from flax_cached_attn.core.checks import (
    as_array,
    integers,
    is_traced,
    numpy_for,
    per_row,
    to_host,
    under_jit,
)
from flax_cached_attn.core.columns import first_columns, with_width
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import ratings, sizes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.ratings import RatingOptions, Ratings
from flax_cached_attn.decoding.result import Scores
from flax_cached_attn.generation import stems
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.options import (
    GenerateOptions,
    PromptOptions,
    ScoreOptions,
    TokenIds,
    with_options,
)
from flax_cached_attn.generation.prefiller import Prefiller, finish
from flax_cached_attn.model.protocol import Variables
from flax_cached_attn.sampling.row_options import stack_padded

# The slices of one call keep about so many of the longest prompt's worth of stems for one another.
_KEPT_STEMS = 4


@overload
def score(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    continuations: TokenIds,
    **options: Any,
) -> Scores: ...
@overload
def score(model: Any, prompts: TokenIds, continuations: TokenIds, **options: Any) -> Scores: ...
@with_options(ScoreOptions)  # type: ignore[misc]
def score(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    continuations: TokenIds,
    **options: Any,
) -> Scores:
    """How likely the model finds each continuation after its prompt.

    Equal prompts are prefilled once, and so is what different prompts start with. It works under
    `jit` and `grad`, where only equal prompts are, and traced ones only by `num_samples`. Logits
    are computed a chunk at a time, in the backward pass too.

    Args:
        model: A linen or NNX module, as for `generate`.
        variables: A linen model's variables. Leave it out for an NNX model.
        prompts: Non-empty lists of ids, or an array.
        continuations: Lists of ids, or an array: `num_samples` for each prompt.
    """
    own = ScoreOptions(**options)
    shared = GenerateOptions.among(options, PromptOptions)
    shared = shared.replace(has_aux=own.has_aux, prefix_cache=own.prefix_cache)
    others = continuations, own.continuation_lengths, own.temperature, own.num_samples, own.entropy
    return with_batch(_score, model, variables, prompts, 0, shared, *others, differentiable=True)


class _Pairs(NamedTuple):
    """Continuations, each with the number of its prompt."""

    parents: Int[np.ndarray, " n"]
    following: Prompts
    temperature: Float[Any, "n 1 1"]

    def select(self, rows: Int[np.ndarray, " n"]) -> "_Pairs":
        return jax.tree.map(lambda leaf: leaf[rows], self)


def _score(
    batch: Batch, given: Any, lengths: Any, temperature: Any, num_samples: int, entropy: bool
) -> Scores:
    copies = sizes.copies_of_each("num_samples", num_samples, len(batch))
    model, parents = Prefiller(batch), batch.parents.repeat(copies)
    following = _continuations(given, lengths, len(parents))
    batch.prompts.check_ids(model.info.vocabulary)
    following.check_ids(model.info.vocabulary, "Continuation", "`continuation_lengths`")
    fed = (following.lengths - 1).clip(0)
    known = np.zeros(len(parents), int) if is_traced(fed) else following.lengths
    model.check_fits(batch.prompts, known, is_scored=True)
    model.check_request(batch.runner, batch.prompts, max(following.longest - 1, 0))
    if model.checks_answers:
        rows = batch.of_prompts(parents)
        model.check_request(rows.runner, rows.prompts.extended(following.tokens, fed), 0)

    # A model that takes only one batch size is given all the prompts, in their order.
    is_free = model.info.takes_any_batch and not batch.runner.explicit
    parents = _first_equal_prompts(batch)[parents] if is_free else parents
    pairs = _Pairs(parents, following, _temperatures(temperature, len(batch), copies))
    options = RatingOptions(bool(entropy), model.info.backend)
    if batch.traced:
        rated = _rate_differentiably(model, batch, pairs, options)
    else:
        # Many pairs go in slices, in each of which the prompts start alike and are about as long.
        lengths = batch.prompts.lengths[parents]
        size = (
            sizes.rows_to_score(int((lengths + following.lengths).max()))
            if is_free
            else len(parents)
        )
        order = np.arange(len(parents))
        if is_free:
            order = np.lexsort((parents, -lengths, _families(batch.prompts)[parents]))
        slices = np.split(order, range(size, len(order), size))
        if len(slices) > 1:
            model.keep_stems(
                _KEPT_STEMS * model.info.bytes_of_a_row(sizes.bucket(int(lengths.max())))
            )
        parts = [_rate(model, batch, pairs.select(rows), options) for rows in slices]
        rated = jax.tree.map(lambda *x: np.concatenate(x)[order.argsort()], *parts)
    scores = _scores(rated, following.lengths)
    if model.info.finds_blocks and not batch.traced:
        for row in np.flatnonzero(np.isnan(scores.logprobs).any(-1))[:1]:
            raise ValueError(
                f"Continuation {row} has no score. Unless the model's logits are NaN, it holds a "
                "block of several tokens (`block_ids`), or continues a block of its prompt. Such "
                "tokens see one another, so they cannot be predicted: put them in the prompt."
            )
    return batch.placement.hand_back(scores)


class _Rows(NamedTuple):
    """The rows that rate some pairs. Those that have none are idle.

    Attributes:
        batch: Of the distinct prompts.
        pairs: One for each row, which names a prompt of `batch`.
        places: The row of each pair that was given.
        copies: So many adjacent rows share the keys of a prompt. With 1, each has its own.
    """

    batch: Batch
    pairs: _Pairs
    places: Int[np.ndarray, " n"]
    copies: int

    @classmethod
    def of(cls, model: Prefiller, batch: Batch, given: _Pairs, pads: bool) -> "_Rows":
        """With `pads`, the numbers of prompts and of rows come from the ladder."""
        distinct, forks, counts = np.unique(given.parents, return_inverse=True, return_counts=True)
        new = given.following.longest
        shares = model.shares(batch.of_prompts(distinct).prompts, new)
        copies = sizes.copies_for(counts) if shares else 1
        # Each prompt's pairs take the first rows of its groups.
        idle_before = np.cumsum(-counts % copies) - -counts % copies
        places = np.argsort(np.argsort(forks, kind="stable")) + idle_before[forks]
        prompts, rows = len(distinct), int((counts + -counts % copies).sum())
        if pads:
            width = batch.prompts.longest + new
            prompts, rows = (model.padded_size(n, width) for n in (prompts, rows))
            rows -= rows % copies
        # An idle row repeats the last pair before it.
        sources = np.argsort(places)[np.searchsorted(np.sort(places), np.arange(rows), "right") - 1]
        pairs = given._replace(parents=forks.astype(np.int32)).select(sources)
        lengths = pairs.following.lengths * np.isin(np.arange(rows), places).astype(np.int32)
        pairs = pairs._replace(following=pairs.following.replace(lengths=lengths))
        # An idle prompt would have NaN logits, which could reach a gradient.
        numbers = np.resize(distinct, prompts) if batch.traced else distinct
        return cls(batch.of_prompts(numbers, prompts), pairs, places, copies)


def _rate(model: Prefiller, batch: Batch, given: _Pairs, options: RatingOptions) -> Ratings:
    """On the host, a chunk at a time."""
    batch, (forks, following, temperature), places, copies = _Rows.of(model, batch, given, True)
    before, rest = batch.prompts.longest, max(following.longest - 1, 0)
    # Where each prompt has one continuation, in its own row, the prefill's cache serves as it is.
    is_forked = (
        copies > 1 or not np.array_equal(forks[places], places) or len(forks) != len(batch.prompts)
    )
    width = sizes.bucket(before + rest + 1)
    first_width = sizes.bucket(before) if is_forked else width
    cache, last, *_ = finish(
        model.prefill(batch.runner, batch.prompts, first_width, batch.versions[0])
    )
    chunk = model.chunk_width(rest, len(forks), all_logits=True)
    tokens = with_width(following.tokens, rest + chunk + 1)
    parts = [ratings.rate_first(last, forks, tokens[:, :1], temperature, options)]
    if rest and is_forked:
        width = sizes.own_slots(rest) if copies > 1 else width
        cache = model.forked(cache, forks[::copies], width, copies)
    runner, as_before = model.prepared(batch.runner.select(forks)), keeping_layout(cache)
    for i in range(0, rest, chunk):
        some = tokens[:, i : i + chunk + 1], following.lengths - 1 - i
        cache, part = ratings.rate_chunk(runner, as_before(cache), *some, temperature, options)
        parts.append(jax.tree.map(to_host, part))

    def joined(*columns: Any) -> np.ndarray:
        whole = np.concatenate([*map(to_host, columns)], axis=1)[places]
        return with_width(whole, following.tokens.shape[1])

    return jax.tree.map(joined, *parts)


def _rate_differentiably(
    model: Prefiller, batch: Batch, given: _Pairs, options: RatingOptions
) -> Ratings:
    """In one program. Outside `jit`, its shapes come from the ladder, so that it is reused."""
    pads, time = not under_jit(), given.following.tokens.shape[1]
    batch, (forks, following, temperature), places, copies = _Rows.of(model, batch, given, pads)
    before, after = batch.prompts.longest, time
    if pads:
        before, after = (model.capacity(sizes.bucket(n, 32)) for n in (before, after))
    prompts, after = batch.prompts.padded(before), max(after, time)

    prompt_chunk = sizes.even_chunk(before, model.chunk_width(before, len(prompts)))
    prompt_chunk = model.unbroken(prompts, prompt_chunk)
    chunk = sizes.even_chunk(after - 1, model.chunk_width(after - 1, len(forks), all_logits=True))
    runners = batch.runner.with_prompts(prompts), batch.runner.select(forks)
    empty = model.empty(len(prompts), before if copies > 1 else before + after)
    rated = ratings.rate_differentiably(
        tuple(map(model.prepared, runners)),
        model.with_groups(empty, prompts),
        (prompts.tokens, prompts.lengths),
        None if not pads and np.array_equal(forks, np.arange(len(prompts))) else forks,
        with_width(following.tokens, after),
        following.lengths,
        temperature,
        copies,
        prompt_chunk,
        chunk,
        options,
    )
    is_in_order = np.array_equal(places, np.arange(len(places)))
    rows = slice(len(places)) if is_in_order else places
    return jax.tree.map(lambda leaf: leaf[rows, :time], rated)


def _scores(rated: Ratings, lengths: Any) -> Scores:
    xp, width = numpy_for(rated, lengths), rated.logprobs.shape[1]
    logprobs, entropy, aux = jax.tree.map(
        lambda x: first_columns(x, lengths), (rated.logprobs, rated.entropy, rated.aux)
    )
    logprobs = xp.where(((lengths >= 0) & (lengths <= width))[:, None], logprobs, np.float32("nan"))
    is_greedy = first_columns(rated.is_likeliest & ~xp.isnan(logprobs), lengths, True).all(-1)
    return Scores(logprobs=logprobs, is_greedy=is_greedy, entropy=entropy, aux=aux)


def _temperatures(given: Any, prompts: int, copies: int) -> Float[Any, "n 1 1"]:
    values = as_array(given).astype(np.float32)
    values = values.repeat(copies) if values.shape == (prompts,) else values
    is_valid = (values > 0) & (values < np.inf)
    if is_traced(values):  # Traced code cannot raise, so the row's scores become NaN.
        values = jax.numpy.where(is_valid, values, np.float32("nan"))
    elif not is_valid.all():
        raise ValueError(f"The `temperature` of `score` must be above 0, got {values.tolist()}.")
    return per_row("temperature", values, (prompts * copies,))[:, None, None]


def _continuations(given: Any, lengths: Any, batch: int) -> Prompts:
    if hasattr(given, "shape"):
        tokens = integers("continuations", given)
        most = np.full(tokens.shape[:1], tokens.shape[-1] if tokens.ndim else 0, np.int32)
    elif isinstance(given, Sequence) and given and all(np.ndim(row) == 1 for row in given):
        tokens = stack_padded([integers("continuations", row) for row in given], 0)
        tokens = with_width(tokens, max(tokens.shape[1], 1))
        most = np.array([len(row) for row in given], np.int32)
    else:
        raise TypeError(f"`continuations` must be lists or an array of ids, got {given!r:.60}.")
    if tokens.ndim != 2 or len(tokens) != batch or not tokens.shape[1]:
        raise ValueError(
            f"`continuations` has shape {tokens.shape}; expected rows of ids, {batch} in all: "
            "`num_samples` for each prompt. To give a prompt several, list it once and pass "
            "`num_samples`, or repeat it and leave that out."
        )
    name = "continuation_lengths"
    lengths = most if lengths is None else per_row(name, integers(name, lengths), (batch,))
    if not is_traced(lengths) and ((lengths < 0) | (lengths > most)).any():
        raise ValueError(f"`{name}` is {lengths.tolist()}, but the rows have {most.tolist()}.")
    return Prompts(first_columns(tokens, lengths), lengths)


def _first_equal_prompts(batch: Batch) -> Int[np.ndarray, " batch"]:
    """For each row, the first with the same prompt and arguments, as far as that can be seen."""
    prompts = batch.prompts
    if is_traced(prompts):
        return np.arange(len(prompts))
    arrays = prompts.replace(tokens=None), batch.runner.row_kwargs
    return stems.first_equal_rows(len(prompts), arrays, prompts.rows())


def _families(prompts: Prompts) -> Int[np.ndarray, " batch"]:
    """A number for the prompts that may have a stem in common, and -1 for all that have none."""
    starts = [row[: stems.SHORTEST] for row in prompts.rows()]
    first = stems.first_equal_rows(len(prompts), None, starts)
    whole = stems.first_equal_rows(len(prompts), None, prompts.rows())
    return np.where(np.isin(first, first[first != whole]), first, -1)

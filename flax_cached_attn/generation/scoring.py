"""`score`: the log-probabilities of given continuations."""

from collections.abc import Sequence
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.core.checks import integers, is_traced, per_row, to_host
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import prefill, sizes
from flax_cached_attn.decoding.chunked_gradients import scan_chunks
from flax_cached_attn.decoding.columns import read_columns
from flax_cached_attn.decoding.prompts import Prompts, with_width
from flax_cached_attn.decoding.result import Scores
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.options import ScoreOptions, TokenIds, with_options
from flax_cached_attn.generation.prefiller import Prefiller
from flax_cached_attn.model.programs import program
from flax_cached_attn.model.protocol import Variables
from flax_cached_attn.sampling.draws import greedy
from flax_cached_attn.sampling.row_options import stack_padded

# A token's log-probability, and whether it is the likeliest.
Rated = tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]


@overload
def score(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    continuations: TokenIds,
    **options: Unpack[ScoreOptions],
) -> Scores: ...
@overload
def score(
    model: Any, prompts: TokenIds, continuations: TokenIds, **options: Unpack[ScoreOptions]
) -> Scores: ...
@with_options  # type: ignore[misc]
def score(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    continuations: TokenIds,
    **options: Unpack[ScoreOptions],
) -> Scores:
    """How likely the model finds each continuation after its prompt.

    Equal prompts are prefilled once, unless they are traced. With arrays it works under `jit` and
    `grad`. Logits are computed a chunk at a time, in the backward pass too.

    Args:
        model: A linen or NNX module, as for `generate`.
        variables: A linen model's variables. Leave it out for an NNX model.
        prompts: Non-empty lists of ids, or an array.
        continuations: As many lists of ids, or an array.
    """
    given = {**options, "continuations": continuations}
    return with_batch(_score, model, variables, prompts, 0, given)


def _score(batch: Batch) -> Scores:
    following = _continuations(batch.options, batch.size)
    is_eager = not is_traced(batch.runner, batch.prompts, following, jax.device_put(0))
    parents = _first_equal_prompts(batch)
    if not is_eager:
        return _scores(*_rate(batch, parents, following, traced=True), following.lengths)

    # Many pairs go in slices, in each of which the prompts are about as long.
    longest = int((batch.prompts.lengths + following.lengths).max())
    size = min(batch.size, sizes.rows_to_score(longest))
    order = np.lexsort((parents, -batch.prompts.lengths))
    logprobs, best = np.zeros(following.tokens.shape, np.float32), following.tokens < 0
    for first in range(0, batch.size, size):
        rows = np.resize(order[first : first + size], size)
        part = following.select(rows)
        rated = _rate(batch, parents[rows], part.padded(max(part.longest, 1)), traced=False)
        for whole, values in zip((logprobs, best), rated, strict=True):
            whole[rows] = with_width(to_host(values), whole.shape[1])
    scores = _scores(logprobs, best, following.lengths)
    return batch.placement.hand_back(jax.device_put(scores, batch.placement.device))


def _rate(batch: Batch, parents: np.ndarray, following: Prompts, traced: bool) -> Rated:
    """Rates each row of `following` after the prompt that `parents` names."""
    distinct, forks = np.unique(parents, return_inverse=True)
    prompts, placement = batch.prompts.select(distinct), batch.placement
    if not traced and len(parents) < batch.size:
        # Slices differ in their number of prompts, and each number compiles the prefill.
        extra = sizes.bucket(len(distinct), 1) - len(distinct)
        distinct = np.pad(distinct, (0, extra), mode="edge")
        prompts = batch.prompts.select(distinct)
    given = batch.runner.select(distinct)
    model = Prefiller(given, len(distinct), placement, check_model=batch.options["check_model"])
    for ids in (prompts, following):
        ids.check_ids(model.info.vocabulary, "Prompt" if ids is prompts else "Continuation")
    new = 0 if is_traced(following.lengths) else np.maximum(following.lengths - 1, 0)
    model.check_fits(batch.prompts.select(parents), np.broadcast_to(new, len(parents)))
    width = prompts.longest + following.longest

    runner = model.runner
    if traced:
        # Unlike generation, this keeps the gradients of the model's arguments.
        runner = given.replace(explicit=runner.explicit, split=runner.split)
        model.check_model(model.runner, model.info, prompts, 0)
        cache, _, _ = model.restore(given, prompts, model.empty(width))
        chunk = model.for_prefixes(
            prompts, _chunk(prompts.longest, len(distinct), model, logits=False)
        )
        cache, logits = _prefill_differentiably(runner, cache, prompts, chunk)
    else:
        cache, logits, *_ = model.prefill(prompts)
        cache = model.widened(cache, sizes.bucket(width), 1)
    if not np.array_equal(forks, np.arange(len(distinct))):
        cache = prefill.copy_rows(cache, forks.astype(np.int32), None, runner.split)
        runner, logits = runner.select(forks), logits[forks]

    tokens, lengths = following.tokens, following.lengths
    rated, rest = [_rated(logits[:, None], tokens[:, :1])], tokens.shape[1] - 1
    chunk = _chunk(rest, len(tokens), model, exact=traced)
    tokens = with_width(tokens, 1 + -(-rest // chunk) * chunk)
    chunks = [(tokens[:, i : i + chunk + 1], lengths - 1 - i) for i in range(0, rest, chunk)]
    if traced and chunks:
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *chunks)
        _, outputs = scan_chunks(_rate_chunk, runner, cache, stacked)
        rated.append(jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(len(tokens), -1), outputs))
    for inputs in [] if traced else chunks:
        as_before = keeping_layout(cache)
        cache, outputs = _rate_chunk_in_place(runner, cache, inputs)
        cache = as_before(cache)
        rated.append(jax.tree.map(to_host, outputs))
    join = jnp.concatenate if traced else lambda parts, axis: np.hstack([*map(to_host, parts)])
    return jax.tree.map(lambda *parts: join(parts, axis=1)[:, : rest + 1], *rated)


def _chunk(
    tokens: int, batch: int, model: Prefiller, logits: bool = True, exact: bool = True
) -> int:
    """With `exact`, shapes follow the caller's anyway, so the chunks need hardly any padding."""
    each = model.info.vocabulary if logits or not model.info.takes_logits_at else 0
    chunk = model.capacity(sizes.chunk_width(max(tokens, 1), batch, each))
    return -(-tokens // -(-tokens // chunk)) if exact and tokens else chunk


def _prefill_differentiably(
    runner: Runner, cache: Any, prompts: Prompts, chunk: int
) -> tuple[Any, Float[Array, "batch vocab"]]:
    starts = np.arange(0, prompts.longest, chunk, dtype=np.int32)
    fixed = runner.with_prompts(prompts), jnp.asarray(prompts.tokens), jnp.asarray(prompts.lengths)
    columns = starts[:, None] + np.arange(chunk, dtype=np.int32)[None]
    cache, logits = scan_chunks(_prefill_chunk, fixed, cache, columns)
    last = (prompts.lengths - 1) // chunk
    logits = logits[last, np.arange(len(last))]
    valid = ((prompts.tokens >= 0) & (prompts.tokens < logits.shape[-1])).all(-1)
    return cache, jnp.where((valid & (prompts.lengths > 0))[:, None], logits, jnp.nan)


def _prefill_chunk(fixed: Any, cache: Any, columns: Int[Array, " chunk"]) -> tuple[Any, Array]:
    runner, tokens, lengths = fixed
    fed, chunk = jnp.full_like(lengths, columns[0]), len(columns)
    counts = jnp.clip(lengths - fed, 0, chunk)
    logits, cache = runner.feed(cache, read_columns(tokens, fed, chunk), counts, in_prompt=fed)
    return cache, logits[:, 0]


def _rate_chunk(runner: Runner, cache: Any, inputs: tuple[Array, Array]) -> tuple[Any, Rated]:
    """Feeds all but the last of these tokens, and rates all but the first."""
    tokens, left = inputs
    counts = jnp.clip(left, 0, tokens.shape[1] - 1)
    logits, cache = runner.feed(cache, tokens[:, :-1], counts, last_only=False)
    is_real = jnp.arange(logits.shape[1])[None] < counts[:, None]
    return cache, _rated(jnp.where(is_real[..., None], logits, 0), tokens[:, 1:])


_rate_chunk_in_place = program(donate_argnums=1)(_rate_chunk)


@jax.jit
def _rated(logits: Float[Array, "batch time vocab"], tokens: Int[Array, "batch time"]) -> Rated:
    # A traced id that is out of range gives NaN.
    ids = jnp.where(tokens < 0, logits.shape[-1], tokens)[..., None]
    chosen = jnp.take_along_axis(logits, ids, axis=-1, mode="fill")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1), greedy(logits) == tokens


def _scores(logprobs: Any, best: Any, lengths: Any) -> Scores:
    xp = jnp if is_traced(logprobs, lengths) else np
    real = np.arange(logprobs.shape[1])[None] < lengths[:, None]
    valid = ((lengths >= 0) & (lengths <= logprobs.shape[1]))[:, None]
    logprobs = xp.where(valid, xp.where(real, logprobs, 0), np.nan).astype(np.float32)
    return Scores(logprobs=logprobs, is_greedy=((best & ~xp.isnan(logprobs)) | ~real).all(-1))


def _continuations(options: Any, batch: int) -> Prompts:
    given, lengths = options["continuations"], options["continuation_lengths"]
    if hasattr(given, "shape"):
        tokens = integers("continuations", given)
        most = np.full(tokens.shape[:1], tokens.shape[-1] if tokens.ndim else 0, np.int32)
    elif isinstance(given, Sequence) and given and all(np.ndim(row) == 1 for row in given):
        tokens = stack_padded([integers("continuations", row) for row in given], 0)
        most = np.array([len(row) for row in given], np.int32)
    else:
        raise TypeError(f"`continuations` must be lists or an array of ids, got {given!r:.60}.")
    if tokens.ndim != 2 or len(tokens) != batch or not tokens.shape[1]:
        raise ValueError(
            f"`continuations` has shape {tokens.shape}; expected one for each of the {batch} "
            "prompts, and some tokens. Repeat a prompt to give it several."
        )
    name = "continuation_lengths"
    lengths = most if lengths is None else per_row(name, integers(name, lengths), (batch,))
    if not is_traced(lengths) and ((lengths < 0) | (lengths > most)).any():
        raise ValueError(f"`{name}` is {lengths.tolist()}, but the rows have {most.tolist()}.")
    real = np.arange(tokens.shape[1])[None] < lengths[:, None]
    return Prompts((jnp if is_traced(tokens, lengths) else np).where(real, tokens, 0), lengths)


def _first_equal_prompts(batch: Batch) -> Int[np.ndarray, " batch"]:
    """For each row, the first with the same prompt and arguments, as far as that can be seen."""
    arrays = jax.tree.leaves((batch.prompts, batch.runner.row_kwargs))
    has_keys = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in arrays)
    # A model that names mesh axes may need its batch size, for them to divide.
    if is_traced(arrays) or has_keys or batch.runner.explicit:
        return np.arange(batch.size)
    arrays, first = list(map(to_host, arrays)), dict[bytes, int]()
    keys = (b"".join(array[row].tobytes() for array in arrays) for row in range(batch.size))
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])

"""Beam search, with the scores of transformers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn._checks import as_array, count, is_traced, to_host
from flax_cached_attn._sharding import Placement, keeping_layout, under_automatic_axes, while_loop
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.generation.beam_cache import follow_parents
from flax_cached_attn.generation.loop import resized
from flax_cached_attn.generation.pacing import Pace
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.generation.programs import program
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.request import Request
from flax_cached_attn.generation.result import Beams
from flax_cached_attn.generation.sampling import Sampler
from flax_cached_attn.generation.sizes import MAX_BEAMS, copies_of_each
from flax_cached_attn.generation.state import Job, placed, window
from flax_cached_attn.model import Method


def beam_search(
    model: nn.Module,
    variables: Mapping[str, Any],
    prompts: Sequence[Sequence[int]] | Int[Array, "batch time"] | np.ndarray,
    max_new_tokens: int,
    *,
    num_beams: int = 4,
    length_penalty: float = 1.0,
    prompt_lengths: Any = None,
    attention_mask: Any = None,
    repetition_penalty: Any = None,
    processors: Sequence[Callable[..., Array]] = (),
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    method: Method = None,
    model_kwargs: Mapping[str, Any] | None = None,
    row_kwargs: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
    prefix_cache: PrefixCache | None = None,
    check_model: bool = True,
) -> Beams:
    """The `num_beams` best continuations of each prompt that a beam of that width finds.

    A score is the sum of log-probabilities over `length ** length_penalty`. The search stops only
    when no live beam could still beat a finished one, which transformers calls
    `early_stopping="never"`. The penalty and the processors act on log-probabilities. The other
    arguments are as for `generate`.
    """
    return under_automatic_axes(lambda arguments: _begin(**arguments), dict(locals()))


def _begin(
    *,
    model: nn.Module,
    variables: Mapping[str, Any],
    prompts: Any,
    prompt_lengths: Any,
    attention_mask: Any,
    num_beams: int,
    length_penalty: float,
    eos_id: Any,
    **options: Any,
) -> Beams:
    new = count("max_new_tokens", options["max_new_tokens"])
    penalty = as_array(length_penalty).astype(np.float32)
    if penalty.ndim or not (is_traced(penalty) or np.isfinite(penalty)):
        raise ValueError(f"`length_penalty` must be one finite number, got {length_penalty!r}.")
    others = [options[name] for name in ("cache", "model_kwargs", "row_kwargs")]
    placement = Placement.of(variables, prompts, others)
    prompts = Prompts.of(prompts, prompt_lengths, attention_mask)
    beams = copies_of_each("num_beams", num_beams, len(prompts.tokens), MAX_BEAMS)
    scoring = {name: options.pop(name) for name in ("processors", "pad_id", "repetition_penalty")}
    with placement.active():
        request = Request(model, variables, prompts, placement, **options)
        job = Job(
            runner=request.runner.forked(beams),
            sampler=placement.adopt(Sampler.of(request.batch, beams, **scoring)),
            eos_ids=request.eos_ids(eos_id),
            max_new_tokens=np.int32(new),
            flush=np.bool_(False),
            backend=request.layout.backend,
        )
        width = request.sizes.stage_widths()[-1]
        cache, logits = request.prefill()
        cache = request.widened(cache, width, beams)
        without_model = dataclasses.replace(job, runner=None)  # type: ignore[arg-type]
        search = _start(
            without_model, logits, prompts.padded(width), prompts.lengths, penalty, beams
        )
        search = _to_the_end(job, cache, search, prompts.lengths, penalty)
        found = _new_tokens(search.finished, prompts.lengths, job.sampler.pad_id)
        return placement.hand_back(dataclasses.replace(found, tokens=resized(found.tokens, new)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Search:
    """Live beams with their summed log-probabilities, and the best finished ones."""

    tokens: Int[Array, "batch beam width"]
    sums: Float[Array, "batch beam"]
    parents: Int[Array, "batch beam"]
    finished: Beams
    open: Bool[Array, " batch"]
    step: Int[Array, ""]


def _to_the_end(job: Job, cache: Cache, search: _Search, lengths: Any, penalty: Any) -> _Search:
    """Searches in runs short enough to be interrupted."""
    pace, left = Pace(), int(job.max_new_tokens) - 1  # type: ignore[arg-type]
    traced, as_before = is_traced(job, cache, search), keeping_layout((search, cache))
    while True:
        steps = left if traced else pace.steps
        search, cache = as_before(_search(job, cache, search, lengths, penalty, np.int32(steps)))
        if (left := left - steps) <= 0:
            return search
        pace.wait_for(search.open)
        if not to_host(search.open).any():
            return search


@program(static=(5,))
def _start(
    job: Job,
    logits: Float[Array, "batch vocab"],
    prompts: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    beams: int,
) -> _Search:
    """The search after its first token."""
    batch = len(prompts)
    tokens = jnp.repeat(prompts[:, None], beams, axis=1)
    nothing, zeros = jnp.full((batch, beams), -jnp.inf, jnp.float32), jnp.zeros_like(tokens[..., 0])
    search = _Search(
        tokens=tokens,
        sums=nothing.at[:, 0].set(0),  # at first, all beams are the same one
        parents=zeros,
        finished=Beams(tokens=tokens, lengths=zeros, scores=nothing),
        open=jnp.ones(batch, bool),
        step=jnp.int32(0),
    )
    return _extend(job, lengths, penalty, search, jnp.repeat(logits, beams, axis=0))


@program(donate_argnums=1)
def _search(
    job: Job,
    cache: Cache,
    search: _Search,
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    steps: Int[Array, ""],
) -> tuple[_Search, Any]:
    """Makes up to `steps` steps, while the search of some prompt is open."""
    batch, beams, width = search.tokens.shape
    shared, last_step = cache_lengths(cache) - (search.step - 1), search.step + steps

    def step(carry: tuple[_Search, Any]) -> tuple[_Search, Any]:
        search, cache = carry
        parents = (search.parents + beams * jnp.arange(batch, dtype=jnp.int32)[:, None]).ravel()
        cache = follow_parents(cache, parents, shared, search.step - 1, job.backend)
        at = jnp.repeat(lengths, beams) + search.step - 1
        last = window(search.tokens.reshape(-1, width), at, 1)
        logits, cache = job.runner.feed(cache, last, jnp.ones_like(at))
        return _extend(job, lengths, penalty, search, logits[:, 0]), cache

    def goes_on(carry: tuple[_Search, Any]) -> Array:
        return carry[0].open.any() & (carry[0].step < last_step)

    return while_loop(goes_on, step, (search, cache))


def _extend(
    job: Job, start: Array, penalty: Array, search: _Search, logits: Float[Array, "rows vocab"]
) -> _Search:
    batch, beams, width = search.tokens.shape
    vocabulary, length = logits.shape[-1], search.step + 1
    known = jnp.repeat(start, beams) + search.step
    logprobs = job.sampler.process(
        jax.nn.log_softmax(logits), search.tokens.reshape(-1, width), known
    )
    alive = search.sums[..., None] > -jnp.inf
    sums = jnp.where(alive, search.sums[..., None] + logprobs.reshape(batch, beams, -1), -jnp.inf)
    broken = search.open & ~(sums < jnp.inf).all((1, 2))

    # Enough candidates that `beams` of them go on even if every EOS is among the best.
    wanted = min((1 + len(job.eos_ids)) * beams, beams * vocabulary)
    sums, choices = lax.top_k(sums.reshape(batch, -1), wanted)
    parents, new = choices // vocabulary, choices % vocabulary
    tokens = _take(search.tokens, parents).reshape(-1, width)
    tokens = placed(tokens, jnp.repeat(start, wanted) + search.step, new.reshape(-1, 1))
    tokens = tokens.reshape(batch, wanted, width)
    ends = (new[..., None] == job.eos_ids[None, None]).any(-1) | (length == job.max_new_tokens)

    counted = ends & (jnp.arange(wanted)[None] < beams) & search.open[:, None]
    scores = jnp.where(counted, sums / length.astype(jnp.float32) ** penalty, -jnp.inf)
    ended = Beams(tokens=tokens, lengths=jnp.full_like(new, length), scores=scores)
    pool = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, ended)
    best = lax.top_k(pool.scores, beams)[1]
    finished = jax.tree.map(lambda x: _take(x, best), pool)
    scores = jnp.where(broken[:, None], jnp.nan, finished.scores)

    sums, going = lax.top_k(jnp.where(ends, -jnp.inf, sums), beams)
    # Sums only fall, so a live beam does best at the length that its penalty favours most.
    favoured = jnp.where(penalty > 0, job.max_new_tokens, length).astype(jnp.float32)
    return _Search(
        tokens=_take(tokens, going),
        sums=sums,
        parents=_take(parents, going),
        finished=dataclasses.replace(finished, scores=scores),
        open=search.open & (sums[:, 0] / favoured**penalty > scores[:, -1]),
        step=length,
    )


def _take(array: Array, beams: Int[Array, "batch n"]) -> Array:
    return array[jnp.arange(len(array))[:, None], beams]


@program()
def _new_tokens(found: Beams, start: Int[Array, " batch"], pad_id: Int[Array, ""]) -> Beams:
    lengths, width = jnp.where(found.scores > -jnp.inf, found.lengths, 0), found.tokens.shape[-1]
    tokens = jax.vmap(window, (1, None, None), 1)(found.tokens, start, width)
    real = jnp.arange(width)[None, None] < lengths[..., None]
    return Beams(tokens=jnp.where(real, tokens, pad_id), lengths=lengths, scores=found.scores)

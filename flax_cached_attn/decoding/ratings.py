"""The compiled programs of `score`, which rate given tokens."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.operations import select_rows, sharing_prompts
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.columns import first_columns, with_width
from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.chunked_gradients import scan_chunks
from flax_cached_attn.decoding.prefill import in_chunks, with_valid_ids
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.model.programs import program
from flax_cached_attn.sampling.peaks import Peak

Temperature = Float[Array, "batch 1 1"]


class RatingOptions(NamedTuple):
    """Whether entropies are wanted, and the backend of the model's attention layers."""

    entropy: bool
    backend: str


class Ratings(NamedTuple):
    """For each token. Those of padding mean nothing."""

    logprobs: Float[Array, "batch time"]
    is_likeliest: Bool[Array, "batch time"]
    entropy: Float[Array, "batch time"] | None
    aux: Any


@program(static=(4,))
def rate_first(
    last: Outputs,
    forks: Int[Array, " batch"],
    tokens: Int[Array, "batch 1"],
    temperature: Temperature,
    options: RatingOptions,
) -> Ratings:
    """Rates each row's first token, by the last outputs of the prompt that `forks` names."""
    return _rated(last.map(lambda x: x[forks, None]), tokens, temperature, options)


@program(static=(5,), donate_argnums=1)
def rate_chunk(
    runner: Runner,
    packed: PackedCache,
    tokens: Int[Array, "batch chunk+1"],
    left: Int[Array, " batch"],
    temperature: Temperature,
    options: RatingOptions,
) -> tuple[PackedCache, Ratings]:
    """Feeds up to `left` of these tokens but not the last, and rates all but the first."""
    outputs, cache = _feed_chunk(runner, packed.cache, tokens, left)
    rate = _rated if sizes.on_accelerator() else _rated_by_column
    return PackedCache.of(cache), rate(outputs, tokens[:, 1:], temperature, options)


@program(static=(7, 8, 9, 10))
def rate_differentiably(
    runners: tuple[Runner, Runner],
    empty: PackedCache,
    prompts: tuple[Int[Array, "prompts width"], Int[Array, " prompts"]],
    forks: Int[Array, " batch"] | None,
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, " batch"],
    temperature: Temperature,
    copies: int,
    prompt_chunk: int,
    chunk: int,
    options: RatingOptions,
) -> Ratings:
    """Prefills the prompts with the first runner, forks them, and rates with the second.

    If `copies` is over 1, so many adjacent rows share the keys of a prompt.
    """
    cache, last = in_chunks(runners[0], empty.cache, *prompts, prompt_chunk)
    last = with_valid_ids(last, jnp.where(prompts[1][:, None], prompts[0], -1))
    if forks is not None:
        cache, last = select_rows(cache, forks[::copies]), last.map(lambda x: x[forks])
    if copies > 1:
        cache = sharing_prompts(cache, copies, tokens.shape[1])
    first = _rated(last.map(lambda x: x[:, None]), tokens[:, :1], temperature, options)
    if (time := tokens.shape[1]) == 1:
        return first
    offsets = range(0, time - 1, chunk)
    tokens = with_width(tokens, 1 + len(offsets) * chunk)
    chunks = jnp.stack([tokens[:, i : i + chunk + 1] for i in offsets])
    left = jnp.stack([lengths - 1 - i for i in offsets])
    rate = functools.partial(_rate_chunk, runners[1], temperature, options)
    _, rest = scan_chunks(rate, cache, (chunks, left))

    def joined(first: Array, rest: Array) -> Array:
        rest = rest.swapaxes(0, 1).reshape(len(first), -1, *first.shape[2:])
        return jnp.concatenate([first, rest], axis=1)[:, :time]

    return jax.tree.map(joined, first, rest)


def _rate_chunk(
    runner: Runner,
    temperature: Temperature,
    options: RatingOptions,
    cache: Cache,
    chunk: tuple[Int[Array, "batch chunk+1"], Int[Array, " batch"]],
) -> tuple[Cache, Ratings]:
    tokens, left = chunk
    outputs, cache = _feed_chunk(runner, cache, tokens, left)
    # Whatever a model gives for padding must not reach a gradient.
    outputs = outputs.map(lambda x: first_columns(x, left))
    return cache, _rated(outputs, tokens[:, 1:], temperature, options)


def _feed_chunk(
    runner: Runner, cache: Cache, tokens: Int[Array, "batch chunk+1"], left: Int[Array, " batch"]
) -> tuple[Outputs, Cache]:
    counts = jnp.clip(left, 0, tokens.shape[1] - 1)
    return runner.feed(cache, tokens[:, :-1], counts, last_only=False, is_scored=True)


def _rated_by_column(
    outputs: Outputs,
    tokens: Int[Array, "batch time"],
    temperature: Temperature,
    options: RatingOptions,
) -> Ratings:
    """`_rated`, a position at a time. On a CPU, XLA would otherwise copy all the logits thrice."""

    def rate(column: Int[Array, ""]) -> Ratings:
        logits, token = (
            lax.dynamic_slice_in_dim(x, column, 1, 1) for x in (outputs.logits, tokens)
        )
        return _rated(Outputs(logits, None), token, temperature, options)

    columns = lax.map(rate, jnp.arange(tokens.shape[1]))
    return jax.tree.map(lambda x: x[..., 0].T, columns)._replace(aux=outputs.aux)


def _rated(
    outputs: Outputs,
    tokens: Int[Array, "batch time"],
    temperature: Temperature,
    options: RatingOptions,
) -> Ratings:
    peak = Peak(outputs.logits, options.backend)
    # The derivative of `-inf / temperature` is infinite, and would make the whole gradient NaN.
    is_forbidden = outputs.logits == -jnp.inf
    # Measured from the peak, so that neither large logits nor a tiny temperature lose precision.
    logits = jnp.where(is_forbidden, 0, outputs.logits - peak.logit[..., None]) / temperature
    logits = jnp.where(is_forbidden, -jnp.inf, logits)
    log_mass = Peak(logits, options.backend).log_mass
    # A traced id that is out of range gives NaN.
    ids = jnp.where(tokens < 0, logits.shape[-1], tokens)[..., None]
    chosen = jnp.take_along_axis(logits, ids, axis=-1, mode="fill")[..., 0]
    entropy = None
    if options.entropy:
        chances = jnp.exp(logits - log_mass[..., None])
        entropy = log_mass - (chances * jnp.where(logits == -jnp.inf, 0, logits)).sum(-1)
    return Ratings(chosen - log_mass, peak.token == tokens, entropy, outputs.aux)

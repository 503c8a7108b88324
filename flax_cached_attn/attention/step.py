"""One pass of attention as a pure function: rotate, append to the cache, attend."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention import segments
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache import counters, storage
from flax_cached_attn.cache.entry import Entry, Linear, Ring
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What is fixed when compiling. `window` is the most that a query sees, in a chunk too."""

    rope: Rotary | None
    window: int | None
    chunk_size: int | None
    value_dim: int | None
    scale: float
    softcap: float | None
    precision: Any
    backend: str
    split: Split | None
    peeks: bool = False
    returns_kv: bool = False
    mask_is_over_new_tokens: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """One call's arrays. The mask has its heads third, like the rest, to be split like them.

    Attributes:
        key: `None` in a layer that reads another's, as is `value`.
        positions: For the rotary embedding, in place of the tokens' positions in their rows.
    """

    query: Float[Array, "*batch time heads key_dim"]
    key: Float[Any, "*batch time kv_heads key_dim"]
    value: Float[Any, "*batch time kv_heads value_dim"]
    lengths: Any
    mask: Bool[Array, "*batch time #heads keys"] | None
    positions: Int[Array, "*batch time"] | None = None
    groups: Groups = dataclasses.field(default_factory=Groups)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class KV:
    """All that the queries of one call attend to. `return_kv` gives it, and `shared_kv` takes it.

    Attributes:
        call: For a kernel, but for what is a query's own.
        index: How many tokens each row held before.
        failed: The real tokens of the rows that have a fault.
        layout: The `window`, `chunk_size` and `value_dim` of the layer that made it.
        starts: If that layer moved each row's real tokens to the left, from which column.
    """

    call: Call
    index: Int[Array, " batch"]
    positions: Int[Array, "batch time"]
    failed: Bool[Array, "batch time"]
    groups: Groups
    layout: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    starts: Int[Array, " batch"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreTerms:
    """What joins the scores of every row alike, as the fields of `Call` with these names."""

    bias: Float[Array, "heads distances"] | None = None
    sinks: Float[Array, " heads"] | None = None


Source = Linear | Ring | KV | None
Stepped = tuple[Float[Array, "*batch time heads value_dim"], Linear | Ring | None, KV | None]


def step(
    options: StepOptions,
    source: Source,
    tokens: Tokens,
    terms: ScoreTerms,
    kernel: Callable[[Call], Array] | None = None,
) -> Stepped:
    """Causal attention of `tokens`. Returns the output, any new entry, and the `KV` if wanted.

    Args:
        options: What the layer's fields and the pass fix when compiling.
        source: The layer's cache, if it has one, or what another layer has shared.
        tokens: The new tokens.
        terms: The bias and the sinks.
        kernel: Runs in place of the backend, outside any `jit` of ours, so it may call Flax.
    """
    batch = tokens.lengths.shape

    def reshaped(source: Source, old: tuple[int, ...], new: tuple[int, ...], rest: Any) -> Any:
        def move(leaf: Array) -> Array:
            return leaf if old == new else leaf.reshape(new + leaf.shape[len(old) :])

        moved = source.map_rows(move) if isinstance(source, Entry) else source
        return jax.tree.map(move, rest), moved

    rows = (math.prod(batch),)
    tokens, source = reshaped(source, batch, rows, tokens)
    if kernel is None:
        output, entry, kv = attend_in_cache(options, source, tokens, terms)
    else:
        output, entry, kv = _step(options, kernel, source, tokens, terms)
    return *reshaped(entry, rows, batch, output), kv


# The layers of a model mostly look alike, and `jit` lets them share one trace. The proof knows
# this function by its name, and does not look inside.
@functools.partial(jax.jit, static_argnums=0)
def attend_in_cache(
    options: StepOptions, source: Source, tokens: Tokens, terms: ScoreTerms
) -> Stepped:
    kernel = functools.partial(dispatch.attend, backend=options.backend)
    local = functools.partial(_step, options, kernel)
    key = source.call.key.data if isinstance(source, KV) else tokens.key
    split = options.split or Split.of_keys(key)
    if split is None:
        return local(source, tokens, terms)
    rows, _, kv_heads, _ = key.shape
    split = split.fitted(rows, kv_heads)

    def as_tokens(term: Array) -> Array:
        """`[heads, ...]` becomes `[batch, 1, heads, ...]`, to be split as the tokens are."""
        return jnp.broadcast_to(term, (rows, 1, *term.shape))

    def share(source: Source, tokens: Tokens, terms: ScoreTerms) -> Stepped:
        return local(source, tokens, jax.tree.map(lambda term: term[0, 0], terms), split.heads)

    entry, kv = None if options.peeks or isinstance(source, KV) else source, None
    if options.returns_kv:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (source, tokens))
        kv = jax.eval_shape(functools.partial(_stored, options), *types)[0]
    like = tokens.query, entry, kv
    return split.run(share, like, source, tokens, jax.tree.map(as_tokens, terms))


def _step(
    options: StepOptions,
    kernel: Callable[[Call], Array],
    source: Source,
    tokens: Tokens,
    terms: ScoreTerms,
    head_axes: tuple[str, ...] = (),
) -> Stepped:
    """One device's share of `step`, where heads are split over the mesh axes `head_axes`."""
    kv, entry = _stored(options, source, tokens, head_axes)
    query, time = tokens.query, tokens.query.shape[1]
    if options.rope is not None:
        query = options.rope(query, kv.positions if tokens.positions is None else tokens.positions)
    ahead, behind = tokens.groups.over(kv.groups).spans(kv.index, time, options.chunk_size)
    call = dataclasses.replace(
        kv.call,
        query=query,
        mask=None if tokens.mask is None else tokens.mask.swapaxes(1, 2),
        bias=terms.bias,
        sinks=terms.sinks,
        ahead=ahead,
        behind=behind,
        mask_is_over_new_tokens=options.mask_is_over_new_tokens,
        scale=options.scale,
        softcap=options.softcap,
        precision=options.precision,
    )
    # A slice of a latent cache would be a copy of it, so all of a key serves as its value.
    output = jnp.where(kv.failed[..., None, None], jnp.nan, kernel(call)[..., : kv.layout[-1]])
    return output, entry, kv if options.returns_kv else None


def _stored(
    options: StepOptions, entry: Source, tokens: Tokens, head_axes: tuple[str, ...] = ()
) -> tuple[KV, Linear | Ring | None]:
    """Rotates the new keys and appends them. Returns what the queries read, and the new entry."""
    if isinstance(entry, KV):
        return entry, None
    key, time, after, unstored = tokens.key, tokens.key.shape[1], None, None
    steps = jnp.arange(time, dtype=jnp.int32)[None]
    index = offsets = jnp.zeros_like(tokens.lengths) if entry is None else entry.index
    positions = index[:, None] + steps if tokens.positions is None else tokens.positions
    key = key if options.rope is None else options.rope(key, positions)
    value = key if options.value_dim else tokens.value
    valid, written = (tokens.lengths >= 0) & (tokens.lengths <= time), None

    if entry is None:
        read = [Stored(x) for x in storage.with_finite_values(key, value)]
    else:
        dtype = entry.key.data.dtype
        bad = storage.out_of_range(key, value, dtype)
        new: tuple[Array, ...] = storage.with_finite_values(key, value, dtype)
        if options.value_dim:  # Stored values are finite, so here no key can carry a NaN.
            bad, new = ~jnp.isfinite(new[0]).all((2, 3)), new[1:]
        if bad is not None:
            rows = (bad & (steps < tokens.lengths[:, None])).any(-1)
            entry = counters.flag_out_of_range(entry, _on_any_device(rows, head_axes, entry.fault))
        after, starts, segment_ids = entry, None, tokens.groups.segment_ids
        if segment_ids is not None and not options.peeks:
            in_segments = segments.positions(segment_ids, index)
            after, starts = counters.before_last_segment(entry, in_segments, tokens.lengths)
        if options.peeks:
            valid, after = valid & (entry.fault == 0), None
        else:
            # Of several segments, only the last is kept.
            last = Run(tokens.lengths if starts is None else tokens.lengths - starts, starts, time)
            after, read, offsets, written = _appended(
                after, last.to_left(new), last.lengths, options.backend
            )
            valid = after.fault == 0
        if options.peeks or segment_ids is not None:  # The queries read the cache as it was.
            both = zip(entry.stored, (storage.encode(x, dtype) for x in new), strict=True)
            pairs = [
                (Stored(x.data, x.scale, y.straight_through), Stored(y.data, y.scale))
                for x, y in both
            ]
            read, unstored = [old for old, _ in pairs], (pairs[0][1], pairs[-1][1])
            offsets, written = entry.offsets, None

    call = Call(
        query=None,  # type: ignore[arg-type]
        key=read[0],
        value=read[-1],
        unstored=unstored,
        prompts=None if entry is None else entry.shared_prompts,
        offsets=offsets,
        # The very array that the writes take, by which `fusion/appends.py` knows that they belong.
        lengths=jnp.where(valid, tokens.lengths, 0) if written is None else written,
        window=options.window,
        uncached=entry is None,
    )
    is_padding = (steps >= tokens.lengths[:, None]) & (tokens.lengths >= 0)[:, None]
    return KV(
        call=call,
        index=index,
        positions=positions,
        failed=~(valid[:, None] | is_padding),
        groups=tokens.groups,
        layout=(options.window, options.chunk_size, options.value_dim),
    ), after


def _appended(
    entry: Linear | Ring, new: Sequence[Array], lengths: Int[Array, " batch"], backend: str
) -> tuple[Linear | Ring, list[Stored], Int[Array, " batch"], Int[Array, " batch"]]:
    """Writes these keys and values.

    Returns:
        The new entry; the keys and values that the queries read; the first query's position among
        those; and how many tokens each row has stored, which is 0 for a row with a fault.
    """
    after = counters.advance(entry, lengths, new[0].shape[1])
    written = after.index - entry.index
    append = functools.partial(
        storage.append, entry, offsets=entry.offsets, lengths=written, backend=backend
    )
    kept, read, offsets = zip(*map(append, entry.stored, new), strict=True)
    return after.with_stored(kept), list(read), offsets[0], written


def _on_any_device(
    flags: Bool[Array, " batch"], head_axes: tuple[str, ...], counter: Int[Array, " batch"]
) -> Bool[Array, " batch"]:
    """Joins the flags of the devices that share a counter, in our `shard_map` or a caller's."""
    flags_vary, counter_varies = (jax.typeof(x).mat.varying for x in (flags, counter))
    axes = (*head_axes, *sorted(flags_vary - counter_varies))
    return jax.lax.pmax(flags.astype(jnp.int32), axes) > 0 if axes else flags

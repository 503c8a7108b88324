"""What one call of an attention layer means, in any framework.

Each row has its own index. A call appends its real tokens at that index and attends over what
the row then holds, so a prompt, a chat's next turn, a draft and a single token are all the same
operation. This module decides what a call means and checks it; `step` and `cross` do it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.attention import cross, masked, segments, stand_ins
from flax_cached_attn.attention.layer_cache import LayerCache, Mode, call_lengths
from flax_cached_attn.attention.options import Heads, Options
from flax_cached_attn.attention.step import ScoreTerms, StepOptions, Tokens, step
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import StaticKeys
from flax_cached_attn.core.checks import integers, is_traced, per_row
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import bias_distances

Bias = Callable[[Int[Array, " n"]], Float[Array, "#heads n"]]
Queries = Float[Array, "*batch time heads key_dim"]
Output = Float[Array, "*batch time heads value_dim"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """A call's keywords as the caller gave them. `CachedAttention.__call__` documents each."""

    mask: Shaped[Array, "..."] | None = None
    mode: Mode = None
    lengths: Any = None
    bias: Bias | None = None
    sinks: Float[Array, " heads"] | None = None
    prefix_lengths: Any = None
    segment_ids: Any = None

    @property
    def go_beyond_flax(self) -> bool:
        """Whether they ask for something that a mask and `lengths` cannot express."""
        extras = (self.bias, self.sinks, self.prefix_lengths, self.segment_ids)
        return any(extra is not None for extra in extras)


class AttentionCall:
    """One call of a layer. It is made before the projections, and `attend` follows them.

    Attributes:
        cached: Whether the call goes through the cache.
        entry: What the cache holds for this layer, if anything.
        lengths: Each row's real tokens; `None` in an uncached call that was given none.
    """

    def __init__(
        self,
        options: Options,
        cache: LayerCache,
        shape: tuple[int, ...],
        arguments: Arguments,
        own_keys: bool = False,
    ) -> None:
        """Reads the cache.

        Args:
            options: The layer's fields.
            cache: The layer's access to its entry.
            shape: The `[*batch, time]` of the queries.
            arguments: The call's keywords.
            own_keys: Whether the queries and keys are known to come from one input.
        """
        self.options, self.cache, self.arguments = options, cache, arguments
        self.batch, self.time = shape[:-1], shape[-1]
        self.cached = cache.is_used(arguments.mode, self.time)
        self.causal = not options.static_kv and bool(
            self.cached or options.causal or options.window
        )
        self.segment_ids = segments.checked(arguments.segment_ids, shape, self.cached)
        self.entry = options.read(cache, self.batch, self.time) if self.cached else None
        if not self.cached and (own_keys or self.causal):
            cache.audit_uncached(arguments.mode, self.time)
        self.stands_in = self.cached and cache.flags.stand_ins
        if self.cached and cache.flags.drops_masks and not options.static_kv:
            self.arguments = dataclasses.replace(arguments, mask=None)
        self.lengths: Any = None
        if (self.cached or arguments.lengths is not None) and not self.stands_in:
            self.lengths = call_lengths(self.entry, arguments.lengths, self.batch, self.time)
        if options.static_kv and self.segment_ids is not None:
            raise ValueError(
                "`segment_ids` are for self-attention, and this layer has `static_kv`. Keep a "
                "segment from another's source with `mask`."
            )
        if arguments.prefix_lengths is not None and not self.causal:
            raise ValueError(
                "`prefix_lengths` loosens causal self-attention, and this call is not causal. "
                "Build the layer with `causal=True` in place of a causal mask."
            )

    @property
    def adds_to_mask(self) -> bool:
        """Whether an `attention_fn` would be wrong without the mask that it is given."""
        return self.causal or self.lengths is not None or self.segment_ids is not None

    def without_padding(
        self, query: Float[Array, "*batch time _"], *others: Any
    ) -> list[Float[Array, "*batch _ _"]]:
        """The inputs of the projections with zeros for padding, whose NaN would reach gradients."""
        if self.lengths is None:
            return [query, *others]
        real = masked.real_tokens(self.lengths, self.time)[..., None]
        own = not self.options.static_kv
        padded = [jnp.where(real, x, 0) if own and x.shape[-2] == self.time else x for x in others]
        return [jnp.where(real, query, 0), *padded]

    def positions(self) -> Int[Array, "*batch time"]:
        """Each query's position in its row, or in its segment."""
        if self.segment_ids is not None:
            return segments.positions(self.segment_ids)
        steps = jnp.broadcast_to(jnp.arange(self.time, dtype=jnp.int32), (*self.batch, self.time))
        positions = steps if self.entry is None else self.entry.index[..., None] + steps
        return stand_ins.POSITIONS.bind(positions) if self.stands_in else positions

    def attend(
        self,
        query: Queries,
        project: cross.Projection | None,
        attention: masked.Attention,
        *,
        precision: Any = None,
        needs_weights: bool = False,
        positions: Int[Array, "*batch time"] | None = None,
    ) -> Output:
        """Attends, and updates the cache.

        Args:
            query: The new tokens' queries.
            project: Computes the keys and values. A layer with `static_kv` calls it only when a
                row needs them, and may be given `None` once every row has them.
            attention: Ordinary masked attention, for what no kernel serves.
            precision: Of the matmuls.
            needs_weights: Whether everything must go through `attention`, because dropout or the
                caller needs the attention weights, which a kernel never holds.
            positions: For `rope`, in place of the tokens' own.
        """
        if self.stands_in:
            return stand_ins.attention(self, query, project, positions)
        options = self.options
        scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
        if is_traced(scale):  # as `1 / jnp.sqrt(head_dim)` is, under `jit`
            query, scale = (query * scale).astype(query.dtype), 1.0
        if options.scale is not None:
            attention = masked.with_scale(attention, float(scale))
        step_options = StepOptions(
            rope=options.rope,
            window=options.window,
            scale=float(scale),
            softcap=options.logit_softcap,
            precision=precision,
            backend=options.backend,
            split=self.cache.flags.split,
        )
        if options.static_kv and self.cached:
            return self._over_kept_keys(query, project, step_options, attention, needs_weights)
        if project is None:
            raise ValueError(
                "The keys and values are missing. Only a layer with `static_kv` can do without "
                "them, and only once its cache holds them."
            )
        key, value = project()
        if positions is None and self.segment_ids is not None:
            positions = self.positions()
        tokens = Tokens(query, key, value, self.lengths, None, positions, self.segment_ids)

        is_square = key.shape[-3] == self.time and not options.static_kv
        if not (is_square or options.static_kv) and (self.adds_to_mask or options.rope):
            raise ValueError(
                f"There are {self.time} queries and {key.shape[-3]} keys, but a cache, `causal`, "
                "`window`, `rope`, `lengths` and `segment_ids` are for self-attention. Build "
                "cross-attention with `static_kv=True` or `decode=False`, and hide its padding "
                "with `mask`."
            )
        if self.causal or (is_square and self.arguments.go_beyond_flax):
            return self._by_step(tokens, step_options, attention if needs_weights else None)
        tokens = dataclasses.replace(
            tokens, mask=self.arguments.mask, lengths=self.lengths if is_square else None
        )
        bias = self._bias_over_source(query, key.shape[-3])
        return masked.bidirectional(attention, tokens, options.rope, bias, self._sinks(query))

    def _by_step(
        self, tokens: Tokens, step_options: StepOptions, attention: masked.Attention | None
    ) -> Output:
        """Self-attention through a kernel, or through `attention` in a kernel's place."""
        query, entry, slots = tokens.query, None, None
        lengths = self.time if self.lengths is None else self.lengths
        lengths = jnp.full(self.batch, lengths, jnp.int32)
        prefix = self._prefix_lengths() if self.causal else lengths
        if self.cached:
            held, writes = self._entry_for(tokens.key, tokens.value)
            slots = None if self.options.window else held.capacity
            if prefix is not None:
                held = counters.with_prefix(held, prefix if writes else 0, self.cache.path)
            if writes:
                counters.check_room(held, self.lengths, self.cache.path)
                self.cache.before_appending(held, self.lengths, self.time)
                entry = held
                prefix = None if held.prefix is None else jnp.maximum(held.prefix - held.index, 0)
            elif self.cache.only_allocates:
                self.cache.write(held)
            else:
                self.cache.write(held := self.cache.checked_against_others(held))
                query = jnp.where((held.fault != 0)[..., None, None, None], jnp.nan, query)
        prefix = None if prefix is None or self.time == 1 else jnp.asarray(prefix)

        mask, over_new_tokens = masked.for_kernel(
            self.arguments.mask, query.shape, slots, entry is not None
        )
        # A model that was not told of the prefix may well pass a causal mask.
        is_from_cache = self.causal and self.arguments.prefix_lengths is None
        if mask is not None and prefix is not None and is_from_cache:
            mask = masked.opened_within(mask, prefix)
        bias = None
        if self.arguments.bias is not None:
            capacity = self.time if entry is None else entry.capacity
            distances = bias_distances(self.time, capacity, self.options.window, prefix is not None)
            bias = self._bias(query, distances)
        output, entry = step(
            dataclasses.replace(step_options, mask_is_over_new_tokens=over_new_tokens),
            entry,
            dataclasses.replace(
                tokens, query=query, lengths=lengths, mask=mask, prefix_lengths=prefix
            ),
            ScoreTerms(bias, self._sinks(query)),
            None if attention is None else self._as_kernel(attention),
        )
        if entry is not None:
            self.cache.write(entry)
        return output

    def _entry_for(self, key: Heads, value: Heads) -> tuple[Any, bool]:
        """The layer's entry or a new one, and whether this call stores its tokens there."""
        options, cache, mode = self.options, self.cache, self.arguments.mode
        if self.entry is not None:
            entry = options.with_heads(self.entry, key, value, self.entry.capacity)
            options.check_heads(cache, entry, key, value)
            return entry, not cache.only_allocates
        capacity = cache.flags.max_length or options.max_length
        entry = options.empty_entry(
            key, value, capacity or (0 if cache.flags.unsized else self.time)
        )
        if cache.only_allocates:
            return entry, False
        sized_by_input = mode is None and cache.input_gives_size
        if options.max_length is not None or (options.window and not sized_by_input):
            return entry, True
        if not sized_by_input:
            raise CacheError(
                f"{'`decode=True`' if mode is None else f'mode={mode!r}'} needs a cache"
                f"{cache.place}, and the layer has no `max_length` to make one with. Set that "
                "field, or make a cache with `init_cache`."
            )
        return entry, False

    def _over_kept_keys(
        self,
        query: Queries,
        project: cross.Projection | None,
        step_options: StepOptions,
        attention: masked.Attention,
        needs_weights: bool,
    ) -> Output:
        """Cross-attention over keys and values that are projected once for a row."""
        assert self.entry is None or isinstance(self.entry, StaticKeys)
        if self.options.max_length is None:
            self.cache.require_entry(self.entry, self.arguments.mode)
        before, filled = cross.with_source(
            self.options, self.cache, self.entry, project, self.lengths
        )
        after = counters.advance(cross.as_kept(filled), jnp.asarray(self.lengths), self.time)
        self.cache.write(before if self.cache.only_allocates else after)
        mask = cross.checked_mask(self.arguments.mask, query.shape, after.capacity)
        sinks, bias = self._sinks(query), self._bias_over_source(query, after.capacity)
        if needs_weights or bias is not None or filled.key.straight_through is not None:
            key, value = (cross.decoded(stored, query.dtype) for stored in filled.stored)
            tokens = Tokens(query, key, value, None, mask)
            output = masked.bidirectional(attention, tokens, None, bias, sinks)
        else:
            output = cross.attend(step_options, query, after, mask, sinks)
        failed = (after.fault != 0)[..., None] & masked.real_tokens(self.lengths, self.time)
        return jnp.where(failed[..., None, None], jnp.nan, output)

    def _as_kernel(self, attention: masked.Attention) -> Callable[..., Array]:
        if self.options.backend not in ("auto", "reference", "xla"):
            raise ValueError(
                f"backend={self.options.backend!r} cannot serve this call: it never holds the "
                "weights that dropout, `sow_weights` and a custom `attention_fn` need. Use 'auto'."
            )
        return functools.partial(masked.as_kernel, attention, self.batch)

    def _prefix_lengths(self) -> Any:
        if (given := self.arguments.prefix_lengths) is None:
            return None
        given = per_row("prefix_lengths", integers("prefix_lengths", given), self.batch)
        if not is_traced(given) and (given < 0).any():
            raise ValueError(f"`prefix_lengths` cannot be negative; got {given.tolist()}.")
        return given

    def _bias(self, query: Queries, distances: Int[Array, " n"]) -> Float[Array, "heads n"]:
        heads, (n,) = query.shape[-2], distances.shape
        if not callable(self.arguments.bias):
            raise TypeError(
                "`bias` must be a function from `[n]` distances to `[heads, n]`, since a cached "
                f"call has no fixed matrix of scores; got {type(self.arguments.bias).__name__}."
            )
        table = jnp.asarray(self.arguments.bias(distances))
        if table.shape not in ((heads, n), (1, n)):
            raise ValueError(
                f"For {n} distances, `bias` must return [heads, n], here {(heads, n)}; it "
                f"returned {table.shape}."
            )
        return jnp.broadcast_to(table, (heads, n)).astype(jnp.result_type(table, jnp.float32))

    def _bias_over_source(
        self, query: Queries, keys: int
    ) -> Float[Array, "*batch heads time keys"] | None:
        """The bias for keys that are not the queries' own tokens, at positions from 0."""
        if self.arguments.bias is None:
            return None
        distances = self.positions()[..., None] - jnp.arange(keys).reshape(
            (1,) * (len(self.batch) + 1) + (-1,)
        )
        table = self._bias(query, distances.astype(jnp.int32).ravel())
        return jnp.moveaxis(table.reshape(-1, *distances.shape), 0, -3)

    def _sinks(self, query: Queries) -> Float[Array, " heads"] | None:
        if self.arguments.sinks is None:
            return None
        sinks = jnp.asarray(self.arguments.sinks[...])  # which also reads an `nnx.Param`
        if sinks.shape != query.shape[-2:-1]:
            raise ValueError(
                f"`sinks` has shape {sinks.shape}; expected one logit for each of the "
                f"{query.shape[-2]} heads."
            )
        return sinks.astype(jnp.result_type(sinks, jnp.float32))

"""What one call of an attention layer means, in any framework.

Each row has its own index. A call appends its real tokens at that index and attends over what
the row then holds, so a prompt, a chat's next turn, a draft and a single token are all the same
operation. This module decides what a call means and checks it; `step` and `cross` do it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn.attention import cross, masked, segments, stand_ins
from flax_cached_attn.attention.arguments import Arguments
from flax_cached_attn.attention.layer_cache import LayerCache, call_lengths
from flax_cached_attn.attention.options import Heads, Options
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.attention.step import KV, ScoreTerms, StepOptions, Tokens, step
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import StaticKeys
from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import bias_distances

Queries = Float[Array, "*batch time heads key_dim"]
Output = Float[Array, "*batch time heads value_dim"]


class AttentionCall:
    """One call of a layer. It is made before the projections, and `attend` follows them.

    Attributes:
        cached: Whether the call goes through the cache.
        entry: What the cache holds for this layer, if anything.
        lengths: Each row's real tokens; `None` in an uncached call that was given none.
        shared: Another layer's keys and values, which it reads in place of its own.
        kv: What it has attended to, for `return_kv`.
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
        self.shared = self.kv = arguments.shared_kv
        self.cached = cache.is_used(arguments.mode, self.time) and self.shared is None
        self.causal = not options.static_kv and bool(
            self.cached or options.causal or options.reach or self.shared is not None
        )
        self.groups = arguments.groups(shape, self.cached)
        self.segment_ids = self.groups.segment_ids
        self.entry = options.read(cache, self.batch, self.time) if self.cached else None
        if self.shared is not None:
            self._check_shared()
        elif not self.cached and (own_keys or self.causal):
            cache.audit_uncached(arguments.mode, self.time)
        self.stands_in = self.cached and cache.flags.stand_ins
        self.stands_in |= isinstance(self.shared, stand_ins.Shared)
        self._reads_cache = self.cached or (
            isinstance(self.shared, KV) and not self.shared.call.uncached
        )
        if self._reads_cache and cache.flags.drops_masks and not options.static_kv:
            self.arguments = dataclasses.replace(arguments, mask=None)
        self.lengths: Any = None
        if (self.cached or arguments.lengths is not None) and not self.stands_in:
            self.lengths = call_lengths(self.entry, arguments.lengths, self.batch, self.time)
        shares = arguments.return_kv or self.shared is not None
        if options.static_kv and (shares or self.segment_ids is not None):
            raise ValueError(
                "`segment_ids`, `return_kv` and `shared_kv` are for self-attention, and this layer "
                "has `static_kv`. Keep a segment from another's source with `mask`."
            )
        for name in ("prefix_lengths", "block_ids") if not self.causal else ():
            if getattr(arguments, name) is not None:
                raise ValueError(
                    f"`{name}` loosens causal self-attention, and this call is not causal. "
                    "Build the layer with `causal=True` in place of a causal mask."
                )

    @property
    def adds_to_mask(self) -> bool:
        """Whether an `attention_fn` would be wrong without the mask that it is given."""
        return self.causal or self.lengths is not None or self.segment_ids is not None

    def returned(self, output: Array) -> Any:
        """What the layer returns, given its output."""
        return (output, self.kv) if self.arguments.return_kv else output

    def without_padding(
        self, query: Float[Array, "*batch time _"], *others: Any
    ) -> list[Float[Array, "*batch _ _"]]:
        """The inputs of the projections with zeros for padding, whose NaN would reach gradients."""
        if self.lengths is None:
            return [query, *others]
        real = masked.real_tokens(self.lengths, self.time)[..., None]
        own = not self.options.static_kv
        padded = [
            jnp.where(real, x, 0) if own and jnp.shape(x)[-2:-1] == (self.time,) else x
            for x in others
        ]
        return [jnp.where(real, query, 0), *padded]

    def positions(self) -> Int[Array, "*batch time"]:
        """Each query's position in its row, or in its segment."""
        if isinstance(self.shared, KV):
            return self.shared.positions.reshape(*self.batch, self.time)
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
        if self.shared is not None and project is not None:
            raise ValueError("A layer that is given `shared_kv` takes only a query.")
        if self.stands_in:
            if not self.options.static_kv and project is not None:
                self.kv = stand_ins.Shared(*project(), self.groups, stand_ins.held_by(self))
            custom = attention if needs_weights else None
            return stand_ins.attention(self, query, project, positions, custom)
        options = self.options
        if self.cache.flags.audit:
            stand_ins.fields(options)
        scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
        if is_traced(scale):  # as `1 / jnp.sqrt(head_dim)` is, under `jit`
            query, scale = (query * scale).astype(query.dtype), 1.0
        if options.scale is not None:
            attention = masked.with_scale(attention, float(scale))
        step_options = StepOptions(
            rope=options.rope,
            window=options.reach,
            chunk_size=options.chunk_size,
            value_dim=options.value_dim,
            scale=float(scale),
            softcap=options.logit_softcap,
            precision=precision,
            backend=options.backend,
            split=self.cache.flags.split,
            peeks=self.cache.peeks,
            returns_kv=self.arguments.return_kv,
        )
        if options.static_kv and self.cached:
            return self._over_kept_keys(query, project, step_options, attention, needs_weights)
        if project is None and self.shared is None:
            raise ValueError(
                "The keys and values are missing. A layer can do without them only if it is given "
                "`shared_kv`, or has `static_kv` and a cache that holds them."
            )
        key, value = (None, None) if project is None else project()
        if positions is None and self.segment_ids is not None:
            positions = self.positions()
        tokens = Tokens(query, key, value, self.lengths, None, positions, self.groups)

        keys = self.time if key is None else key.shape[-3]
        is_square = keys == self.time and not options.static_kv
        is_for_self = self.adds_to_mask or options.rope or self.arguments.return_kv
        if not (is_square or options.static_kv) and is_for_self:
            raise ValueError(
                f"There are {self.time} queries and {keys} keys, but a cache, `causal`, "
                "`window`, `rope`, `lengths`, `segment_ids` and `return_kv` are for "
                "self-attention. Build cross-attention with `static_kv=True` or `decode=False`, "
                "and hide its padding with `mask`."
            )
        if self.causal or (is_square and self.arguments.go_beyond_flax):
            return self._by_step(tokens, step_options, attention if needs_weights else None)
        tokens = dataclasses.replace(
            tokens, mask=self.arguments.mask, lengths=self.lengths if is_square else None
        )
        bias = self._bias_over_source(query, keys)
        return masked.bidirectional(attention, tokens, options.rope, bias, self._sinks(query))

    def _by_step(
        self, tokens: Tokens, step_options: StepOptions, attention: masked.Attention | None
    ) -> Output:
        """Self-attention through a kernel, or through `attention` in a kernel's place."""
        query, source, slots, groups = tokens.query, self.shared, None, tokens.groups
        lengths = self.time if self.lengths is None else self.lengths
        lengths = jnp.full(self.batch, lengths, jnp.int32)
        if self._reads_cache and self.cache.flags.continues and groups.block_ids is not None:
            # A generated token cannot see the rest of its block, which is yet to be drawn.
            fails = groups.block_ids > 0
            if self.cache.flags.is_scored:  # A block of one token has nothing more to see.
                fails &= segments.positions(groups.block_ids) > 0
            else:
                groups = dataclasses.replace(groups, block_ids=None)
            query = jnp.where(fails[..., None, None], jnp.nan, query)
        if not self.causal:
            groups = dataclasses.replace(groups, prefix_lengths=lengths)
        if self.cached:
            held, groups, is_read = self._entry_to_read(tokens.key, tokens.value, groups)
            source, slots = held if is_read else None, held.capacity
            if not (is_read or self.cache.only_allocates):
                query = jnp.where((held.fault != 0)[..., None, None, None], jnp.nan, query)
        elif source is not None:
            groups = self._groups_of_reader(groups)
            slots = None if source.call.uncached else source.call.capacity
        if groups.prefix_lengths is not None:
            groups = dataclasses.replace(groups, prefix_lengths=jnp.asarray(groups.prefix_lengths))

        mask, over_new_tokens = masked.for_kernel(
            self.arguments.mask, query.shape, None if self.options.reach else slots, bool(source)
        )
        # A model that was not told of a prefix or of blocks may well pass a causal mask.
        is_told = self.groups.see_ahead(self.time) or not self.causal
        if mask is not None and groups.see_ahead(self.time) and not is_told:
            mask = masked.opened_within(mask, groups.spans(0 * lengths, self.time, None)[0])
        bias = None
        if self.arguments.bias is not None:
            is_apart = source.call.unstored if self.shared else self.cache.peeks
            keys = (
                self.time if source is None else (slots or self.time) + self.time * bool(is_apart)
            )
            distances = bias_distances(
                self.time, keys, self.options.reach, groups.see_ahead(self.time)
            )
            bias = self.arguments.bias_table(query.shape[-2], distances)
        output, entry, self.kv = step(
            dataclasses.replace(step_options, mask_is_over_new_tokens=over_new_tokens),
            source,
            dataclasses.replace(tokens, query=query, lengths=lengths, mask=mask, groups=groups),
            ScoreTerms(bias, self._sinks(query)),
            None if attention is None else self._as_kernel(attention),
        )
        if entry is not None:
            if groups.block_ids is not None:
                entry = counters.after_blocks(entry, groups.block_ids, source.index)
            self.cache.write(entry)
        return output

    def _entry_to_read(self, key: Heads, value: Heads, groups: Groups) -> tuple[Any, Groups, bool]:
        """The entry, ready for this call; the groups of its tokens; and whether they go in it."""
        cache, prefix, blocks = self.cache, groups.prefix_lengths, groups.block_ids
        held, is_read = self._entry_for(key, value)
        if self.entry is None and not cache.only_allocates:
            held = cache.checked_against_others(held)
        blocks, held = (
            held.next_blocks if blocks is None else blocks,
            held.replace(next_blocks=None),
        )
        if prefix is not None:
            held = counters.with_prefix(held, prefix if is_read else 0, cache.path)
        if blocks is not None:
            held = counters.before_blocks(held, blocks, self.lengths, cache.path)
        if not is_read:
            cache.write(held)
            return held, groups, False
        if not cache.peeks:
            counters.check_room(held, self.lengths, cache.path)
            cache.before_appending(held, self.lengths, self.time)
        prefix = None if held.prefix is None else jnp.maximum(held.prefix - held.index, 0)
        return held, Groups(prefix, blocks), True

    def _check_shared(self) -> None:
        kv, options = self.shared, self.options
        if not isinstance(kv, KV | stand_ins.Shared):
            raise TypeError(f"`shared_kv` must be what `return_kv=True` gave, got {kv!r:.80}.")
        if self.cache.has_entry():
            raise self.cache.misfit("a layer that is given `shared_kv` stores nothing")
        if not isinstance(kv, KV):
            return
        ours = (options.reach, options.chunk_size), (math.prod(self.batch), self.time)
        if ours != (theirs := (kv.layout[:2], kv.positions.shape)):
            raise ValueError(
                "A layer that is given `shared_kv` needs the `window` and `chunk_size`, and the "
                f"rows and tokens, of the call that returned it: {theirs}. It has {ours}."
            )

    def _groups_of_reader(self, own: Groups) -> Groups:
        """Those of the layer that shares its keys, but for any that this call names."""
        theirs, index = jax.tree.map(
            lambda x: x.reshape(self.batch + x.shape[1:]), (self.shared.groups, self.shared.index)
        )
        for name in ("prefix_lengths", "block_ids") if self._reads_cache else ():
            if getattr(own, name) is not None and getattr(theirs, name) is None:
                raise ValueError(f"Give `{name}` also to the layer whose cache this one reads.")
        if own.prefix_lengths is not None:
            left = jnp.maximum(own.prefix_lengths - index, 0)
            own = dataclasses.replace(own, prefix_lengths=left)
        return own.over(theirs)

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
        if options.max_length is not None or (options.reach and not sized_by_input):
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

    def _bias_over_source(
        self, query: Queries, keys: int
    ) -> Float[Array, "*batch heads time keys"] | None:
        """The bias for keys that are not the queries' own tokens, at positions from 0."""
        if self.arguments.bias is None:
            return None
        distances = self.positions()[..., None] - jnp.arange(keys).reshape(
            (1,) * (len(self.batch) + 1) + (-1,)
        )
        table = self.arguments.bias_table(query.shape[-2], distances.astype(jnp.int32).ravel())
        return jnp.moveaxis(table.reshape(-1, *distances.shape), 0, -3)

    def _sinks(self, query: Queries) -> Float[Array, " heads"] | None:
        return self.arguments.sink_logits(query.shape[-2])

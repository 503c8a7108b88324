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

from flax_cached_attn.attention import cross, hidden, masked, segments, stand_ins
from flax_cached_attn.attention.arguments import Arguments
from flax_cached_attn.attention.layer_cache import LayerCache
from flax_cached_attn.attention.options import Heads, Options
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.attention.step import KV, ScoreTerms, StepOptions, Tokens, step
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import StaticKeys, flagged
from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import bias_distances

Queries = Float[Array, "*batch time heads key_dim"]
Output = Float[Array, "*batch time heads value_dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Surveyed:
    """What `return_kv` gives in a pass that only looks for the layers that need a cache."""


class AttentionCall:
    """One call of a layer. It is made before the projections, and `attend` follows them.

    Attributes:
        cached: Whether the call goes through the cache.
        entry: What the cache holds for this layer, if anything.
        run: Each row's real tokens.
        lengths: How many those are; `None` in an uncached call that was given none.
        groups: The tokens that belong together, once the real ones have been moved to the left.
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
        self.entry = options.read(cache, self.batch, self.time) if self.cached else None
        if self.shared is not None:
            self._check_shared()
        elif self.cached or self.causal or own_keys:
            given = arguments.mode, arguments.lengths, arguments.segment_ids
            self.entry = cache.begin(self.entry, shape, self.cached, *given, options.static_kv)
        self._reads_cache = self.cached or (
            isinstance(self.shared, KV) and not self.shared.call.uncached
        )
        self._is_marked = self._reads_cache and cache.flags.marks
        self.given_mask, kept = arguments.mask, cache.flags.slot_masks
        is_proved = self._reads_cache and kept is not None and cache.path not in kept
        if is_proved and not options.static_kv and arguments.mask is not None:
            self.arguments = dataclasses.replace(arguments, mask=None)
        self._find_real_tokens()
        groups = arguments.groups(shape, self._reads_cache)
        self.segment_ids = self.run.to_left(groups.segment_ids)
        self.groups = Groups(
            groups.prefix_lengths, self.run.to_left(groups.block_ids), self.segment_ids
        )
        shares = arguments.return_kv or self.shared is not None
        if options.static_kv and (shares or arguments.segment_ids is not None):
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

    def _find_real_tokens(self) -> None:
        """Sets `run` and `lengths`, and takes any pending mask out of the entry."""
        shape, given = (*self.batch, self.time), self.arguments.lengths
        self.run = Run.of(self.entry, given, shape)
        self.lengths: Any = self.run.lengths if self.cached or given is not None else None
        if self.entry is not None and self.entry.has_pending_mask:
            self.entry = self.entry.with_nothing_pending()
        if isinstance(self.shared, KV) and self.shared.starts is not None:
            self.run = self.run._replace(starts=self.shared.starts.reshape(self.batch))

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
        real = self.run.is_real[..., None]
        real = stand_ins.all_real(real) if self._is_marked else real
        own = not self.options.static_kv
        padded = [
            jnp.where(real, x, 0) if own and jnp.shape(x)[-2:-1] == (self.time,) else x
            for x in others
        ]
        return [jnp.where(real, query, 0), *padded]

    def positions(self) -> Int[Array, "*batch time"]:
        """Each query's position in its row, or in its segment."""
        positions = self.run.back(self._positions_on_the_left())
        return stand_ins.positions(positions) if self._is_marked else positions

    def _positions_on_the_left(self) -> Int[Array, "*batch time"]:
        if isinstance(self.shared, KV):
            return self.shared.positions.reshape(*self.batch, self.time)
        held = None if self.entry is None else self.entry.index
        if self.segment_ids is not None:
            return segments.positions(self.segment_ids, held)
        steps = jnp.broadcast_to(jnp.arange(self.time, dtype=jnp.int32), (*self.batch, self.time))
        return steps if held is None else held[..., None] + steps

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
        attend = functools.partial(self._attend, query, precision, needs_weights, positions)
        if not self._is_marked:
            return attend(project, attention)
        return stand_ins.attention(
            self, attend, query, project, attention, needs_weights, positions
        )

    def _attend(
        self,
        query: Queries,
        precision: Any,
        needs_weights: bool,
        positions: Int[Array, "*batch time"] | None,
        project: cross.Projection | None,
        attention: masked.Attention,
    ) -> Output:
        options = self.options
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
        query, key, value, positions = self.run.to_left((query, key, value, positions))
        if positions is None and self.segment_ids is not None:
            positions = self._positions_on_the_left()
        tokens = Tokens(query, key, value, self.lengths, None, positions, self.groups)
        if self.causal or (is_square and self.arguments.go_beyond_flax):
            kernel = attention if needs_weights else None
            return self.run.back(self._by_step(tokens, step_options, kernel))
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
            held, groups = self._entry_to_read(tokens.key, tokens.value, groups)
            source, slots = None if self.cache.only_allocates else held, held.limit or held.capacity
        elif source is not None:
            groups = self._groups_of_reader(groups)
            prompts = 0 if source.call.prompts is None else source.call.prompts.slots
            slots = None if source.call.uncached else prompts + source.call.capacity
        if groups.prefix_lengths is not None:
            groups = dataclasses.replace(groups, prefix_lengths=jnp.asarray(groups.prefix_lengths))

        # Neither a ring's slots nor those of a row that starts again follow the positions.
        has_slot_order = not self.options.reach and not (source and groups.segment_ids is not None)
        slots_in_order = slots if has_slot_order else None
        mask, over_new_tokens = self._on_the_left(
            self.arguments.mask, query.shape, slots_in_order, bool(source)
        )
        note = None
        if self.cached and source is not None and self.cache.flags.watches_masks:
            given = self._on_the_left(self.given_mask, query.shape, slots_in_order, True)
            source, groups, note = hidden.before_call(self.cache, source, groups, self.run, *given)
        if self.cached and source is not None:
            self._check_room(source)
        # A model that was not told of a prefix or of blocks may well pass a causal mask.
        is_told = self.groups.see_ahead(self.time) or not self.causal
        if mask is not None and groups.see_ahead(self.time) and not is_told:
            mask = masked.opened_within(mask, groups.spans(0 * lengths, self.time, None)[0])
        bias = None
        if self.arguments.bias is not None:
            is_apart = self.cache.peeks or groups.segment_ids is not None
            is_apart = source.call.unstored if self.shared else is_apart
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
        if self.kv is not None and self.run.starts is not None:
            self.kv = dataclasses.replace(self.kv, starts=jnp.ravel(self.run.starts))
        if entry is not None:
            if groups.block_ids is not None:
                entry = counters.after_blocks(entry, groups.block_ids, source.index)
            if note is not None:
                entry = entry.replace(fault=flagged(entry.fault, note.code))
            self.cache.write(entry)
        return output

    def _on_the_left(
        self, mask: Any, query_shape: tuple[int, ...], slots: int | None, writes: bool
    ) -> tuple[Any, bool]:
        """`masked.for_kernel`, for rows whose real tokens have been moved to the left."""
        mask, is_over_new_tokens = masked.for_kernel(mask, query_shape, slots, writes)
        mask = self.run.to_left(mask)
        return self.run.to_left(mask, -1) if is_over_new_tokens else mask, is_over_new_tokens

    def _check_room(self, entry: Any) -> None:
        if self.cache.peeks:
            return
        if self.segment_ids is None:
            counters.check_room(entry, self.lengths, self.cache.path)
        elif not is_traced(entry.index, self.segment_ids, self.lengths):
            positions = self._positions_on_the_left()
            counters.before_last_segment(entry, positions, self.lengths, self.cache.path)
        self.cache.before_appending(entry, self.lengths, self.time)

    def _entry_to_read(self, key: Heads, value: Heads, groups: Groups) -> tuple[Any, Groups]:
        """The entry, ready for this call, and the groups of its tokens."""
        cache, prefix, blocks = self.cache, groups.prefix_lengths, groups.block_ids
        held = self._entry_for(key, value)
        blocks = held.next_blocks if blocks is None else blocks
        held = held.replace(next_blocks=None)
        if groups.segment_ids is not None and (prefix is not None or blocks is not None):
            raise ValueError(
                "A cached call takes `segment_ids`, or `prefix_lengths` and `block_ids`, but not "
                "both. Feed one segment in a call, and `reset` the rows between calls."
            )
        if prefix is not None:
            held = counters.with_prefix(held, 0 if cache.only_allocates else prefix, cache.path)
        if blocks is not None:
            held = counters.before_blocks(held, blocks, self.lengths, cache.path)
        if cache.only_allocates:
            cache.write(held)
            return held, groups
        if groups.segment_ids is not None:
            return held, groups
        prefix = None if held.prefix is None else jnp.maximum(held.prefix - held.index, 0)
        return held, Groups(prefix, blocks)

    def _check_shared(self) -> None:
        kv, options = self.shared, self.options
        if not isinstance(kv, KV | Surveyed):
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

    def _entry_for(self, key: Heads, value: Heads) -> Any:
        """The layer's entry, or a new one."""
        options, cache = self.options, self.cache
        if self.entry is not None:
            entry = options.with_heads(self.entry, key, value, self.entry.capacity)
            options.check_heads(cache, entry, key, value)
            return entry
        capacity = cache.flags.max_length or options.max_length
        entry = options.empty_entry(
            key, value, capacity or (0 if cache.flags.unsized else self.time)
        )
        if cache.only_allocates:
            return entry
        entry = cache.checked_against_others(entry)
        may_mean_to_allocate = self.arguments.mode is None and cache.flax_allocates_in_a_call
        if options.max_length is None and (may_mean_to_allocate or not options.reach):
            raise CacheError(
                f"{cache.layer_name}{cache.place} needs a cache, and has no `max_length` to make "
                "one with. To prefill this input, use `prefill(model, variables, inputs, "
                "max_length=...)`, or set that field. To allocate an empty cache, use `init_cache`."
            )
        return entry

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
        failed = (after.fault != 0)[..., None] & self.run.is_real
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

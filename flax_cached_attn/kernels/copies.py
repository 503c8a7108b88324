"""Copies into and out of large arrays, at a cost that follows what is copied.

On a CPU, XLA in older JAX converts a whole bfloat16 array to float32 in order to index it. The
native forms avoid that, and so does moving such floats as integers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.kernels import mapped, native
from flax_cached_attn.kernels.call import SHORT_CHUNK, Call, Stored, is_at_most
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.lowering import Target, by_target
from flax_cached_attn.kernels.native import copies as native_copies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Write:
    """Chooses the kernel of `write` when it is lowered.

    Each kernel takes a layer's index as a last argument if the buffer is a stack of layers.
    """

    wrap: bool
    is_converted: bool
    backend: str

    def __call__(self, target: Target) -> Callable[..., Array]:
        if target.is_one_cpu and native.is_allowed(self.backend):
            return native_copies.write
        if target.platform == "cpu" and self.is_converted:
            return _write_as_integers
        return functools.partial(self._in_xla, target.platform)

    def under_vmap(self, target: Target, *args: Array) -> Array | None:
        buffer, tokens, _, _, *layer = args
        calls, (batch, time) = mapped.count(args), tokens.shape[1:3]
        if target.platform == "cuda":  # Its kernels are scatters, which lose nothing when mapped.
            return None
        if not layer:
            # Unless both shapes have a fixed layout, a CPU's compiler copies the cache in a loop.
            fixed = _row_major if target.platform == "cpu" else jnp.asarray
            rows, *others = (mapped.as_rows(x, calls, batch) for x in (fixed(buffer), *args[1:]))
            written = fixed(by_target(self, fixed(rows), *others))
            return fixed(written.reshape(calls, *buffer.shape[1:]))
        *stack, _, capacity = buffer.shape[1 : buffer.ndim - tokens.ndim + 3]
        # XLA's scatter is in place too. It is the better choice once the tokens, repeated for each
        # layer, outweigh a layer, unless XLA would convert the whole stack.
        is_short = math.prod(stack) * time <= capacity
        if self(target) is native_copies.write and (is_short or self.is_converted):
            return mapped.each(self._on_every_layer, *args)
        return None

    def _on_every_layer(
        self,
        buffer: Shaped[Array, "..."],
        tokens: Shaped[Array, "batch time *rest"],
        offsets: Int[Array, " batch"],
        lengths: Int[Array, " batch"],
        layer: Int[Array, ""],
    ) -> Shaped[Array, "..."]:
        stack = buffer.reshape(-1, *buffer.shape[-tokens.ndim :])
        lengths = mapped.lengths_by_layer(lengths, layer, len(stack))
        written = mapped.each(
            functools.partial(by_target, self), stack, tokens[None], offsets[None], lengths
        )
        return written.reshape(buffer.shape)

    def _in_xla(
        self,
        platform: str,
        buffer: Array,
        tokens: Array,
        offsets: Array,
        lengths: Array,
        layer: Array | None = None,
    ) -> Array:
        if layer is None:
            # A GPU's compiler copies the cache in order to read a block of it and write it back. A
            # CPU's does if a matmul reads the whole result, as one does after a short chunk.
            is_short = is_at_most(tokens.shape[1], SHORT_CHUNK)
            if platform == "cuda" or (platform == "cpu" and is_short):
                return _scatter(buffer, tokens, offsets, lengths)
            return _write(buffer, tokens, offsets, lengths, wrap=self.wrap)
        stack = buffer.reshape(-1, *buffer.shape[-tokens.ndim :])
        if platform == "accelerator" and tokens.shape[1] > SHORT_CHUNK:  # a long scatter is slow
            old = layer_of(stack, layer, stack.shape[1:])
            new = _write(old, tokens, offsets, lengths, wrap=self.wrap)
            return lax.dynamic_update_index_in_dim(stack, new, layer, 0).reshape(buffer.shape)
        slots = jax.vmap(functools.partial(_slots, stack.shape[2], tokens.shape[1]))(
            offsets, lengths
        )
        rows = jnp.arange(len(tokens), dtype=jnp.int32)[:, None]
        stack = stack.at[layer, rows, slots].set(tokens, mode="drop", unique_indices=True)
        return stack.reshape(buffer.shape)


@dataclasses.dataclass(frozen=True)
class Take:
    """Chooses the kernel of `take` when it is lowered."""

    def __call__(self, target: Target) -> Callable[..., Array]:
        return native_copies.take if target.is_one_cpu else _take

    def under_vmap(
        self,
        target: Target,
        table: Shaped[Array, "#calls rows *rest"],
        ids: Int[Array, "#calls *ids"],
    ) -> Array | None:
        tables, rows = table.shape[:2]
        if tables * rows >= 2**31:
            return None
        if tables > 1:
            starts = lax.broadcasted_iota(ids.dtype, (tables, *ids.shape[1:]), 0) * rows
            ids = starts + ids.clip(0, rows - 1)
        return by_target(self, mapped.as_rows(table, tables, rows), ids)


def write(
    buffer: Shaped[Array, "batch capacity *rest"],
    tokens: Shaped[Array, "batch time *rest"],
    offsets: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    *,
    wrap: bool,
    backend: str = "auto",
) -> Shaped[Array, "batch capacity *rest"]:
    """Puts token `t < lengths` of each row in slot `offsets + t`, modulo the capacity if `wrap`.

    Without `wrap`, the caller sees to it that the real tokens fit.
    """
    plain = functools.partial(_write, wrap=wrap)
    choose = Write(wrap=wrap, is_converted=_is_converted(buffer), backend=backend)
    kernel = differentiated_as(plain, functools.partial(by_target, choose))
    return kernel(buffer, tokens, offsets, lengths)


def straight_copy(
    old: Stored,
    new: Stored,
    index: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    window: int | None,
    backend: str,
) -> tuple[Stored, Int[Array, " batch"]]:
    """A row's tokens that are within the window, then the new ones; and where the new ones start.

    Args:
        old: A cache.
        new: Tokens that it does not hold.
        index: How many each row has been fed.
        lengths: How many of the new tokens are real.
        window: The layer's.
        backend: The layer's.
    """
    capacity, time = old.data.shape[1], new.data.shape[1]
    past = capacity if window is None else min_dim(capacity, window - 1)
    offsets = jnp.minimum(index, past)
    slots = ((index - offsets)[:, None] + jnp.arange(past + time)[None]) % capacity

    def joined(buffer: Array, tokens: Array) -> Array:
        copy = jax.vmap(lambda row, at: row[at])(buffer, slots)
        return write(copy, tokens, offsets, lengths, wrap=False, backend=backend)

    copy = jax.tree.map(joined, Stored(old.data, old.scale), Stored(new.data, new.scale))
    return copy, offsets


def in_one_buffer(call: Call) -> Call:
    """The call with its `unstored` tokens in a copy of the cache."""
    if call.unstored is None:
        return call
    changes: dict[str, Any] = {"unstored": None}
    for name, new in zip(("key", "value"), call.unstored, strict=True):
        old = getattr(call, name)
        copy, offsets = straight_copy(old, new, call.offsets, call.lengths, call.window, "xla")
        changes[name] = Stored(copy.data, copy.scale, old.straight_through)
    if call.mask is not None and not call.mask_is_over_new_tokens and call.mask.shape[-1] != 1:
        beyond = [(0, 0)] * 3 + [(0, call.query.shape[1])]
        changes["mask"] = jnp.pad(call.mask, beyond, constant_values=True)
    return dataclasses.replace(call, offsets=offsets, **changes)


def with_own_prompts(call: Call) -> Call:
    """The call with a copy of its prompt in each row of the cache."""
    if (prompts := call.prompts) is None:
        return call
    key, value = (
        after_prompts(shared, own, prompts.lengths)
        for shared, own in ((prompts.key, call.key), (prompts.value, call.value))
    )
    offsets = call.offsets + prompts.lengths
    return dataclasses.replace(call, key=key, value=value, offsets=offsets, prompts=None)


def after_prompts(prompts: Stored, own: Stored, lengths: Int[Array, "*stack batch"]) -> Stored:
    """Rows that each hold `lengths` tokens of their shared prompt, and then their own."""
    axis = lengths.ndim  # that of the slots

    def joined(shared: Array, own: Array) -> Array:
        shared = shared.swapaxes(axis, axis + 1)
        shared = shared.repeat(own.shape[axis - 1] // shared.shape[axis - 1], axis - 1)
        both = jnp.concatenate([shared, own], axis)
        slots = lax.broadcasted_iota(jnp.int32, both.shape[: axis + 1], axis)
        later = slots - lengths[..., None]
        sources = jnp.where(later < 0, slots, later + shared.shape[axis])
        sources = jnp.expand_dims(sources, range(axis + 1, own.ndim))
        return jnp.take_along_axis(both, sources, axis, mode="clip")

    whole = jax.tree.map(joined, prompts, Stored(own.data, own.scale))
    return Stored(whole.data, whole.scale, own.straight_through)


def take(
    table: Shaped[Array, "rows *rest"], ids: Int[Array, "*ids"], backend: str = "auto"
) -> Array:
    """`table[ids]`, with the ids clamped to the table."""
    if not native.is_allowed(backend) or not table.size:
        return _take(table, ids)
    kernel = differentiated_as(_take, functools.partial(by_target, Take()))
    return kernel(table, ids.astype(jnp.int32))


def layer_of(stack: Array, layer: Int[Array, ""] | None, shape: tuple[int, ...]) -> Array:
    """One of the arrays of this shape that lie end to end in `stack`; with `None`, the only one."""
    if layer is None:
        return stack.reshape(shape)
    if shape and stack.ndim == len(shape) and stack.shape[1:] == shape[1:]:
        first = layer * shape[0]
        return lax.dynamic_slice_in_dim(stack, first, shape[0], allow_negative_indices=False)
    # Where the stack's own last axes hold a layer they are kept, and with them their sharding.
    tails = (stack.shape[axis:] for axis in range(1, stack.ndim + 1))
    stored = next((tail for tail in tails if math.prod(tail) == math.prod(shape)), shape)
    return lax.dynamic_index_in_dim(
        stack.reshape(-1, *stored), layer, keepdims=False, allow_negative_indices=False
    ).reshape(shape)


def slots_on_a_cpu(buffer: Array, start: Int[Array, ""], size: int) -> Array:
    """`buffer[:, start : start + size]`, inside a loop."""
    if not _is_converted(buffer):
        return lax.dynamic_slice_in_dim(buffer, start, size, axis=1)
    # Tied to `start`, or the view as integers is moved out of the loop and becomes a copy.
    buffer, start = lax.optimization_barrier((buffer, start))
    return lax.dynamic_slice_in_dim(_bits(buffer), start, size, axis=1).view(buffer.dtype)


def _take(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0, mode="clip")


def _write(buffer: Array, tokens: Array, offsets: Array, lengths: Array, *, wrap: bool) -> Array:
    def by_blocks(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
        for start, real, moved in _blocks(buffer.shape[0], tokens, offset, length, wrap):
            old = lax.dynamic_slice_in_dim(buffer, start, moved.shape[0])
            block = jnp.where(real, moved, old)
            buffer = lax.dynamic_update_slice_in_dim(buffer, block, start, axis=0)
        return buffer

    if buffer.shape[0] == 1:
        return by_blocks(buffer[0], tokens[0], offsets[0], lengths[0])[None]
    # Reading a few slots of every row makes the TPU compiler transpose the whole cache, so a
    # short chunk is written without.
    one_row = _write_by_slots if is_at_most(tokens.shape[1], SHORT_CHUNK) else by_blocks
    return jax.vmap(one_row)(buffer, tokens, offsets, lengths)


def _write_by_slots(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
    slots = _slots(buffer.shape[0], tokens.shape[0], offset, length)
    return buffer.at[slots].set(tokens, mode="drop", unique_indices=True)


def _scatter(buffer: Array, tokens: Array, offsets: Array, lengths: Array) -> Array:
    if tokens.shape[:2] != (1, 1) or tokens.ndim < 3:
        return jax.vmap(_write_by_slots)(buffer, tokens, offsets, lengths)
    # XLA turns a scatter to one place into three kernels, so each head is a place.
    slot = _slots(buffer.shape[1], 1, offsets[0], lengths[0])
    heads = jnp.arange(buffer.shape[2], dtype=jnp.int32)
    return buffer.at[0, slot, heads].set(tokens[0, 0], mode="drop", unique_indices=True)


def _slots(capacity: int, time: int, offset: Array, length: Array) -> Int[Array, " time"]:
    """Where each token of a row goes. Those that are not kept go past the end."""
    source = jnp.arange(time, dtype=jnp.int32)
    survives = (source < length) & (source >= length - capacity)
    return jnp.where(survives, (offset + source) % capacity, capacity + source)


def _blocks(
    capacity: int, tokens: Array, offset: Array, length: Array, wrap: bool
) -> list[tuple[Array, Array, Array]]:
    """The updates of one row: the first slot of each, which slots change, and to what.

    A padded chunk may reach past the end though its real tokens fit. An update would then be moved
    back onto older tokens, so it is moved here, and what is not ours is kept.
    """
    width = min_dim(tokens.shape[0], capacity)
    first = jnp.maximum(length - capacity, 0)  # earlier tokens would only be overwritten
    slot = (offset + first) % capacity if wrap else offset
    blocks = []
    for origin in (slot, slot - capacity) if wrap and width != 1 else (slot,):
        start = jnp.clip(origin, 0, capacity - width)
        source = jnp.arange(width, dtype=jnp.int32) + (start - origin + first)
        real = ((source >= first) & (source < length)).reshape(-1, *[1] * (tokens.ndim - 1))
        blocks.append((start, real, tokens if tokens.shape[0] == 1 else _take(tokens, source)))
    return blocks


def _write_as_integers(
    buffer: Array, tokens: Array, offsets: Array, lengths: Array, layer: Array | None = None
) -> Array:
    """Token by token, because such an update is in place only if it reads nothing of `buffer`."""
    stack, capacity = buffer.shape[: -tokens.ndim], buffer.shape[1 - tokens.ndim]
    place = () if layer is None else jnp.unravel_index(layer, stack)

    def one_row(row: Array, buffer: Array) -> Array:
        def one_token(t: Array, buffer: Array) -> Array:
            slot = (offsets[row] + t) % capacity
            corner = [*place, row, slot, *[jnp.int32(0)] * (tokens.ndim - 2)]
            token = _bits(tokens[row, t][(None,) * (len(stack) + 2)])
            return lax.dynamic_update_slice(_bits(buffer), token, corner).view(buffer.dtype)

        return lax.fori_loop(jnp.int32(0), lengths[row], one_token, buffer)

    return lax.fori_loop(jnp.int32(0), jnp.int32(tokens.shape[0]), one_row, buffer)


def _row_major(array: Array) -> Array:
    return with_layout_constraint(array, Layout(tuple(range(array.ndim))))


def _is_converted(array: Array) -> bool:
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return narrow and array.dtype != jnp.float16 and jax.__version_info__ < (0, 12, 1)


def _bits(array: Array) -> Array:
    return array.view(f"uint{8 * array.dtype.itemsize}")

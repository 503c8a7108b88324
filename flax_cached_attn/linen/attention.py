"""Attention that keeps its keys and values in a cache of fixed shape.

Each row has its own index. A call appends its real tokens at that index and attends over what
the row then holds, so a prompt, a chat's next turn, a draft and a single token are all the same
operation. This module decides what a call means and checks it; `step` does it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from flax_cached_attn._checks import count, is_traced
from flax_cached_attn.attention import masked
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.step import Settings, Tokens, step
from flax_cached_attn.cache import counters, storage
from flax_cached_attn.cache.entry import Linear, Ring
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.linen import own_counters, state
from flax_cached_attn.linen.scopes import flags_of


class AttentionBase(nn.Module):
    """The fields and the logic of `CachedAttention`, which the drop-in layers inherit too."""

    decode: bool = False
    max_length: int | None = None
    causal: bool = False
    rope: Rotary | None = None
    window: int | None = None
    rewind_slack: int = 16
    cache_dtype: Any = None
    scale: float | None = None
    logit_softcap: float | None = None
    backend: str = "auto"

    @nn.nowrap
    def _open(
        self,
        batch: tuple[int, ...],
        time: int,
        mode: state.Mode,
        lengths: Any,
        own_keys: bool = False,
    ) -> tuple[bool, Linear | Ring | None, Any]:
        """Whether the call is cached, the entry if there is one yet, and any lengths.

        `own_keys` says that the queries and keys are known to come from one input.
        """
        self._check_fields()
        if not state.uses_cache(mode, self.decode, time):
            if own_keys or self.causal or self.window:
                state.audit_uncached(self, mode, time)
            given = None if lengths is None else state.lengths_for(None, lengths, batch, time)
            return False, None, given
        entry = state.read(self, batch, Linear if self.window is None else Ring, window=self.window)
        state.audit(self, entry, time)
        return True, entry, state.lengths_for(entry, lengths, batch, time)

    @nn.nowrap
    def _attend(
        self,
        tokens: Tokens,
        *,
        cached: bool,
        entry: Linear | Ring | None,
        mode: state.Mode,
        precision: Any = None,
        attention: masked.Attention | None = None,
        needs_weights: bool = False,
    ) -> Float[Array, "*batch time heads value_dim"]:
        """Attends as `_open` found. The mask in `tokens` is still as the caller gave it.

        `attention` is ordinary masked attention. It serves what is not causal, and everything
        if the caller `needs_weights`, which a kernel never holds.
        """
        query, key = tokens.query, tokens.key
        batch, time = query.shape[:-3], query.shape[-3]
        attention = attention or functools.partial(
            masked.flax_attention, softcap=self.logit_softcap
        )
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        if is_traced(scale):  # as `1 / jnp.sqrt(head_dim)` is, under `jit`
            query, scale = (query * scale).astype(query.dtype), 1.0
            tokens = dataclasses.replace(tokens, query=query)
        if self.scale is not None:
            attention = masked.with_scale(attention, float(scale))
        causal = cached or self.causal or self.window is not None
        if key.shape[-3] != time and (causal or self.rope or tokens.lengths is not None):
            raise ValueError(
                f"There are {time} queries and {key.shape[-3]} keys, but a cache, `causal`, "
                "`window`, `rope` and `lengths` are for self-attention. Build cross-attention "
                "with `decode=False`, and hide its padding with `mask`."
            )
        if not causal:
            return masked.bidirectional(attention, tokens, self.rope)

        slots = None
        if cached:
            held = self._allocate(tokens) if entry is None else self._checked(entry, tokens)
            writes = self._writes(mode, had_cache=entry is not None)
            slots = None if self.window else held.capacity
            if writes:
                counters.check_room(held, tokens.lengths, state.path_of(self))
                own_counters.check(self, held, tokens.lengths, time)
            elif state.only_allocates(self):
                state.store(self, held)
            else:
                state.store(self, held := state.left_behind(self, held))
                lost = (held.fault != 0)[..., None, None, None]
                query = jnp.where(lost, jnp.nan, query)
            entry = held if writes else None

        mask, over_new_tokens = masked.for_kernel(
            tokens.mask, query.shape, slots, entry is not None
        )
        settings = Settings(
            rope=self.rope,
            window=self.window,
            scale=float(scale),
            softcap=self.logit_softcap,
            precision=precision,
            backend=self.backend,
            mask_is_over_new_tokens=over_new_tokens,
            split=flags_of(self).split,
        )
        kernel: Callable[..., Array] | None = None
        if needs_weights:
            if self.backend not in ("auto", "reference", "xla"):
                raise ValueError(
                    f"backend={self.backend!r} cannot serve this call: it never holds the weights "
                    "that dropout, `sow_weights` and a custom `attention_fn` need. Use 'auto'."
                )
            kernel = functools.partial(masked.as_kernel, attention, batch)
        lengths = jnp.full(batch, time if tokens.lengths is None else tokens.lengths, jnp.int32)
        output, entry = step(
            settings, entry, Tokens(query, key, tokens.value, lengths, mask), kernel
        )
        if entry is not None:
            state.store(self, entry)
        return output

    @nn.nowrap
    def _writes(self, mode: state.Mode, had_cache: bool) -> bool:
        if state.only_allocates(self):
            return False
        if had_cache or self.max_length is not None or (mode is not None and self.window):
            return True
        if mode is not None:
            raise CacheError(
                f"mode={mode!r} needs a cache, and the layer has no `max_length` to make one "
                "with. Set that field, or pass a cache from `init_cache`."
            )
        return False  # As in Flax, this input only gives the cache its size.

    @nn.nowrap
    def _allocate(self, tokens: Tokens) -> Linear | Ring:
        request = flags_of(self)
        unset = 0 if request.unsized else tokens.key.shape[-3]
        capacity = request.max_length or self.max_length or unset
        if self.window is not None:
            capacity = self.window + self.rewind_slack
        batch = tokens.key.shape[:-3]
        key = storage.allocate(tokens.key, capacity, self.cache_dtype)
        value = storage.allocate(tokens.value, capacity, self.cache_dtype)
        if self.window is None:
            return Linear.empty(batch, key=key, value=value)
        return Ring.empty(batch, key=key, value=value, window=self.window)

    @nn.nowrap
    def _checked(self, entry: Linear | Ring, tokens: Tokens) -> Linear | Ring:
        for stored, new in ((entry.key, tokens.key), (entry.value, tokens.value)):
            held, wanted = stored.data, self.cache_dtype
            right_type = held.dtype != jnp.int8 if wanted is None else held.dtype == wanted
            if held.shape[-2:] != new.shape[-2:] or not right_type:
                raise CacheError(
                    f"The cache does not fit{counters.place(state.path_of(self))}: it holds "
                    f"{held.dtype} heads of shape {held.shape[-2:]}, and the layer stores "
                    f"{jnp.dtype(new.dtype if wanted is None else wanted)} heads of shape "
                    f"{new.shape[-2:]}. Make one for this model with `init_cache`."
                )
        return entry

    @nn.nowrap
    def _check_fields(self) -> None:
        dispatch.check_backend(self.backend)
        count("rewind_slack", self.rewind_slack, minimum=0)
        for name in ("max_length", "window"):
            if getattr(self, name) is not None:
                count(name, getattr(self, name))
        if not isinstance(self.rope, Rotary | None):
            raise TypeError(f"`rope` must be a `Rotary(...)` or None, got {self.rope!r}.")
        if self.logit_softcap is not None and not self.logit_softcap > 0:
            raise ValueError(f"`logit_softcap` must be positive or None, got {self.logit_softcap}.")
        dtype = jnp.dtype(jnp.float32 if self.cache_dtype is None else self.cache_dtype)
        if dtype != jnp.int8 and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"`cache_dtype` must be a float type or int8, got {dtype}.")


class CachedAttention(AttentionBase):
    """Attention with a cache and no parameters, for models with their own projections.

    Attributes:
        decode: Whether calls use the cache unless their `mode` says otherwise.
        max_length: The capacity to allocate. `None`: the length of the allocating input.
        causal: Makes `"full"` mode causal without a mask. Cached modes always are.
        rope: A `Rotary`, applied to queries and keys at each row's own positions.
        window: A query sees itself and the `window - 1` tokens before it, in every mode. The
            cache is then a ring of `window + rewind_slack` slots, and never overflows.
        rewind_slack: How far a ring can always be rewound.
        cache_dtype: A float type, or `jnp.int8`. `None`: that of the keys.
        scale: Multiplies the scores. `None`: `1 / sqrt(head_dim)`.
        logit_softcap: Scores become `cap * tanh(score / cap)`.
        backend: `"auto"`, `"reference"`, `"xla"`, `"native"`, `"cuda"`, `"cudnn"` or `"pallas"`.

    Example:
        >>> import jax.numpy as jnp, flax_cached_attn as fca
        >>> layer = fca.CachedAttention(decode=True, max_length=8)
        >>> x = jnp.ones((2, 3, 4, 16))
        >>> y, state = layer.apply({}, x, x, x, lengths=[3, 1], mutable=["cache"])
        >>> fca.cache_lengths(state["cache"]).tolist()
        [3, 1]
    """

    def __call__(
        self,
        query: Float[Array, "*batch time heads key_dim"],
        key: Float[Array, "*batch time kv_heads key_dim"],
        value: Float[Array, "*batch time kv_heads value_dim"],
        *,
        mask: Shaped[Array, "*#batch #heads #time keys"] | None = None,
        mode: state.Mode = None,
        lengths: Any = None,
    ) -> Float[Array, "*batch time heads value_dim"]:
        """Attends. Query head `h` reads KV head `h // (heads // kv_heads)`.

        Args:
            query: The new tokens' queries.
            key: Their keys.
            value: Their values.
            mask: Lasts one call, and is combined with causality. In cached modes its last axis
                is the new tokens or, except on a ring, the capacity.
            mode: `"full"` (no cache), `"prefill"` or `"decode"` (one token). `None`: by `decode`.
            lengths: Real tokens per row, padded on the right. 0 leaves a row as it is.
        """
        if not (
            query.ndim == key.ndim >= 3
            and key.shape[:-1] == value.shape[:-1]
            and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
            and query.shape[-2] % key.shape[-2] == 0
        ):
            raise ValueError(
                "Expected [*batch, time, heads, head_dim] arrays, with the query's heads a "
                f"multiple of the key's; got {query.shape}, {key.shape} and {value.shape}."
            )
        query, key, value = nn.dtypes.promote_dtype(query, key, value, dtype=None)
        cached, entry, lengths = self._open(query.shape[:-3], query.shape[-3], mode, lengths)
        tokens = Tokens(query, key, value, lengths, mask)
        return self._attend(tokens, cached=cached, entry=entry, mode=mode)

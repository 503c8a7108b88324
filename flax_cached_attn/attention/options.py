"""The fields that every attention layer has, and the checks of an entry against them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.attention.layer_cache import LayerCache
from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.cache import storage
from flax_cached_attn.cache.entry import Keys, Linear, Ring, StaticKeys
from flax_cached_attn.core.checks import count
from flax_cached_attn.kernels import dispatch

Heads = Float[Array, "*batch time kv_heads dim"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A layer's fields, checked. `CachedAttention` documents each."""

    max_length: int | None
    causal: bool
    rope: Rotary | None
    window: int | None
    rewind_slack: int
    cache_dtype: Any
    scale: Any
    logit_softcap: float | None
    backend: str
    static_kv: bool
    chunk_size: int | None
    value_dim: int | None = None

    @classmethod
    def of(cls, layer: Any) -> "Options":
        fields = dataclasses.fields(cls)
        return cls(**{f.name: getattr(layer, f.name) for f in fields if hasattr(layer, f.name)})

    @property
    def reach(self) -> int | None:
        """The most tokens that a query can see, if there is a limit. The cache is then a ring."""
        return min(filter(None, (self.window, self.chunk_size)), default=None)

    def __post_init__(self) -> None:
        dispatch.check_backend(self.backend)
        count("rewind_slack", self.rewind_slack, minimum=0)
        for name in ("max_length", "window", "chunk_size", "value_dim"):
            if getattr(self, name) is not None:
                count(name, getattr(self, name))
        if not isinstance(self.rope, Rotary | None):
            raise TypeError(f"`rope` must be a `Rotary(...)` or None, got {self.rope!r}.")
        if self.logit_softcap is not None and not self.logit_softcap > 0:
            raise ValueError(f"`logit_softcap` must be positive or None, got {self.logit_softcap}.")
        dtype = jnp.dtype(jnp.float32 if self.cache_dtype is None else self.cache_dtype)
        if dtype != jnp.int8 and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"`cache_dtype` must be a float type or int8, got {dtype}.")
        for name in ("causal", "window", "rope", "chunk_size", "value_dim"):
            if self.static_kv and getattr(self, name):
                raise ValueError(
                    f"`static_kv` is cross-attention, and `{name}` is for self-attention. Set only "
                    "one of them."
                )

    def read(self, cache: LayerCache, batch: tuple[int, ...], time: int) -> Keys | None:
        """The layer's entry if it has one, which must be of the kind that these fields call for."""
        if self.reach is not None:
            return cache.read(Ring, batch, time, window=self.reach)
        kind: type[Keys] = StaticKeys if self.static_kv else Linear
        return cache.read(kind, batch, time)

    def empty_entry(self, key: Heads, value: Heads | None, capacity: int) -> Any:
        """An entry for keys and values like these. A ring has its own capacity."""
        if self.reach is not None:
            capacity = self.reach + self.rewind_slack
        batch, stored = key.shape[:-3], {"key": storage.allocate(key, capacity, self.cache_dtype)}
        if value is not None and self.value_dim is None:
            stored["value"] = storage.allocate(value, capacity, self.cache_dtype)
        if self.reach is not None:
            return Ring.empty(batch, window=int(self.reach), **stored)
        return (StaticKeys if self.static_kv else Linear).empty(batch, **stored)

    def with_heads(self, entry: Any, key: Heads, value: Heads | None, capacity: int) -> Any:
        """Gives slots to an entry that was made before the shape of a head was known."""
        if entry.key.data.shape[-2]:
            return entry
        empty = self.empty_entry(key, value, capacity)
        return entry.replace(key=empty.key, value=empty.value)

    def check_heads(self, cache: LayerCache, entry: Keys, key: Heads, value: Any) -> None:
        """Raises unless the entry can hold such keys and values in the layer's `cache_dtype`."""
        if (entry.value is None) != (self.value_dim is not None):
            raise cache.misfit("only one of it and the layer is latent, as by `value_dim`")
        for stored, new in zip(entry.stored, (key, value), strict=False):
            held, wanted = stored.data, self.cache_dtype
            right_type = held.dtype != jnp.int8 if wanted is None else held.dtype == wanted
            if held.shape[-2:] != new.shape[-2:] or not right_type:
                raise cache.misfit(
                    f"it holds {held.dtype} heads of shape {held.shape[-2:]}, and the layer stores "
                    f"{jnp.dtype(new.dtype if wanted is None else wanted)} heads of shape "
                    f"{new.shape[-2:]}"
                )

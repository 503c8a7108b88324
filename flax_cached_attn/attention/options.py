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

    @classmethod
    def of(cls, layer: Any) -> "Options":
        return cls(**{field.name: getattr(layer, field.name) for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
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
        for name in ("causal", "window", "rope") if self.static_kv else ():
            if getattr(self, name):
                raise ValueError(
                    f"`static_kv` is cross-attention, and `{name}` is for self-attention. Set only "
                    "one of them."
                )

    def read(self, cache: LayerCache, batch: tuple[int, ...], time: int) -> Keys | None:
        """The layer's entry if it has one, which must be of the kind that these fields call for."""
        if self.window is not None:
            return cache.read(Ring, batch, time, window=self.window)
        kind: type[Keys] = StaticKeys if self.static_kv else Linear
        return cache.read(kind, batch, time)

    def empty_entry(self, key: Heads, value: Heads, capacity: int) -> Any:
        """An entry for keys and values like these. A ring has its own capacity."""
        if self.window is not None:
            capacity = self.window + self.rewind_slack
        batch = key.shape[:-3]
        stored = {
            "key": storage.allocate(key, capacity, self.cache_dtype),
            "value": storage.allocate(value, capacity, self.cache_dtype),
        }
        if self.window is not None:
            return Ring.empty(batch, window=int(self.window), **stored)
        return (StaticKeys if self.static_kv else Linear).empty(batch, **stored)

    def with_heads(self, entry: Any, key: Heads, value: Heads, capacity: int) -> Any:
        """Gives slots to an entry that was made before the shape of a head was known."""
        if entry.key.data.shape[-2]:
            return entry
        empty = self.empty_entry(key, value, capacity)
        return entry.replace(key=empty.key, value=empty.value)

    def check_heads(self, cache: LayerCache, entry: Keys, key: Heads, value: Heads) -> None:
        """Raises unless the entry can hold such keys and values in the layer's `cache_dtype`."""
        for stored, new in zip(entry.stored, (key, value), strict=True):
            held, wanted = stored.data, self.cache_dtype
            right_type = held.dtype != jnp.int8 if wanted is None else held.dtype == wanted
            if held.shape[-2:] != new.shape[-2:] or not right_type:
                raise cache.misfit(
                    f"it holds {held.dtype} heads of shape {held.shape[-2:]}, and the layer stores "
                    f"{jnp.dtype(new.dtype if wanted is None else wanted)} heads of shape "
                    f"{new.shape[-2:]}"
                )

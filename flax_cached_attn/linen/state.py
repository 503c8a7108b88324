"""What attention and `Positions` share: the mode of a call, and their entry in the collection."""

from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp

from flax_cached_attn._checks import integers, is_traced, per_row, to_host
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import LEFT_BEHIND, Entry
from flax_cached_attn.cache.leaves import attention_indices, leaves_of, read_entry
from flax_cached_attn.cache.operations import check_kind
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.linen.scopes import flags_of

Mode = Literal["full", "prefill", "decode"] | None


def uses_cache(mode: Mode, decode: bool, time: int) -> bool:
    if mode not in (None, "full", "prefill", "decode"):
        raise ValueError(f"Unknown mode {mode!r}; use 'full', 'prefill', 'decode' or None.")
    if mode == "decode" and time != 1:
        raise ValueError(f"mode='decode' takes one token, got {time}; use mode='prefill'.")
    cached = decode if mode is None else mode != "full"
    if cached and time == 0:
        raise ValueError("The input has no tokens. To feed a row nothing, give it `lengths=0`.")
    return cached


def only_allocates(module: nn.Module) -> bool:
    """Whether this pass is `init` or `init_cache`, which leave the cache empty."""
    return module.is_initializing() or flags_of(module).allocate


def path_of(module: nn.Module) -> str:
    return "".join(f"{name}/" for name in module.path)


def read(module: nn.Module, batch: tuple[int, ...], kind: type[Entry], **fields: Any) -> Any:
    """The module's entry if it has one, which must be of this kind and batch shape."""
    path = path_of(module)
    if not module.is_mutable_collection("cache"):
        raise CacheError(
            f"{type(module).__name__}{counters.place(path)} writes to the cache: pass "
            "`mutable=['cache']` to `apply`, and name 'cache' in the `variable_axes` of any "
            "`nn.scan` or `nn.vmap` around it. For a pass with no cache, use mode='full'."
        )
    entry = read_entry(module.variables.get("cache", {}), path)
    if entry is not None:
        check_kind(entry, path, batch, kind, **fields)
    return entry


def store(module: nn.Module, entry: Entry) -> None:
    for name, leaf in leaves_of(entry).items():
        module.put_variable("cache", name, leaf)


def lengths_for(entry: Entry | None, lengths: Any, batch: tuple[int, ...], time: int) -> Any:
    if lengths is not None:
        lengths = per_row("lengths", integers("lengths", lengths), batch)
    return counters.lengths_of_call(entry, lengths, batch, time)


def audit(module: nn.Module, entry: Entry | None, time: int) -> None:
    """In generation's trial pass of one token, raises on a breach of the model contract."""
    if not flags_of(module).audit:
        return
    name = f"{type(module).__name__}{counters.place(path_of(module))}"
    if entry is not None:
        raise ModelContractError(
            f"{name} is called twice in one pass, so both calls would write to one cache. To "
            "share weights between depths, share the projections and give each depth its own "
            "`CachedAttention`."
        )
    if time != 1:
        raise ModelContractError(
            f"{name} sees {time} tokens when the model is given one. Tokens that the model adds "
            "would be added at every step: prefill them once and pass that `cache`. An encoder's "
            "layers need `decode=False`."
        )


def audit_uncached(module: nn.Module, mode: Mode, time: int) -> None:
    """In that same pass, raises if a layer that follows the tokens was left without a cache."""
    if flags_of(module).audit and mode is None and time == 1:
        raise ModelContractError(
            f"{type(module).__name__}{counters.place(path_of(module))} keeps no cache, so it would "
            "start again at every step. Build it with `decode=True`. If it does not work on the "
            "tokens being generated, call it with mode='full'."
        )


def left_behind(module: nn.Module, entry: Entry) -> Entry:
    """Flags a new, empty entry if another attention layer's already holds tokens.

    The cache was then made for a model with fewer layers, and this one would forget the past.
    """
    assert module.scope is not None
    index = next(iter(attention_indices(module.scope.root.variables().get("cache", {}))), None)
    if index is None:
        return entry
    if not is_traced(index) and to_host(index).any():
        raise CacheError(
            f"The cache does not fit{counters.place(path_of(module))}: it has nothing for this "
            "layer, though others hold tokens. Make one for this model with `init_cache`."
        )
    return entry.replace(fault=jnp.where(jnp.any(index), LEFT_BEHIND, entry.fault))

"""Warns about a model's own position counter that adds one for a call of several tokens.

Models written for Flax's layer keep such a counter in the cache, as its lm1b example does. Flax
refuses a longer input, so there the counter is never wrong.
"""

import re
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import attention_indices, foreign_leaves
from flax_cached_attn.core.checks import is_traced, to_host, warn

_NAME_OF_A_COUNTER = re.compile("index|idx|pos|offset|step|count", re.IGNORECASE)


def check(layer: nn.Module, entry: Entry, lengths: Int[Array, "*batch"], time: int) -> None:
    """Looks at the counters that the model has, as `layer` is about to append to `entry`."""
    # Inside a lifted transform a layer sees only its own variables, but its callers see theirs.
    scopes = [
        module.scope for module in (*nn.module._context.module_stack, layer) if module is not None
    ]
    for root in {id(scope.root): scope.root for scope in scopes if scope}.values():
        cache = root.variables().get("cache", {})
        for path, leaf in foreign_leaves(cache).items():
            if not _may_be_a_counter(leaf, entry.batch):
                continue
            if is_traced(leaf):
                lags = time > 1 and _is_something_plus_one(leaf)
            else:
                indices = [entry.index] if not is_traced(entry.index) else _indices(cache)
                name = path.rpartition("/")[2]
                lags = _lags(name, leaf, indices, time if is_traced(lengths) else lengths)
            if lags:
                warn(
                    f"The model's own counter '{path}' does not count every token: it "
                    "seems to add 1 for each call, and a call may now have several tokens. If "
                    "positions come from it, they are wrong. Take them from "
                    "`flax_cached_attn.Positions`, or add the input's length."
                )


def _may_be_a_counter(leaf: Any, batch: tuple[int, ...]) -> bool:
    is_integer = jnp.issubdtype(getattr(leaf, "dtype", bool), np.integer)
    return is_integer and leaf.shape in ((), (1,), batch)


def _indices(cache: Cache) -> list[Int[Array, "..."]]:
    """The attention layers' lengths, as far as they are concrete."""
    return [index for index in attention_indices(cache) if not is_traced(index)]


def _lags(name: str, counter: Int[Array, "..."], indices: list[Array], lengths: Any) -> bool:
    """A model may count a call before its layers run or after, so both are in step."""
    held = min((int(to_host(index).min()) for index in indices), default=0)
    counted, is_named = int(to_host(counter).max()), bool(_NAME_OF_A_COUNTER.search(name))
    if counted < held:
        return is_named
    return counted == held + 1 and np.min(lengths) > 1 and (is_named or counter.ndim == 0)


def _is_something_plus_one(counter: Any) -> bool:
    """A traced counter has no value, but under `jit` it records the operation that made it."""
    operation = getattr(counter, "parent", None)
    if getattr(getattr(operation, "primitive", None), "name", None) != "add":
        return False
    constants: list[Any] = [
        getattr(getattr(operand, "val", None), "val", None)
        for operand in getattr(operation, "in_tracers", ())
    ]
    return any(np.ndim(constant) == 0 and constant == 1 for constant in constants)

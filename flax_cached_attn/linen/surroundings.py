"""What a linen layer can see of the rest of its model's cache, in a direct `apply`."""

import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn.attention.agreement import Record, Surroundings
from flax_cached_attn.cache.leaves import attention_nodes, foreign_leaves
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import ModelContractError

_NAME_OF_A_COUNTER = re.compile("index|idx|pos|offset|step|count", re.IGNORECASE)
# Attributes that we give to a root scope, which lasts one `apply`.
_HELD, _RECORD = "_flax_cached_attn_held", "_flax_cached_attn_record"


def note_start(layer: nn.Module) -> None:
    """Remembers the rows' lengths, when the first layer of a pass is about to change them."""
    for root in _roots(layer):
        if not hasattr(root, _HELD):
            setattr(root, _HELD, [node["cache_index"] for node in _attention_in(root)[:1]])


def held_before(layer: nn.Module) -> Int[Array, "*rows"] | None:
    """The lengths of some attention layer before this pass, if any had a cache."""
    return next((index for root in _roots(layer) for index in getattr(root, _HELD)), None)


def records(layer: nn.Module) -> Surroundings:
    found = [vars(root).setdefault(_RECORD, Record()) for root in _roots(layer)]
    return Surroundings(layer.path, found[0], found[::-1])


def change_attention_faults(layer: nn.Module, change: Callable[[Array], Array]) -> None:
    """Within the innermost lifted transform, since only its variables can be written from here."""
    assert layer.scope is not None
    for node in _attention_in(layer.scope.root):
        node["cache_fault"] = change(node["cache_fault"])


def _attention_in(root: Any) -> list[Any]:
    return attention_nodes(root.variables().get("cache", {}))


def check_own_counters(layer: nn.Module, lengths: Int[Array, "*batch"], time: int) -> None:
    """Raises unless each position counter of the model's own has counted this call's tokens.

    Models written for Flax's layer keep such a counter in the cache and add 1 for each call, as
    its lm1b example does. Flax refuses a longer input, so there the counter is never wrong.
    """
    leaves: dict[str, Any] = {}
    for root in _roots(layer) if time != 1 else ():  # An inner scope has the later values.
        found = foreign_leaves(root.variables().get("cache", {}))
        leaves |= {"/".join((*root.path, path)): leaf for path, leaf in found.items()}
    for path, leaf in leaves.items():
        is_integer = jnp.issubdtype(getattr(leaf, "dtype", bool), np.integer)
        is_named = _NAME_OF_A_COUNTER.search(path.rpartition("/")[2])
        is_counter = is_integer and leaf.shape in (((), (1,), lengths.shape) if is_named else [()])
        if is_counter and not _has_counted(leaf, held_before(layer), lengths, time):
            raise ModelContractError(
                f"The model's own counter '{path}' has not counted the {time} tokens of this call, "
                "so positions that come from it would be wrong. Take them from "
                "`flax_cached_attn.Positions`, or add the input's length before the layers run. "
                "What counts something else belongs in another collection than 'cache'."
            )


def _roots(layer: nn.Module) -> list[Any]:
    """Outermost first. Inside a lifted transform, a scope has only that part's variables."""
    roots: dict[int, Any] = {}
    for module in (*nn.module._context.module_stack, layer):
        if type(module).__name__.startswith("Jit"):  # Its trace outlives the scopes around it.
            roots.clear()
        if module is not None and module.scope is not None:
            roots.setdefault(id(module.scope.root), module.scope.root)
    # A model may call another's `apply`, which starts again from the empty path.
    found = list(roots.values())
    return found[max((i for i, root in enumerate(found) if not root.path), default=0) :]


def _has_counted(counter: Any, held: Any, lengths: Any, time: int) -> bool:
    if not is_traced(counter):
        held = 0 if held is None or is_traced(held) else int(to_host(held).min())
        return to_host(counter).max() >= held + (2 if is_traced(lengths) else np.max(lengths))
    # A traced counter has no value, but under `jit` it records the operation that made it.
    operation = getattr(counter, "parent", None)
    constants: list[Any] = [
        getattr(getattr(operand, "val", None), "val", None)
        for operand in getattr(operation, "in_tracers", ())
    ]
    is_sum = getattr(getattr(operation, "primitive", None), "name", None) == "add"
    return is_sum and all(x is None or np.ndim(x) or x == time for x in constants)

"""A linen module and its variables, behind the model protocol."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from flax import traverse_util
from flax.core import DenyList, unfreeze

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.core.trees import PackedTree, Static
from flax_cached_attn.linen import scopes
from flax_cached_attn.linen.attention import AttentionBase
from flax_cached_attn.linen.layer_cache import path_of
from flax_cached_attn.model.protocol import AttentionLog, Method, Model, PassFlags, Variables

Interceptor = Callable[..., Any]
# A model whose batch statistics are mutable may take that to mean that it is training.
_ANY_STATE = DenyList(("params", "batch_stats"))


class _Code(NamedTuple):
    """What is called, and the interceptors that were active when it was asked for."""

    module: nn.Module
    method: Method
    interceptors: tuple[Interceptor, ...]


def adapt(module: nn.Module, variables: Variables | None, method: Method) -> Model:
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"`variables` must be a mapping such as {{'params': ...}}, got {type(variables)}."
        )
    if isinstance(getattr(method, "__self__", None), nn.Module):
        method = method.__func__  # type: ignore[union-attr]
    weights = {name: collection for name, collection in variables.items() if name != "cache"}
    code = _Code(module, method, tuple(nn.module._global_interceptor_stack))
    return LinenModel(PackedTree.pack(weights), Static(code))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinenModel(Model):
    @property
    def name(self) -> str:
        return type(self.code.value.module).__name__

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        module, method, _ = self.code.value
        return inspect.signature(scopes.bound_method(module, method)).parameters

    @property
    def is_bundled(self) -> bool:
        module, method, interceptors = self.code.value
        is_ours = type(module).__module__.startswith("flax_cached_attn.models.")
        return is_ours and method is None and not interceptors

    def apply(
        self,
        cache: Cache,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        flags: PassFlags,
        log: AttentionLog | None = None,
    ) -> tuple[Any, Cache]:
        module, method, interceptors = self.code.value
        if log is not None:
            interceptors = (*interceptors, functools.partial(_note_attention, log))
        variables = self.weights.unpack() | ({"cache": cache} if cache else {})
        mutable = _ANY_STATE if flags.keeps_initial_state else ("cache",)
        with _only_interceptors(interceptors):
            output, state = scopes.apply(module, variables, flags, method, args, kwargs, mutable)
        return output, state.get("cache", {})

    def other_state(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        module, method, interceptors = self.code.value
        flags, variables = PassFlags(allocate=True, unsized=True), self.weights.unpack()
        with _only_interceptors(interceptors):
            state = scopes.apply(module, variables, flags, method, args, kwargs, mutable=True)[1]
        given = set(map(id, self.weights.arrays))
        return {
            path: leaf
            for path, leaf in traverse_util.flatten_dict(state, sep="/").items()
            if hasattr(leaf, "shape")  # What `sow` writes is a tuple, and is never read.
            and id(leaf) not in given
            and path.split("/")[0] not in ("cache", "params", "batch_stats", "perturbations")
        }

    def explain_other_state(self, path: str) -> str:
        return (
            f"{self.name} writes '{path}' only if that collection is mutable, and generation "
            "carries only the cache from call to call. If its logits depend on that state, step "
            f"the model yourself, with `apply(..., mutable=['cache', {path.split('/')[0]!r}])`."
        )

    def import_cache(self, cache: Any) -> Cache:
        return unfreeze(cache)


def _note_attention(
    log: AttentionLog, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    layer = context.module
    is_flaxs = isinstance(layer, nn.MultiHeadDotProductAttention)
    if isinstance(layer, AttentionBase):
        log.note_backend(layer.backend)
    elif is_flaxs and context.method_name == "__call__":
        positional = args[:1] if isinstance(layer, nn.SelfAttention) else args[:2]
        named = [kwargs.get(name) for name in ("inputs_k", "inputs_kv")]
        for inputs in (*named, *reversed(positional), kwargs.get("inputs_q")):
            if getattr(inputs, "ndim", 0) >= 2:
                log.keys[path_of(layer)] = inputs.shape[-2]
                break
    return call(*args, **kwargs)


@contextlib.contextmanager
def _only_interceptors(newest_first: Sequence[Interceptor]) -> Iterator[None]:
    """A stream is traced later than it is asked for, when other interceptors may be active."""
    stack = nn.module._global_interceptor_stack

    def replace(new: Sequence[Interceptor]) -> list[Interceptor]:
        old = [stack.pop() for _ in range(len(stack))]
        for interceptor in reversed(new):
            stack.push(interceptor)
        return old

    active = replace(newest_first)
    try:
        yield
    finally:
        replace(active)

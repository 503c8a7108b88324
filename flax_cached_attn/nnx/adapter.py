"""An NNX module behind the model protocol.

The user's model is only read. Each pass builds a copy from its graph and its weights, gives the
copy's layers their cache and their `Orders`, calls it, and collects the cache.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from flax_cached_attn.cache.counters import place
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.core.fingerprint import Summarized
from flax_cached_attn.core.trees import PackedTree, Static
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.protocol import AttentionLog, Method, Model, PassFlags, Variables
from flax_cached_attn.nnx.attention import AttentionBase
from flax_cached_attn.nnx.bridge import LinenInside
from flax_cached_attn.nnx.bridge import prepare_inside_linen as prepare_inside_linen
from flax_cached_attn.nnx.dataflow import depends_on_argument
from flax_cached_attn.nnx.layer_cache import CachedLayer, Orders, Output, Survey
from flax_cached_attn.nnx.structure import structure_of

Path = tuple[Any, ...]
# A pass may write to these without changing what a later one computes.
_NOT_STATE = (nnx.Param, nnx.BatchStat, nnx.RngState, nnx.Intermediate, nnx.Perturbation)


class _Code(NamedTuple):
    """A model without its arrays, and the method to call."""

    graph: Summarized
    method: Method


def adapt(module: nnx.Module, variables: Variables | None, method: Method) -> Model:
    if variables is not None:
        raise TypeError(
            f"An NNX model holds its own weights, so no `variables` follow it; got "
            f"{type(variables).__name__}. Use `nnx.update` to change them."
        )
    structure = structure_of(module)
    if isinstance(getattr(method, "__self__", None), structure.graph.classes[0]):
        method = method.__func__  # type: ignore[union-attr]
    return NNXModel(PackedTree.pack(structure.weights()), Static(_Code(structure.graph, method)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NNXModel(Model):
    @property
    def name(self) -> str:
        return self.code.value.graph.classes[0].__name__

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        kind, method = self.code.value.graph.classes[0], self.code.value.method
        function = method if callable(method) else getattr(kind, method or "__call__", None)
        if function is None:  # an attribute, such as a submodule
            return inspect.signature(self._bound(self._copy())).parameters
        return dict(list(inspect.signature(function).parameters.items())[1:])

    def apply(
        self,
        cache: Cache,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        flags: PassFlags,
        log: AttentionLog | None = None,
    ) -> tuple[Any, Cache]:
        model = self._prepared(cache, args, kwargs, flags)
        if log is not None:
            _log_attention(model, log)
        output = self._bound(model)(*args, **kwargs)
        return output, _cache_of(model, with_own_counters=flags.audit)

    def other_state(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        model = self._prepared({}, args, kwargs, PassFlags(allocate=True, unsized=True))

        def arrays() -> dict[str, Any]:
            state = nnx.to_flat_state(nnx.state(model, nnx.Not((*_NOT_STATE, Output)), graph=True))
            return {"/".join(map(str, path)): jax.tree.leaves(leaf) for path, leaf in state}

        before = arrays()
        self._bound(model)(*args, **kwargs)
        return {
            path: leaves[0]
            for path, leaves in arrays().items()
            if leaves and hasattr(leaves[0], "shape") and leaves[0] is not before.get(path, [0])[0]
        }

    def explain_other_state(self, path: str) -> str:
        return (
            f"{self.name} changes '{path}' when it is called, and generation carries only the "
            "state of this package's layers from call to call. If its logits depend on that "
            "variable, replace it with `Positions` or `Recurrent`."
        )

    def export_cache(self, cache: Cache) -> Any:
        return nnx.State(jax.tree.map(nnx.Cache, cache))

    def import_cache(self, cache: Any) -> Any:
        if isinstance(cache, Mapping):
            return {name: self.import_cache(child) for name, child in cache.items()}
        return cache[...] if isinstance(cache, nnx.Variable) else cache

    def _copy(self) -> nnx.Module:
        """The model with variables of its own, and with dropout and batch statistics off."""
        model = nnx.unflatten(self.code.value.graph.value, self.weights.unpack())
        model.set_attributes(
            deterministic=True, use_running_average=True, raise_if_not_found=False, graph=True
        )
        return model

    def _bound(self, model: nnx.Module) -> Callable[..., Any]:
        method = self.code.value.method
        if callable(method):
            return functools.partial(method, model)
        return getattr(model, method or "__call__")

    def _prepared(
        self, cache: Cache, args: tuple[Any, ...], kwargs: Mapping[str, Any], flags: PassFlags
    ) -> nnx.Module:
        """A copy in which the layers that have an entry decode, or those that should get one."""
        leaves: dict[Path, dict[str, Any]] = {}
        for (*path, name), leaf in traverse_util.flatten_dict(dict(cache)).items():
            leaves.setdefault(tuple(path), {})[name] = leaf
        decoding = self._layers_on_tokens(args, kwargs) if flags.allocate else set(leaves)
        model = self._copy()
        for path, wrapper in _linen_wrappers(model):
            inside = {p[len(path) :]: leaves.pop(p) for p in list(leaves) if p[: len(path)] == path}
            flat = {(*p, name): leaf for p, own in inside.items() for name, leaf in own.items()}
            LinenInside.take_over(
                wrapper, Orders(_text(path), flags), traverse_util.unflatten_dict(flat)
            )
        for path, layer in _layers(model, decoding):
            decodes = None if decoding is None else path in decoding
            own = dataclasses.replace(flags, audit=False) if decodes is False else flags
            layer._orders = Orders(_text(path), own, decodes)
            if flags.allocate:
                layer._output = Output({})
            for name, leaf in leaves.pop(path, {}).items():
                setattr(layer, name, nnx.Cache(leaf))
        for path in leaves:
            raise CacheError(
                f"The cache does not fit {self.name}: it has an entry{place(_text(path))}, where "
                "the model has no such layer. Make one for this model with `init_cache`."
            )
        return model

    def _layers_on_tokens(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> set[Path] | None:
        """The layers that need a cache; `None` if there is no telling which argument is the tokens.

        A model is usually kept with one `decode` flag on every layer, so the flags cannot say.
        Self-attention needs a cache if its queries and its keys both depend on the tokens, which
        those of an encoder and of cross-attention do not.
        """
        if len(args) != 1 or min(map(jnp.ndim, jax.tree.leaves(args[0])), default=0) < 2:
            return None
        found: set[Path] = set()
        # A module of the user's may call other layers once its own `decode` flag is set.
        while True:
            more = self._survey(args[0], kwargs, found)
            if more <= found or not any(_own_flags_to_set(self._copy(), more)):
                return found | more
            found |= more

    def _survey(self, tokens: Any, kwargs: Mapping[str, Any], decoding: set[Path]) -> set[Path]:
        calls, time = self._calls(tokens, kwargs, decoding), jax.tree.leaves(tokens)[0].shape[1]
        found = {path for path, call in calls.items() if call.inputs and all(call.inputs)}
        # An input may take only its shape from the tokens, or a source just happen to be as long.
        alike = [
            path
            for path, call in calls.items()
            if call.times == {time} and not any(call.inputs) and (call.is_asked or not call.inputs)
        ]
        if alike:
            longer = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((len(x), time + 1, *x.shape[2:]), x.dtype), tokens
            )
            with contextlib.suppress(
                TypeError, ValueError
            ):  # Other arguments have that length too.
                again = self._calls(longer, kwargs, decoding)
                alike = [path for path in alike if again[path].times != {time}]
        for path in [path for path in alike if not calls[path].inputs][:1]:
            raise ModelContractError(_LOST_STATE.format(place=place(_text(path))))
        return found.union(alike)

    def _calls(
        self, tokens: Any, kwargs: Mapping[str, Any], decoding: set[Path]
    ) -> dict[Path, "_Call"]:
        survey = Survey()
        paths: list[Path] = []

        def reports(tokens: Any) -> dict[str, Any]:
            model = self._copy()
            for path, wrapper in _linen_wrappers(model):
                flags = PassFlags(allocate=True, unsized=True)
                LinenInside.take_over(wrapper, Orders(_text(path), flags, False, survey), {})
            for path, layer in _layers(model, decoding):
                layer._orders = Orders(_text(path), PassFlags(), False, survey)
                layer._output = Output({})
                paths.append(path)
            self._bound(model)(tokens, **kwargs)
            layers = [(path, m) for path, m in _modules(model) if isinstance(m, CachedLayer)]
            return {_text(path): layer._output.get_value() for path, layer in layers}

        depends, uncalled = depends_on_argument(reports, tokens), (False, set[int]())
        return {
            path: _Call(*survey.calls.get(_text(path), uncalled), [*depends[_text(path)].values()])
            for path in paths
        }


class _Call(NamedTuple):
    """What a survey found of one layer. `inputs` says of each whether it depends on the tokens."""

    is_asked: bool
    times: set[int]
    inputs: list[bool]


_LOST_STATE = (
    "What the layer{place} writes to its cache does not get back to the model. Pass the layer to "
    "an NNX transform as an argument, such as `nnx.scan` over axis 0 or `nnx.remat`. From a "
    "`jax.lax.scan`, return each layer's `nnx.state` and give it to `nnx.update`. If it does not "
    "work on the tokens being generated, call it with mode='full'."
)


def _modules(model: nnx.Module) -> Iterator[tuple[Path, Any]]:
    return nnx.iter_modules(model, graph=True)


def _linen_wrappers(model: nnx.Module) -> list[tuple[Path, Any]]:
    return [(path, m) for path, m in _modules(model) if isinstance(m, nnx.bridge.ToNNX)]


def _text(path: Path) -> str:
    return "".join(f"{name}/" for name in path)


def _layers(model: nnx.Module, decoding: set[Path] | None) -> list[tuple[Path, Any]]:
    """This package's layers, after the `decode` flags of the other modules are set to suit them."""
    for module in _own_flags_to_set(model, decoding or set()):
        module.decode = True
    layers = []
    for path, module in _modules(model):
        if isinstance(module, CachedLayer):
            layers.append((path, module))
        elif isinstance(module, nnx.MultiHeadAttention):
            module.decode = False  # It has no cache here, which generation's check reports.
    return layers


def _own_flags_to_set(model: nnx.Module, decoding: set[Path]) -> list[Any]:
    """The user's modules that hold one of these layers, and whose own `decode` flag is off."""
    around = {path[:end] for path in decoding for end in range(len(path))}
    flags = [(m, vars(m).get("decode", True)) for path, m in _modules(model) if path in around]
    return [module for module, flag in flags if flag is None or flag is False]


def _cache_of(model: nnx.Module, with_own_counters: bool) -> Cache:
    """The layers' leaves. With the model's own counters among them, generation refuses it."""
    flat: dict[Path, Any] = {}
    for path, module in _modules(model):
        leaves = {}
        if isinstance(module, LinenInside):
            flat |= {
                (*path, *p): x
                for p, x in traverse_util.flatten_dict(module._output.get_value()).items()
            }
        elif isinstance(module, CachedLayer) and module._output is not None:
            leaves = module._output.get_value()
        elif isinstance(module, CachedLayer):
            leaves = {name: variable[...] for name, variable in module._cache_variables().items()}
        elif with_own_counters:
            leaves = {name: v[...] for name, v in vars(module).items() if _is_counter(v)}
        flat |= {(*path, name): leaf for name, leaf in leaves.items()}
    return traverse_util.unflatten_dict(flat)


def _is_counter(value: Any) -> bool:
    return isinstance(value, nnx.Cache) and jnp.issubdtype(
        getattr(value, "dtype", bool), jnp.integer
    )


def _log_attention(model: nnx.Module, log: AttentionLog) -> None:
    def noting(path: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def attention_fn(query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            log.keys[path] = key.shape[-3]
            return function(query, key, *args, **kwargs)

        return attention_fn

    for path, layer in _modules(model):
        if isinstance(layer, AttentionBase):
            log.note_backend(layer.backend)
        elif isinstance(layer, nnx.MultiHeadAttention) and not nnx.is_data(layer.attention_fn):
            layer.attention_fn = noting(_text(path), layer.attention_fn)

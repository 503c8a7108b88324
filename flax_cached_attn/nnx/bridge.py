"""Reaches this package's layers across `flax.nnx.bridge`, in both directions."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from flax.nnx import bridge

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.model.protocol import PassFlags, adapt
from flax_cached_attn.nnx.layer_cache import CachedLayer, Orders, Output


class LinenInside(bridge.ToNNX):
    """What a `ToNNX` becomes in the adapter's copy of a model. It holds its part of the cache."""

    _orders: Orders
    _output: Any

    @classmethod
    def take_over(cls, module: Any, orders: Orders, cache: Cache) -> None:
        object.__setattr__(module, "__class__", cls)
        module._orders, module._output = orders, Output(dict(cache))

    def __call__(
        self, *args: Any, rngs: Any = None, method: Any = None, mutable: Any = None, **kwargs: Any
    ) -> Any:
        held = {k: v for k, v in vars(self).items() if not k.startswith(("to_nnx__", "_"))}
        variables = bridge.variables.nnx_attrs_to_linen_vars(held)
        if isinstance(rngs := self.to_nnx__rngs if rngs is None else rngs, nnx.Rngs):
            keys = {name: stream() for name, stream in rngs.items()}
            kwargs["rngs"] = {"params": keys.pop("default")} | keys if "default" in keys else keys
        model = adapt(self.to_nnx__module, variables, method)
        output, cache = model.apply(self._output.get_value(), args, kwargs, self._orders.flags)
        if cache and self._orders.survey is None:
            self._output.set_value(dict(cache))
        return output


def prepare_inside_linen(module: Any, flags: PassFlags, path: str, cache: Mapping[Any, Any]) -> Any:
    """Gives the pass's flags and its cache to an NNX module that a `ToLinen` has just built."""
    for names, layer in nnx.iter_modules(module, graph=True):
        if isinstance(layer, CachedLayer):
            layer._drop_cache()  # The module's constructor may have made one.
            layer._orders = Orders(path + "".join(f"{name}/" for name in names), flags)
    nnx.update(module, jax.tree.map(nnx.Cache, dict(cache)))
    return module

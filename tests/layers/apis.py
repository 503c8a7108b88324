"""One way to call a layer of either API, so that a test's cases serve both."""

import dataclasses
import functools

import jax
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import random_variables, with_params

both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])
# The APIs share all but a thin layer, so for costly cases the second waits for the slow tests.
nnx_when_slow = pytest.mark.parametrize(
    "api", ["linen", pytest.param("nnx", marks=pytest.mark.slow)]
)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer as pure functions of linen's variables and of the API's own form of a cache."""

    api: str
    name: str
    fields: tuple
    remat: bool = False

    @classmethod
    def of(cls, api, name="MultiHeadAttention", remat=False, **fields):
        return cls(api, name, tuple(fields.items()), remat)

    @property
    def linen(self):
        return getattr(fca, self.name)(**dict(self.fields))

    def module(self, variables):
        """A new NNX layer with these weights."""
        make = functools.partial(getattr(fca.nnx, self.name), **dict(self.fields))
        if self.name != "MultiHeadAttention":
            return make()
        params = variables["params"]
        features = params["query"]["kernel"].shape[0]
        make = functools.partial(make, in_features=features, keep_rngs=False)
        return with_params(lambda rngs: make(rngs=rngs), params)

    def variables(self, *args, **kwargs):
        if self.name != "MultiHeadAttention":
            return {}
        return random_variables(self.linen, *args, **kwargs)

    def empty(self, variables, *args, max_length, **kwargs):
        model = (self.linen, variables) if self.api == "linen" else (self.module(variables),)
        return fca.init_cache(*model, *args, max_length=max_length, **kwargs)

    def dropout_arguments(self):
        key = jax.random.key(0)
        keys = {"dropout_rng": key} if self.api == "linen" else {"rngs": nnx.Rngs(key)}
        return keys | {"deterministic": False}

    def __call__(self, variables, cache, *args, method="__call__", **kwargs):
        """The output and the new cache. `cache` may be None."""
        if self.api == "linen":

            def apply(variables, cache):
                state = {} if cache is None else {"cache": cache}
                y, state = self.linen.apply(
                    variables | state, *args, method=method, mutable=["cache"], **kwargs
                )
                return y, state.get("cache")

            return (jax.checkpoint(apply) if self.remat else apply)(variables, cache)

        def call(module):
            return getattr(module, method)(*args, **kwargs)

        module = self.module(variables)
        nnx.update(module, cache or {})
        y = (nnx.remat(call) if self.remat else call)(module)
        return y, nnx.state(module, nnx.Cache) or None


@functools.partial(jax.jit, static_argnums=0)
def feed(layer, variables, cache, x, lengths=None):
    return layer(variables, cache if lengths is None else fca.with_lengths(cache, lengths), x)

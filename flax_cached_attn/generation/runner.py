"""The one place where generation calls a model."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn._sharding import Split
from flax_cached_attn._trees import Mixed, Static
from flax_cached_attn.cache import allocation
from flax_cached_attn.cache.allocation import Method, Request
from flax_cached_attn.cache.entry import Cache, Entry, entries
from flax_cached_attn.cache.operations import with_lengths
from flax_cached_attn.errors import CacheError, ModelContractError


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What a trial pass showed of a model.

    Attributes:
        shapes: Its cache. A layer with no `max_length` has capacity 0 here.
    """

    shapes: Cache
    vocabulary: int

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        return entries(self.shapes)

    def limit(self, kind: str) -> int | None:
        """The least limit that a layer of this kind, `linear` or `positions`, sets."""
        limits = (e.limit for e in self.entries.values() if e.kind.startswith(kind))
        return min(filter(None, limits), default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner:
    """A model with its arguments, as a pytree: weights are inputs of a program, not constants."""

    variables: Mixed
    kwargs: Mixed
    row_kwargs: Mixed
    call: Static = dataclasses.field(metadata={"static": True})
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(
        cls,
        model: nn.Module,
        variables: Mapping[str, Any],
        method: Method,
        model_kwargs: Mapping[str, Any] | None,
        row_kwargs: Mapping[str, Any] | None,
        batch: int,
    ) -> "Runner":
        variables = allocation.without_cache(model, variables)
        shared, rows = dict(model_kwargs or {}), dict(row_kwargs or {})
        if both := shared.keys() & rows.keys():
            raise ValueError(f"{sorted(both)} cannot be in both `model_kwargs` and `row_kwargs`.")
        for path, leaf in jax.tree.leaves_with_path(rows):
            if getattr(leaf, "shape", ())[:1] != (batch,):
                raise ValueError(
                    f"row_kwargs{jax.tree_util.keystr(path)} must be an array with one row for "
                    f"each of the {batch} prompts; its shape is {getattr(leaf, 'shape', None)}. "
                    "What all rows share goes in `model_kwargs`."
                )
        if isinstance(getattr(method, "__self__", None), nn.Module):
            method = method.__func__  # type: ignore[union-attr]
        return cls(
            Mixed.pack(variables), Mixed.pack(shared), Mixed.pack(rows), Static((model, method))
        )

    def forked(self, copies: int) -> "Runner":
        rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, copies, axis=0), self.row_kwargs)
        return dataclasses.replace(self, row_kwargs=rows)

    def layout(self, batch: int) -> Layout:
        """Checks the model contract by tracing, once for each model and batch size."""
        leaves, structure = jax.tree.flatten(self)
        return _layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), batch)

    def feed(
        self,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, " batch"],
        *,
        last_only: bool = True,
    ) -> tuple[Float[Array, "batch #time vocab"], Any]:
        """Appends each row's first `lengths` tokens. Returns float32 logits and the cache."""
        time = tokens.shape[1]
        tokens = jnp.where(jnp.arange(time)[None] < lengths[:, None], tokens, 0)
        at = jnp.maximum(lengths - 1, 0) if last_only and time > 1 else None
        request = Request(split=self.split)
        logits, cache = self._apply(request, {"cache": with_lengths(cache, lengths)}, tokens, at)
        if at is not None and logits.shape[1] > 1:
            logits = jnp.take_along_axis(logits, at[:, None, None], axis=1)
        for entry in entries(cache).values():
            # A failed attention layer gives NaN by itself, but a table lookup may just clamp.
            if entry.key is None:
                failed = entry.fault.reshape(-1, len(tokens)).any(0)
                logits = jnp.where(failed[:, None, None], jnp.nan, logits)
        return logits.astype(jnp.float32), cache

    def _apply(
        self, request: Request, state: dict[str, Any], tokens: Array, at: Array | None
    ) -> tuple[Array, Any]:
        model, method = self.call.value
        kwargs = self.kwargs.unpack() | self.row_kwargs.unpack()
        opted_in = (
            "logits_at" in inspect.signature(allocation.bound_method(model, method)).parameters
        )
        if opted_in:
            kwargs["logits_at"] = at
        variables = self.variables.unpack() | state
        logits, cache = allocation.apply(model, variables, request, method, (tokens,), kwargs)

        expected = (len(tokens), 1 if opted_in and at is not None else tokens.shape[1])
        if getattr(logits, "shape", ())[:-1] != expected:
            found = jax.tree.map(jnp.shape, logits)
            raise ModelContractError(
                f"For tokens of shape {tokens.shape}, {type(model).__name__} must return one array "
                f"of logits, [{expected[0]}, {expected[1]}, vocab]; it returned {found}. Pass a "
                "`method` that returns only the logits."
            )
        return logits, cache


@functools.lru_cache(maxsize=64)
def _layout(structure: Any, types: tuple[Any, ...], batch: int) -> Layout:
    def trial(runner: Runner) -> tuple[Array, Any]:
        tokens = jnp.zeros((batch, 1), jnp.int32)
        return runner._apply(Request(allocate=True, audit=True), {}, tokens, None)

    runner = structure.unflatten([jax.ShapeDtypeStruct(*of) for of in types])
    logits, shapes = jax.eval_shape(trial, runner)
    allocation.require_cache(runner.call.value[0], shapes)
    layout = Layout(shapes, logits.shape[-1])
    try:
        found = layout.entries
    except CacheError as error:
        raise ModelContractError(str(error)) from None
    for path, entry in found.items():
        if entry.batch != (batch,):
            raise ModelContractError(
                f"The layer at '{path}' sees batch shape {entry.batch} when the model is given "
                f"{batch} rows. Generation needs one row of cache for each row of tokens."
            )
    return layout

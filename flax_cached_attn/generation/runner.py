"""The one place where generation calls a model."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn._sharding import Split
from flax_cached_attn._trees import Mixed, statics_in
from flax_cached_attn.cache import allocation, stacks
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.operations import with_lengths
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.generation import inspection
from flax_cached_attn.model import AttentionLog, Method, Model, PassFlags, adapt
from flax_cached_attn.rewriting.accelerate import rewritten


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Layout:
    """What a trial pass of one token showed of a model. Two are equal if their caches are alike.

    Attributes:
        shapes: Its cache. A layer with no `max_length` has capacity 0 here.
        held_shapes: That cache as generation holds it, which on a GPU is unstacked.
        backend: Its attention layers', which also decides how their keys are copied.
        rounds_coarsely: Whether it quantizes, or has floats narrower than float32.
        is_random: Whether it draws random numbers.
        flax_attention: By path, how many keys each of Flax's own attention layers was given.
        refused_chunks: The widths of prefill that the model has since turned out not to take.
    """

    shapes: Cache
    held_shapes: Cache
    backend: str
    vocabulary: int
    takes_logits_at: bool
    rounds_coarsely: bool
    is_random: bool
    flax_attention: dict[str, int]
    refused_chunks: set[int] = dataclasses.field(default_factory=set)

    def __hash__(self) -> int:
        return hash(self._cache_type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and other._cache_type == self._cache_type

    @functools.cached_property
    def _cache_type(self) -> Hashable:
        leaves, structure = jax.tree.flatten(self.held_shapes)
        return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        return entries(self.shapes)

    def limit(self, resizable: bool) -> int | None:
        """The least limit that the linear layers set, or else the least that the others do."""
        limits = (e.limit for e in self.entries.values() if e.resizable == resizable)
        return min(filter(None, limits), default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner:
    """A model with its arguments, as a pytree: weights are inputs of a program, not constants."""

    model: Model
    kwargs: Mixed
    row_kwargs: Mixed
    prompt_kwargs: Mixed = dataclasses.field(default_factory=lambda: Mixed.pack({}))
    prefix_lengths: Int[Array, " batch"] | None = None
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(
        cls,
        model: Any,
        variables: Mapping[str, Any],
        method: Method,
        model_kwargs: Mapping[str, Any] | None,
        row_kwargs: Mapping[str, Any] | None,
        batch: int,
    ) -> "Runner":
        adapted = adapt(model, variables, method)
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
        return cls(adapted, Mixed.pack(shared), Mixed.pack(rows))

    def forked(self, copies: int) -> "Runner":
        if copies == 1:
            return self
        rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, copies, axis=0), self.row_kwargs)
        return dataclasses.replace(self, row_kwargs=rows)

    @property
    def takes_logits_at(self) -> bool:
        return "logits_at" in self.model.parameters

    def layout(self, batch: int) -> Layout:
        """Checks the model contract by tracing, once for each model and batch size."""
        leaves, structure = jax.tree.flatten(self)
        types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
        return _layout(
            structure, types, batch, jax.dtypes.canonicalize_dtype(float), unrolls_scans()
        )

    def feed(
        self,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, " batch"],
        *,
        last_only: bool = True,
    ) -> tuple[Float[Array, "batch #time vocab"], Any]:
        """Appends each row's first `lengths` tokens. Returns float32 logits and the cache.

        If the cache is unstacked, the scan over its layers is unrolled to update them in place.
        """
        time = tokens.shape[1]
        tokens = jnp.where(jnp.arange(time)[None] < lengths[:, None], tokens, 0)
        at = jnp.maximum(lengths - 1, 0) if last_only and time > 1 else None
        flags = PassFlags(split=self.split)

        def call(model: Model) -> tuple[Array, Any]:
            runner = dataclasses.replace(self, model=model)
            apply = functools.partial(runner.apply, flags, tokens=tokens, at=at)
            return stacks.by_layers(apply, cache) if stacks.is_unstacked(cache) else apply(cache)

        cache = with_lengths(cache, lengths)
        logits, cache = rewritten(call, self.model)
        if at is not None and logits.shape[1] > 1:
            logits = jnp.take_along_axis(logits, at[:, None, None], axis=1)
        for entry in entries(cache).values():
            # A failed attention layer gives NaN by itself, but a table lookup may just clamp.
            if not entry.holds_keys:
                failed = entry.fault.reshape(-1, len(tokens)).any(0)
                logits = jnp.where(failed[:, None, None], jnp.nan, logits)
        return logits.astype(jnp.float32), cache

    def keywords(self, at: Int[Array, " batch"] | None) -> dict[str, Any]:
        kwargs = self.kwargs.unpack() | self.row_kwargs.unpack()
        return kwargs | ({"logits_at": at} if self.takes_logits_at else {})

    def apply(
        self,
        flags: PassFlags,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        at: Int[Array, " batch"] | None,
        log: AttentionLog | None = None,
    ) -> tuple[Float[Array, "batch #time vocab"], Any]:
        """One call of the model. Returns its logits and its cache."""
        logits, cache = self.model.apply(cache, (tokens,), self.keywords(at), flags, log)

        expected = (len(tokens), 1 if self.takes_logits_at and at is not None else tokens.shape[1])
        if getattr(logits, "shape", ())[:-1] != expected:
            found = jax.tree.map(jnp.shape, logits)
            raise ModelContractError(
                f"For tokens of shape {tokens.shape}, {self.model.name} must return one array "
                f"of logits, [{expected[0]}, {expected[1]}, vocab]; it returned {found}. Pass a "
                "`method` that returns only the logits."
            )
        return logits, cache


def unrolls_scans() -> bool:
    """A CPU's compiler would hold a copy of every layer's weights at once, which is slower."""
    return jax.default_backend() == "gpu"


@functools.lru_cache(maxsize=64)
def _layout(
    structure: Any, types: tuple[Any, ...], batch: int, default_float: Any, may_unstack: bool
) -> Layout:
    """`default_float` keeps what is traced under `jax_enable_x64` apart."""
    log = AttentionLog()

    def trial(runner: Runner) -> tuple[Array, Any]:
        flags = PassFlags(allocate=True, audit=True, unsized=True)
        tokens = jnp.zeros((batch, 1), jnp.int32)
        return runner.apply(flags, {}, tokens, None, log)

    runner = structure.unflatten([jax.ShapeDtypeStruct(*of) for of in types])
    jaxpr, (logits, shapes) = jax.make_jaxpr(trial, return_shape=True)(runner)
    for static in statics_in(runner):
        static.absorb_changes()
    allocation.require_cache(runner.model.name, shapes)
    try:
        found = entries(shapes)
    except CacheError as error:
        raise ModelContractError(str(error)) from None
    unstack = may_unstack and any(entry.marker.ndim for entry in found.values())
    equations = list(inspection.equations(jaxpr))
    layout = Layout(
        shapes=shapes,
        held_shapes=jax.eval_shape(stacks.unstacked, shapes) if unstack else shapes,
        backend=log.backend or "auto",
        vocabulary=logits.shape[-1],
        takes_logits_at=runner.takes_logits_at,
        rounds_coarsely=any(map(inspection.rounds_coarsely, equations)),
        is_random=any(map(inspection.draws_random_numbers, equations)),
        flax_attention=log.keys,
    )
    for path, entry in found.items():
        if entry.batch != (batch,):
            raise ModelContractError(
                f"The layer at '{path}' sees batch shape {entry.batch} when the model is given "
                f"{batch} rows. Generation needs one row of cache for each row of tokens."
            )
    return layout

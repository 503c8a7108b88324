"""What a trial pass of one token shows about a model. It is traced, and not run."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flax_cached_attn.cache import allocation, stacks
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.explicit_axes import Specs
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.core.quantized import DEQUANTIZE
from flax_cached_attn.core.trees import statics_in
from flax_cached_attn.decoding import runner as running
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.kernels.dispatch import Automatic
from flax_cached_attn.model.protocol import AttentionLog, PassFlags
from flax_cached_attn.rewriting.interpreter import chooser_of


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ModelInfo:
    """What generation must know about a model. Two are equal if their caches are alike.

    Attributes:
        shapes: Its cache. A layer with no `max_length` has capacity 0 here.
        held_shapes: That cache as generation holds it, which on a GPU is unstacked.
        backend: Its attention layers', which also decides how their keys are copied.
        step_backend: That backend, or `"xla"` if a GPU would run some layer's `"auto"` on it.
        rounds_coarsely: Whether it quantizes, or has int8 weights or floats narrower than float32.
        is_random: Whether it draws random numbers.
        flax_attention: By path, how many keys each of Flax's own attention layers was given.
        cache_specs: If it names explicit mesh axes, the layout of each leaf of its cache.
        refused_chunks: The widths of prefill that the model has since turned out not to take.
    """

    shapes: Cache
    held_shapes: Cache
    backend: str
    step_backend: str
    vocabulary: int
    takes_logits_at: bool
    rounds_coarsely: bool
    is_random: bool
    flax_attention: dict[str, int]
    cache_specs: Specs = ()
    refused_chunks: set[int] = dataclasses.field(default_factory=set)

    def __hash__(self) -> int:
        return hash(self._cache_type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInfo) and other._cache_type == self._cache_type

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


def inspect_model(runner: Runner, batch: int) -> ModelInfo:
    """Checks the model contract by tracing, once for each model and batch size."""
    leaves, structure = jax.tree.flatten(runner)
    types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
    default_float = jax.dtypes.canonicalize_dtype(float)
    return _inspect(structure, types, batch, default_float, running.unrolls_scans())


@functools.lru_cache(maxsize=64)
def _inspect(
    structure: Any, types: tuple[Any, ...], batch: int, default_float: Any, may_unstack: bool
) -> ModelInfo:
    """`default_float` keeps what is traced under `jax_enable_x64` apart."""
    log = AttentionLog()

    def trial(runner: Runner, max_length: int | None = None) -> tuple[Array, Any]:
        flags = PassFlags(allocate=True, audit=True, unsized=True, max_length=max_length)
        tokens = jnp.zeros((batch, 1), jnp.int32)
        return runner.apply(flags, {}, tokens, runner.row_keywords(tokens), log)

    def first_write(runner: Runner) -> None:
        tokens = jnp.zeros((batch, 1), jnp.int32)
        runner.apply(PassFlags(), trial(runner, 2)[1], tokens, runner.row_keywords(tokens))

    runner = structure.unflatten([jax.ShapeDtypeStruct(*of) for of in types])
    jaxpr, (logits, shapes) = jax.make_jaxpr(trial, return_shape=True)(runner)
    if runner.explicit:  # A cache takes the layout of the keys when they are first written.
        jax.eval_shape(first_write, runner)
    for static in statics_in(runner):
        static.absorb_changes()
    allocation.require_cache(runner.model.name, shapes)
    try:
        found = entries(shapes)
    except CacheError as error:
        raise ModelContractError(str(error)) from None
    unstack = may_unstack and any(entry.marker.ndim for entry in found.values())
    operations = list(equations(jaxpr))
    info = ModelInfo(
        shapes=shapes,
        held_shapes=jax.eval_shape(stacks.unstacked, shapes) if unstack else shapes,
        backend=log.backend or "auto",
        step_backend="xla" if any(map(_lacks_cuda, operations)) else log.backend or "auto",
        vocabulary=logits.shape[-1],
        takes_logits_at=runner.takes_logits_at,
        rounds_coarsely=any(map(rounds_coarsely, operations)),
        is_random=any(map(draws_random_numbers, operations)),
        flax_attention=log.keys,
        cache_specs=tuple(runner.explicit.last_cache) if runner.explicit else (),
    )
    for path, entry in found.items():
        if entry.batch != (batch,):
            raise ModelContractError(
                f"The layer at '{path}' sees batch shape {entry.batch} when the model is given "
                f"{batch} rows. Generation needs one row of cache for each row of tokens."
            )
    return info


def _lacks_cuda(equation: Any) -> bool:
    choose = chooser_of(equation)
    return isinstance(choose, Automatic) and "cuda" not in choose.able


def rounds_coarsely(equation: Any) -> bool:
    """Whether the operation quantizes, or gives a float narrower than float32."""
    if equation.primitive.name in ("round", "reduce_precision"):
        return True
    if equation.primitive is DEQUANTIZE:  # A matmul with 8-bit weights rounds its input.
        return True
    dtypes = (getattr(result.aval, "dtype", None) for result in equation.outvars)
    return any(
        dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        for dtype in dtypes
    )


def draws_random_numbers(equation: Any) -> bool:
    return equation.primitive.name in ("random_bits", "rng_bit_generator")

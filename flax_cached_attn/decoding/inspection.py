"""What a trial pass of one token shows about a model. It is traced, and not run."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from flax_cached_attn.attention import agreement
from flax_cached_attn.cache import allocation, counters, mapped_rows, stacks
from flax_cached_attn.cache.allocation import resized
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.core.explicit_axes import Specs
from flax_cached_attn.core.jaxprs import draws_in, equations
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.core.trees import absorb_changes
from flax_cached_attn.decoding import runner as running
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.kernels.dispatch import Automatic
from flax_cached_attn.kernels.lowering import chooser_of
from flax_cached_attn.model import waiting
from flax_cached_attn.model.protocol import AttentionLog, CallLog, PassFlags
from flax_cached_attn.proof.verdict import Proof

# A model that takes one of these batch sizes, and not only the caller's, is taken to take any.
_UNUSUAL_BATCHES = 11, 14
# A model with fewer weights waits for the compiler far longer than for any padding.
_SMALL_MODEL = 2**24


@dataclasses.dataclass(eq=False, kw_only=True)
class ModelInfo:
    """What generation must know about a model. Two are equal if their caches and outputs are alike.

    Attributes:
        shapes: Its cache, for some batch. A layer with no `max_length` has capacity 0 here.
        held_shapes: That cache as generation holds it, which on a GPU is unstacked.
        outputs: Their types, for one token of one row.
        backend: Its attention layers', which also decides how their keys are copied.
        step_backend: That backend, or `"xla"` if a GPU would run some layer's `"auto"` on it.
        takes_any_batch: Not so if, say, an argument that all rows share has a batch axis.
        has_segments: Whether it gives its layers `segment_ids`.
        draws: The shapes of the random numbers that it draws for one token.
        cache_specs: If it names explicit mesh axes, the layout of each leaf of its cache.
        mapped: As for `Runner`.
        finds_blocks: Whether it gives its layers `block_ids` itself.
        sees_ahead: Whether it gives them those or `prefix_lengths`.
        proof: That it can be cached, once that has been asked for.
        refused_chunks: The widths of prefill that it has turned out not to take.
        loops: The kinds of loop that have been compiled for it.
    """

    shapes: Cache
    held_shapes: Cache
    outputs: Outputs
    backend: str
    step_backend: str
    takes_logits_at: bool
    takes_any_batch: bool
    has_segments: bool
    is_small: bool
    draws: frozenset[tuple[int, ...]]
    cache_specs: Specs = ()
    mapped: frozenset[str] = frozenset()
    proof: Proof | None = None
    refused_chunks: set[int] = dataclasses.field(default_factory=set)
    loops: set[Hashable] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        leaves, structure = jax.tree.flatten((self.held_shapes, self.outputs))
        self.types = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._hash, self.entries = hash(self.types), entries(self.shapes)
        self.is_random = bool(self.draws)
        self.finds_blocks = any(entry.block_id is not None for entry in self.entries.values())
        self.sees_ahead = any(entry.prefix is not None for entry in self.entries.values())
        self.is_recurrent = any(x.rewind_limit == 0 and not x.stored for x in self.entries.values())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInfo) and other.types == self.types

    @property
    def vocabulary(self) -> int:
        """The size of the logits. In a caller's own loop, that of the first output's last axis."""
        return (1, *jax.tree.leaves(self.outputs)[0].shape)[-1]

    def limit(self, resizable: bool) -> int | None:
        """The least limit that the linear layers set, or else the least that the others do."""
        return self._limits[resizable]

    def cache_types(self, batch: int, capacity: int) -> Cache:
        """Of its cache as generation holds it."""
        return allocation.resized_types(self.held_shapes, batch, capacity)

    def bytes_of_a_row(self, capacity: int) -> int:
        fixed, each = self._bytes
        return fixed + each * capacity

    @functools.cached_property
    def _bytes(self) -> tuple[int, int]:
        leaves = (jax.tree.leaves(self.cache_types(1, capacity)) for capacity in (0, 1))
        empty, one = (sum(x.size * x.dtype.itemsize for x in part) for part in leaves)
        return empty, one - empty

    @functools.cached_property
    def _limits(self) -> list[int | None]:
        limits = [[e.limit for e in self.entries.values() if e.resizable == r] for r in (0, 1)]
        return [min(filter(None, found), default=None) for found in limits]


def inspected(runner: Runner, batch: int) -> tuple[Runner, ModelInfo]:
    """Mesh axes stay automatic, unless the model turns out to name explicit ones."""
    automatic, explicit = runner.replace(explicit=None), runner.explicit
    try:
        return automatic, inspect_model(automatic, batch)
    except Exception:
        if explicit is None:
            raise
    info = inspect_model(runner, batch)
    split, keys = runner.split, [e.stored[0].data for e in info.entries.values() if e.holds_keys]
    for leaf, (_, spec) in zip(jax.tree.leaves(info.shapes), info.cache_specs, strict=True):
        if split and keys and leaf is keys[0]:
            split = Split.of_spec(split.mesh, tuple(spec)[-4:])
    explicit = dataclasses.replace(explicit, cache=info.cache_specs)
    return runner.replace(explicit=explicit, split=split), info


def inspect_model(runner: Runner, batch: int) -> ModelInfo:
    """Checks the form of a model's cache and outputs. One trace serves all batch sizes."""
    no_rows = jax.tree.map(lambda leaf: resized(leaf, 0, 0), runner.per_row)
    leaves, structure = jax.tree.flatten(runner.replace(**no_rows, proof=None, watches_masks=False))
    types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
    # A trace's types follow `jax_enable_x64`, which sets the default float, and the current mesh.
    surroundings = jax.dtypes.canonicalize_dtype(float), jax.sharding.get_abstract_mesh()
    key = structure, types, surroundings, running.unrolls_scans()
    unusual = _UNUSUAL_BATCHES[batch == _UNUSUAL_BATCHES[0]]
    general = None if runner.explicit else _for_any_batch(key, unusual)
    return general or _for_one_batch(key, batch)


@functools.lru_cache(maxsize=64)
def _for_any_batch(key: Any, batch: int) -> ModelInfo | None:
    try:
        return _inspect(key, batch, takes_any_batch=True)
    except Exception:  # If the batch size is not the cause, the next trace raises it again.
        return None


@functools.lru_cache(maxsize=64)
def _for_one_batch(key: Any, batch: int) -> ModelInfo:
    return _inspect(key, batch, takes_any_batch=False)


@waiting.compiling()
def _inspect(key: Any, batch: int, takes_any_batch: bool) -> ModelInfo:
    structure, types, _, may_unstack = key
    log, calls = AttentionLog(), CallLog()

    def trial(runner: Runner, max_length: int | None = None) -> tuple[Outputs, Any]:
        flags = PassFlags(allocate=True, audit=True, unsized=True, max_length=max_length, log=calls)
        tokens = jnp.zeros((batch, 1), jnp.int32)
        return runner.apply(flags, runner.inputs(tokens, {}), log)

    def first_write(runner: Runner) -> None:
        tokens = jnp.zeros((batch, 1), jnp.int32)
        runner.apply(PassFlags(), runner.inputs(tokens, trial(runner, 2)[1]))

    runner = structure.unflatten([jax.ShapeDtypeStruct(*of) for of in types])
    runner = runner.replace(**jax.tree.map(lambda leaf: resized(leaf, 0, batch), runner.per_row))
    jaxpr, (outputs, shapes) = jax.make_jaxpr(trial, return_shape=True)(runner)
    if runner.explicit:  # A cache takes the layout of the keys when they are first written.
        jax.eval_shape(first_write, runner)
    absorb_changes(runner)
    allocation.require_cache(runner.model.name, shapes)
    try:
        entries(shapes)
    except CacheError as error:
        raise ModelContractError(str(error)) from None
    # Between steps a caller holds the cache, which must then be as the model has it.
    mapped = frozenset() if runner.in_own_loop else mapped_rows.paths_in(shapes, batch)
    if mapped:
        shapes = jax.eval_shape(functools.partial(mapped_rows.as_batch, paths=mapped), shapes)
    found = entries(shapes)
    for path, entry in found.items():
        if entry.batch != (batch,):
            raise ModelContractError(
                f"The layer at '{path}' sees batch shape {entry.batch} when the model is given "
                f"{batch} rows. There must be one row of cache for each row of tokens. Give "
                "the layer the whole batch, and not a part of it under `vmap`. Fold further axes "
                "into the batch outside the model, or call `apply` yourself. `generate` and "
                "`score` also take a layer that `vmap` gives one row with no batch axis, if "
                "`vmap` maps the 'cache' collection on axis 0."
            )
    segmented = [call for call in calls.calls if call.has_segments]
    if segmented and not runner.in_own_loop:
        raise ModelContractError(
            f"The layer{counters.place(segmented[0].path)} is given `segment_ids`, which start a "
            "row again only within a call, and generation feeds one token at a time. Leave them "
            "out, or use `prefill` and `step` with `reset`."
        )
    for call in (call for call in calls.calls if segmented and call.is_cached):
        agreement.check_alike(segmented[0]._replace(has_lengths=None), call)
    # Between steps a caller holds the cache, so unstacking it would copy it at every step.
    may_unstack &= not runner.in_own_loop
    unstack = may_unstack and any(entry.marker.ndim for entry in found.values())
    operations, backend = list(equations(jaxpr)), log.backend or "auto"
    if not runner.in_own_loop:
        outputs = outputs._replace(logits=outputs.logits.update(dtype=jnp.float32))
    return ModelInfo(
        shapes=shapes,
        held_shapes=jax.eval_shape(stacks.unstacked, shapes) if unstack else shapes,
        outputs=outputs.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype)),
        backend=backend,
        step_backend="xla" if any(map(_lacks_cuda, operations)) else backend,
        takes_logits_at=runner.takes_logits_at,
        takes_any_batch=takes_any_batch,
        has_segments=bool(segmented),
        is_small=sum(math.prod(x.shape) for x in runner.model.weights.arrays) < _SMALL_MODEL,
        draws=draws_in(jaxpr),
        cache_specs=tuple(runner.explicit.last_cache) if runner.explicit else (),
        mapped=mapped,
    )


def _lacks_cuda(equation: Any) -> bool:
    choose = chooser_of(equation)
    return isinstance(choose, Automatic) and "cuda" not in choose.able

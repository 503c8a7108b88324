"""The one place where generation calls a model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Bool, Float, Int, Shaped

from flax_cached_attn.cache import mapped_rows, operations, stacks
from flax_cached_attn.cache.entry import PAST_A_TABLE, Cache, by_rows
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.checks import is_key
from flax_cached_attn.core.columns import first_columns, read_columns
from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.core.trees import PackedTree, absorb_changes
from flax_cached_attn.decoding.prompts import FEATURES, Prompts
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model.protocol import AttentionLog, Model, PassFlags
from flax_cached_attn.proof.traces import Inputs, Subject, Trace, types_of
from flax_cached_attn.proof.verdict import Proof
from flax_cached_attn.rewriting.accelerate import rewritten

_STATIC = {"static": True}
_NO_LIMIT = 2**31
_PER_ROW = "row_kwargs", "prompt_kwargs", "position_shifts", "block_ids"
# Among the keywords that all rows share: positional arguments before the tokens, and after them.
OTHER_ARGUMENTS = "<other arguments>"


class Outputs(NamedTuple):
    """What a model gives, as arrays whose first axes are `[batch, *time]`.

    Attributes:
        logits: In float32. `None` in a caller's own loop, where nothing is drawn from them.
        aux: With `has_aux`, the model's other outputs. In a caller's own loop, all of them.
    """

    logits: Float[Array, "batch *time vocab"] | Any
    aux: Any = None

    def with_nan(self, rows: Bool[Array, " batch"]) -> "Outputs":
        """With NaN in these rows of the logits or, if there are none, of every float output."""

        def spoiled(leaf: Array) -> Array:
            return by_rows(rows, jnp.nan, leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

        if self.logits is None:
            return self.map(spoiled)
        return self._replace(logits=spoiled(self.logits))

    def map(self, function: Callable[..., Any], *others: "Outputs") -> "Outputs":
        return jax.tree.map(function, self, *others)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner:
    """A model with its arguments for one batch, as a pytree.

    Attributes:
        kwargs: Those that all rows share.
        row_kwargs: Arrays of `[batch, ...]`.
        prompt_kwargs: Arrays of `[batch, time, ...]`. Outside a prefill, `time` is 0.
        position_shifts: If those hold `positions`, how far each row's last is from its default.
        block_ids: In a prefill, those that the caller gives to every layer.
        in_own_loop: Whether `prefill` or `step` calls the model, so its outputs may be anything.
        watches_masks: Whether its layers must flag a token that a mask hides, since the masks read
            tokens which no later check will see.
        proof: Unless `None`, it must admit every trace of the model that a program is made from.
        mapped: The paths of the layers that the model maps over its rows.
        split: Where the cache goes on a mesh.
        explicit: The layouts that the model expects, if it names explicit mesh axes.
    """

    model: Model
    kwargs: PackedTree
    row_kwargs: PackedTree
    prompt_kwargs: PackedTree
    position_shifts: Shaped[Array, "batch 1 *axes"] | None = None
    block_ids: Int[Array, "batch time"] | None = None
    has_aux: bool = dataclasses.field(default=False, metadata=_STATIC)
    in_own_loop: bool = dataclasses.field(default=False, metadata=_STATIC)
    watches_masks: bool = dataclasses.field(default=False, metadata=_STATIC)
    proof: Proof | None = dataclasses.field(default=None, metadata=_STATIC)
    mapped: frozenset[str] = dataclasses.field(default=frozenset(), metadata=_STATIC)
    split: Split | None = dataclasses.field(default=None, metadata=_STATIC)
    explicit: ExplicitAxes | None = dataclasses.field(default=None, metadata=_STATIC)

    @classmethod
    def of(
        cls,
        model: Model,
        batch: int,
        model_kwargs: Mapping[str, Any] | None = None,
        row_kwargs: Mapping[str, Any] | None = None,
        prompt_kwargs: Mapping[str, Any] | None = None,
    ) -> "Runner":
        shared, rows, tokens = (dict(x or {}) for x in (model_kwargs, row_kwargs, prompt_kwargs))
        if both := shared.keys() & rows.keys() | (shared.keys() | rows.keys()) & tokens.keys():
            raise ValueError(
                f"{sorted(both)} cannot be in both of any two of `model_kwargs`, `row_kwargs` and "
                "`prompt_kwargs`."
            )
        for path, leaf in jax.tree.leaves_with_path(rows):
            if getattr(leaf, "shape", ())[:1] != (batch,):
                raise ValueError(
                    f"row_kwargs{jax.tree_util.keystr(path)} must be an array with one row for "
                    f"each of the {batch} prompts; its shape is {getattr(leaf, 'shape', None)}. "
                    "What all rows share goes in `model_kwargs`."
                )
        if shared.get("rngs") is not None:
            shared["rngs"] = jax.tree.map(_typed_key, shared["rngs"])
        rows = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, rows)
        tokens = jax.tree.map(lambda x: np.zeros((batch, 0, *x.shape[2:]), _dtype(x)), tokens)
        return cls(model, PackedTree.pack(shared), PackedTree.pack(rows), PackedTree.pack(tokens))

    def replace(self, **changes: Any) -> "Runner":
        return dataclasses.replace(self, **changes)

    @property
    def per_row(self) -> dict[str, Any]:
        """The fields that have a batch axis."""
        return {name: getattr(self, name) for name in _PER_ROW}

    def select(self, rows: Any) -> "Runner":
        """For a batch of the rows with these numbers."""
        return self.replace(**jax.tree.map(lambda leaf: leaf[rows], self.per_row))

    def with_prompts(self, prompts: Prompts) -> "Runner":
        """For the prefill of these prompts."""
        arrays = jax.tree.leaves(dict(prompts.kwargs))
        kwargs = dataclasses.replace(self.prompt_kwargs, arrays=arrays)
        return self.replace(prompt_kwargs=kwargs, block_ids=prompts.block_ids)

    @property
    def takes_logits_at(self) -> bool:
        return "logits_at" in self.model.parameters

    def feed(
        self,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, " batch"],
        *,
        last_only: bool = True,
        in_prompt: Int[Array, " batch"] | None = None,
        continues: bool = False,
        is_scored: bool = False,
    ) -> tuple[Outputs, Any]:
        """Appends each row's first `lengths` tokens. Returns the outputs and the cache.

        Args:
            cache: If it is unstacked, the scan over its layers is unrolled to update them in place.
            tokens: Padded on the right.
            lengths: The real ones among them.
            last_only: Whether only each row's last outputs are wanted.
            in_prompt: Where these tokens begin in each row's prompt, if they are a part of it.
            continues: Whether they follow earlier tokens even so, as those outside a prompt do.
            is_scored: Whether they are a part of a continuation that `score` was given.
        """
        if self.proof and self.proof.renews_keys:
            self = self._with_keys_for(operations.cache_lengths(cache))
        time, last = tokens.shape[1], jnp.maximum(lengths - 1, 0)
        tokens, at = first_columns(tokens, lengths), last if last_only and time > 1 else None
        # Padding repeats the last position, so that it cannot run off a table.
        steps = jnp.minimum(jnp.arange(time, dtype=jnp.int32)[None], last[:, None])
        positions, extras = operations.cache_lengths(cache)[:, None] + steps, None
        cache = operations.with_lengths(cache, lengths)
        if in_prompt is not None:
            parts = self.prompt_kwargs, self.block_ids
            extras, blocks = jax.tree.map(lambda x: read_columns(x, in_prompt, time), parts)
            cache = cache if blocks is None else operations.with_block_ids(cache, blocks)
        flags = PassFlags(
            split=None if self.explicit else self.split,
            continues=continues or in_prompt is None,
            is_scored=is_scored,
            slot_masks=self.proof.slot_masks if self.proof else None,
            watches_masks=self.watches_masks,
            is_direct=False,
        )
        outputs, cache, limit = self._call(flags, self.inputs(tokens, cache, at, positions, extras))
        if limit is not None and limit < min(x.limit or _NO_LIMIT for x in entries(cache).values()):
            is_beyond = operations.cache_lengths(cache) > limit
            cache = operations.with_fault(cache, is_beyond, PAST_A_TABLE)
            outputs = outputs.with_nan(is_beyond)
        if self.block_ids is not None:
            cache = operations.with_block_ids(cache, None)
        if at is not None:
            outputs = outputs.map(lambda x: read_columns(x, at, 1) if x.shape[1] > 1 else x)
        if not self.in_own_loop:
            outputs = outputs._replace(logits=outputs.logits.astype(jnp.float32))
        for entry in entries(cache).values():
            # A failed attention layer gives NaN by itself, but a table lookup may just clamp.
            if not entry.holds_keys or self.watches_masks:
                outputs = outputs.with_nan(entry.fault.reshape(-1, len(tokens)).any(0))
        return outputs, cache

    def _call(self, flags: PassFlags, inputs: Inputs) -> tuple[Outputs, Cache, int | None]:
        """Calls the model on the fast path, once the proof has admitted its trace.

        Also returns how many positions the model's tables have, if the proof has found any.
        """
        proof, is_unstacked = self.proof, stacks.is_unstacked(inputs.cache)
        limit: int | None = None
        # The proof cannot run a trace whose arrays are split by their types, or one that has been
        # unrolled. It then makes a trace of the same shape for itself.
        is_split = self.explicit or jax.sharding.get_abstract_mesh().manual_axes
        if proof and (is_split or is_unstacked):
            selects = inputs.logits_at is not None
            limit = proof.admit_shape(self.subject, inputs.positions.shape, selects)
        elif proof:
            flags = dataclasses.replace(flags, marks=True)

        def call(model: Model, others: Inputs) -> tuple[Outputs, Cache]:
            def on(cache: Cache) -> tuple[Outputs, Cache]:
                return self.apply(
                    flags, others._replace(shared=(model, others.shared), cache=cache)
                )

            return stacks.by_layers(on, others.cache) if is_unstacked else on(others.cache)

        def admit(jaxpr: ClosedJaxpr, results: tuple[Outputs, Cache]) -> None:
            nonlocal limit
            if proof and flags.marks:
                limit = proof.admit(Trace(jaxpr, types_of(inputs), results), self.subject)

        arguments = self.model, inputs._replace(shared=self.kwargs)
        results = call(*arguments) if self.explicit else rewritten(call, *arguments, inspect=admit)
        return *results, limit

    def subject(self) -> Subject:
        """The model as the proof traces it."""
        abstract = types_of(self)

        def call(flags: PassFlags, inputs: Inputs, log: AttentionLog | None) -> tuple[Any, Cache]:
            try:
                return abstract.apply(flags, inputs, log)
            finally:
                absorb_changes(abstract)

        tokens = jax.ShapeDtypeStruct((1, 1), jnp.int32)
        shared = abstract.model, abstract.kwargs
        return Subject(call, Inputs(shared, abstract.row_kwargs, tokens, abstract.prompt_kwargs))

    def _with_keys_for(self, held: Int[Array, " batch"]) -> "Runner":
        """With a row's random keys changed by its length, and shared keys by all the lengths."""
        hashes = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(0)))(held)
        shared = jax.random.key_data(hashes).sum(dtype=jnp.uint32)
        return self.replace(
            model=_folded(self.model, shared),
            kwargs=_folded(self.kwargs, shared),
            row_kwargs=_folded(self.row_kwargs, held),
        )

    def feed_packed(
        self, packed: PackedCache, *args: Any, **options: Any
    ) -> tuple[Outputs, PackedCache]:
        """`feed`, for a cache as the programs hold it."""
        outputs, cache = self.feed(packed.cache, *args, **options)
        return outputs, PackedCache.of(cache)

    def inputs(
        self,
        tokens: Int[Array, "batch time"],
        cache: Cache,
        at: Int[Array, " batch"] | None = None,
        positions: Int[Array, "batch time"] | None = None,
        extras: PackedTree | None = None,
    ) -> Inputs:
        """All the arrays of one call.

        Args:
            tokens: The call's.
            cache: The cache that the call continues.
            at: For `logits_at`.
            positions: By default, those of a first call.
            extras: These tokens' `prompt_kwargs`; by default, those of generated tokens.
        """
        if positions is None:
            positions = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        if extras is None:
            types = self.prompt_kwargs
            zeros = [jnp.zeros(tokens.shape + x.shape[2:], x.dtype) for x in types.arrays]
            extras = dataclasses.replace(types, arrays=zeros)
            if (shifts := self.position_shifts) is not None:
                steps = positions.reshape(positions.shape + (1,) * (shifts.ndim - 2))
                given = extras.unpack() | {"positions": shifts + steps.astype(shifts.dtype)}
                extras = dataclasses.replace(types, arrays=jax.tree.leaves(given))
        shared, at = (self.model, self.kwargs), at if self.takes_logits_at else None
        return Inputs(shared, self.row_kwargs, tokens, extras, positions, cache, at)

    def row_keywords(self, inputs: Inputs) -> dict[str, Any]:
        """The keywords of one call that have a batch axis."""
        keywords = inputs.rows.unpack() | inputs.extras.unpack()
        if self.takes_logits_at:
            keywords["logits_at"] = inputs.logits_at
        if self.gives_positions:
            keywords["positions"] = inputs.positions
        return keywords

    @property
    def gives_positions(self) -> bool:
        """Whether the model has a parameter named `positions` that the caller leaves to us."""
        given = self.kwargs, self.row_kwargs, self.prompt_kwargs
        wanted = "positions" in self.model.parameters
        return wanted and not any("positions" in keywords.unpack() for keywords in given)

    def apply(
        self, flags: PassFlags, inputs: Inputs, log: AttentionLog | None = None
    ) -> tuple[Outputs, Any]:
        """One call of the model, on no arrays but `inputs`. Returns its outputs and its cache."""

        def call(model: Model, shared: PackedTree, cache: Cache, rows: Any) -> tuple[Any, Cache]:
            tokens, keywords = rows
            return model.apply(cache, *arguments_of(tokens, shared.unpack() | keywords), flags, log)

        run = call if self.explicit is None else functools.partial(self.explicit.run, call)
        rows, shape = (inputs.tokens, self.row_keywords(inputs)), inputs.tokens.shape
        model, shared = inputs.shared
        result, cache = run(model, shared, mapped_rows.as_stack(inputs.cache, self.mapped), rows)
        expected = shape if inputs.logits_at is None else (shape[0], 1)
        return self._outputs(result, shape, expected), mapped_rows.as_batch(cache, self.mapped)

    def _outputs(self, result: Any, given: tuple[int, ...], expected: tuple[int, int]) -> Outputs:
        """Checks a result. `given` is the call's `[batch, time]`, and `expected` the logits'."""
        rows = f"{expected[0]}, {expected[1]}"
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.in_own_loop:
            outputs, is_right = Outputs(None, result), bool(jax.tree.leaves(result))
            wanted, remedy = f"an array of [{rows}, ...], or a pytree of them", ""
        else:
            unpacks = is_pair and (self.has_aux or result[1] is None)
            outputs = Outputs(*result) if unpacks else Outputs(result)
            is_right = getattr(outputs.logits, "shape", ())[:-1] == expected
            wanted, remedy = f"one array of logits, [{rows}, vocab]", "`has_aux=True`, or "
            if self.has_aux:
                is_right &= is_pair
                wanted, remedy = f"`(logits, aux)`, whose arrays are all [{rows}, ...]", ""
        starts = {jnp.shape(leaf)[:2] for leaf in jax.tree.leaves(outputs.aux)}
        if not (is_right and starts <= {expected, given}):
            raise ModelContractError(
                f"For tokens of shape {given}, {self.model.name} must return {wanted}; it "
                f"returned {jax.tree.map(jnp.shape, result)}. Pass {remedy}a `method` that does. "
                "To compute only the last token's outputs, take a parameter named `logits_at`."
            )
        return outputs


def arguments_of(
    tokens: Int[Array, "batch time"], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A model's positional arguments and keywords, from what a `Runner` holds for a call."""
    keywords = dict(keywords)
    before, after = keywords.pop(OTHER_ARGUMENTS, ((), ()))
    return (*before, keywords.pop(FEATURES, tokens), *after), keywords


def _folded(tree: Any, numbers: Int[Array, "*leading"]) -> Any:
    """The tree with these numbers folded into its random keys, along their leading axes."""

    def fold(keys: Array) -> Array:
        each = jnp.repeat(numbers.ravel(), keys.size // numbers.size)
        return jax.vmap(jax.random.fold_in)(keys.ravel(), each).reshape(keys.shape)

    return jax.tree.map(lambda leaf: fold(leaf) if is_key(leaf) else leaf, tree)


def _dtype(array: Any) -> Any:
    """The type that JAX gives an array, which for one of NumPy's may be narrower."""
    return jax.dtypes.canonicalize_dtype(array.dtype)


def _typed_key(leaf: Any) -> Any:
    """A key from `jax.random.PRNGKey` as a typed key, by which the proof can recognise it."""
    is_raw = getattr(leaf, "dtype", None) == np.uint32 and leaf.ndim == 1
    return jax.random.wrap_key_data(leaf) if is_raw else leaf


def unrolls_scans() -> bool:
    """A CPU's compiler would hold a copy of every layer's weights at once, which is slower."""
    return jax.default_backend() == "gpu"

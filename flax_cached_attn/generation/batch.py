"""A caller's arguments, checked and in the form that the programs take."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.core.checks import as_array, at_top_level, is_traced, under_jit
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.fingerprint import fingerprint
from flax_cached_attn.core.sharding import Placement, under_automatic_axes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.decoding.sizes import copies_of_each
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.generation.options import GenerateOptions
from flax_cached_attn.model.protocol import Model, Variables, adapt
from flax_cached_attn.sampling.sampler import Sampler

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Prompts, with the models that continue them. The caller cannot change any of its arrays.

    Attributes:
        sampler: For `copies` rows of each prompt, which are its samples or its beams.
        options: The caller's, for what is not parsed here.
        traced: Whether it runs within a transformation, where the host sees no results.
        versions: Where they are needed: what stands for the values of the target's weights, and for
            those of all the other arrays that the rows share.
    """

    runner: Runner
    drafter: Runner | None
    prompts: Prompts
    sampler: Sampler
    copies: int
    placement: Placement
    options: GenerateOptions
    traced: bool
    versions: tuple[Hashable, Hashable]

    def __len__(self) -> int:
        """Its rows."""
        return len(self.prompts) * self.copies

    def replace(self, **changes: Any) -> "Batch":
        return dataclasses.replace(self, **changes)

    @property
    def parents(self) -> Int[np.ndarray, " rows"]:
        """The prompt that each row continues."""
        return np.arange(len(self), dtype=np.int32) // self.copies

    @property
    def limits(self) -> Int[np.ndarray, " rows"]:
        return self.sampler.rows.max_new_tokens  # type: ignore[return-value]

    def of_prompts(self, numbers: Int[np.ndarray, " n"], size: int | None = None) -> "Batch":
        """With these prompts, and then empty ones up to `size`. The sampler stays as it is."""
        padded = np.resize(numbers, size or len(numbers))
        if np.array_equal(padded, np.arange(len(self.prompts))) and len(padded) == len(numbers):
            return self
        prompts = self.prompts.select(padded)
        lengths = prompts.lengths * (np.arange(len(padded)) < len(numbers)).astype(np.int32)
        return self.replace(
            runner=self.runner.select(padded),
            drafter=self.drafter and self.drafter.select(padded),
            prompts=prompts.replace(lengths=lengths),
        )

    def rows(self) -> list["Batch"]:
        """Each row as a batch of its own, which samples what it would here."""
        sampler = self.sampler.with_row_keys()
        return [
            self.of_prompts(parent[None]).replace(sampler=sampler.select(np.array([row])), copies=1)
            for row, parent in enumerate(self.parents)
        ]

    @classmethod
    def joined(cls, rows: Sequence["Batch"], width: int, sampler: Sampler) -> "Batch":
        """The inverse of `rows`, for rows of one model whose options have been joined already."""
        prompts = [row.prompts.padded(width) for row in rows]
        for name, shape in (("prefix_lengths", (1,)), ("block_ids", (1, width))):
            if any(getattr(x, name) is not None for x in prompts):
                none = {name: np.zeros(shape, np.int32)}
                prompts = [x.replace(**none) if getattr(x, name) is None else x for x in prompts]

        def with_all(runners: list[Any]) -> Any:
            return runners[0] and runners[0].replace(**concatenated([x.per_row for x in runners]))

        return rows[0].replace(
            runner=with_all([row.runner for row in rows]),
            drafter=with_all([row.drafter for row in rows]),
            prompts=concatenated(prompts),
            sampler=sampler,
        )


def concatenated(trees: list[Any]) -> Any:
    """Trees of one row each, as one of all the rows."""

    def concatenate(*rows: Any) -> Any:
        on_host = all(isinstance(row, np.ndarray) for row in rows)
        return (np if on_host else jax.numpy).concatenate(rows)

    return trees[0] if len(trees) == 1 else jax.tree.map(concatenate, *trees)


def with_batch(
    function: Callable[..., Result],
    model: Any,
    variables: Variables | None,
    prompts: Any,
    max_new_tokens: Any,
    options: GenerateOptions,
    *others: Any,
    on_host: str | None = None,
    is_queued: bool = False,
    differentiable: bool = False,
    in_own_loop: bool = False,
    layout: Callable[[], Any] = jax.sharding.PartitionSpec,
) -> Result:
    """Calls `function(batch, *others)`, where any mesh has automatic axes.

    Args:
        function: Does the work.
        model: As for `generate`, like the next four.
        variables: A linen model's.
        prompts: Lists or an array.
        max_new_tokens: One number, or one for each prompt.
        options: Its other arguments.
        *others: Further values that may be traced.
        on_host: The name of what is called, if it cannot be traced.
        is_queued: Whether the batch must be told apart from later ones with other weights.
        differentiable: Whether gradients flow to the model's arrays.
        in_own_loop: As for `Runner`.
        layout: As for `under_automatic_axes`.
    """
    if not isinstance(draft := options.draft, Draft | PromptLookup | None):
        raise TypeError(f"`draft` must be a `Draft` or a `PromptLookup`, got {draft!r:.80}.")
    models = [adapt(model, variables, options.method)]
    if isinstance(draft, Draft):
        models.append(adapt(draft.model, draft.variables, draft.method))  # type: ignore[arg-type]
    explicit = [ExplicitAxes.of(model, prompts) for model in models]
    arguments = models, prompts, vars(options), others
    on_host = on_host or (None if options.prefix_cache is None else "`prefix_cache`")
    traced = is_traced(arguments) or (under_jit() if on_host else not at_top_level())
    if traced and on_host:
        raise TypeError(
            f"{on_host} needs the host, so it cannot be used under `jit`, `grad` or `vmap`."
        )

    def parse(arguments: Any) -> Result:
        models, given, values, others = arguments
        own = GenerateOptions(**values) if traced else options
        placed = own.cache, own.key, own.model_kwargs, own.row_kwargs, models[1:]
        placement = Placement.of(models[0], given, placed)
        with placement.active():
            batch = _parsed(
                models, explicit, given, max_new_tokens, own, placement, traced, in_own_loop
            )
            if is_queued or own.prefix_cache is not None:
                batch = batch.replace(versions=_versions(batch))
            stops_gradients = traced and not differentiable
            result = function(_adopted(batch, stops_gradients), *others)
            # A model or a processor may close over an array that is being differentiated.
            return without_gradients(result) if stops_gradients else result

    return under_automatic_axes(parse, arguments, layout) if traced else parse(arguments)


def _parsed(
    models: list[Model],
    explicit: list[ExplicitAxes | None],
    given: Any,
    max_new_tokens: Any,
    options: GenerateOptions,
    placement: Placement,
    traced: bool,
    in_own_loop: bool,
) -> Batch:
    padding = options.prompt_lengths, options.attention_mask
    groups = options.prefix_lengths, options.block_ids
    may_be_empty = in_own_loop and options.cache is not None
    prompts = Prompts.of(given, *padding, options.prompt_kwargs, *groups, may_be_empty)
    size, draft, drafter = len(prompts), options.draft, None
    copies = copies_of_each("num_samples", options.num_samples, size)
    pad_id = 0 if options.pad_id is None else options.pad_id
    sampler = Sampler.of(options, max_new_tokens, size, copies, options.processors, pad_id)
    if options.pad_id is not None and all(x is None for x in padding):
        prompts.check_not_padded(sampler.pad_id)
    runner = Runner.of(models[0], size, options.model_kwargs, options.row_kwargs, prompts.kwargs)
    runner = runner.replace(
        has_aux=bool(options.has_aux), explicit=explicit[0], in_own_loop=in_own_loop
    )
    if (positions := prompts.kwargs.get("positions")) is not None:
        held = 0 if options.cache is None else as_array(cache_lengths(options.cache))
        default = (held + prompts.lengths - 1).reshape((size,) + (1,) * (positions.ndim - 1))
        last = read_columns(positions, prompts.lengths - 1, 1)
        runner = runner.replace(position_shifts=last - default.astype(last.dtype))
    if isinstance(draft, Draft):
        drafter = Runner.of(models[1], size, draft.model_kwargs, draft.row_kwargs)
        drafter = drafter.replace(split=placement.split, explicit=explicit[1])
    return Batch(
        runner=runner.replace(split=placement.split),
        drafter=drafter,
        prompts=prompts,
        sampler=sampler,
        copies=copies,
        placement=placement,
        options=options,
        traced=traced,
        versions=(None, None),
    )


def _versions(batch: Batch) -> tuple[Hashable, Hashable]:
    """A JAX array never changes, so it is known by identity, and a NumPy array by its content."""
    runner, drafter = batch.runner, batch.drafter
    others = runner.kwargs, batch.sampler.processors, drafter and (drafter.model, drafter.kwargs)
    return fingerprint(runner.model.weights.arrays), fingerprint(jax.tree.leaves(others))


def _adopted(batch: Batch, stops_gradients: bool) -> Batch:
    """With the arrays that all rows share where the programs take them."""
    adopt = batch.placement.adopt
    runner, drafter = (
        x and x.replace(model=adopt(x.model), kwargs=adopt(x.kwargs))
        for x in (batch.runner, batch.drafter)
    )
    sampler = batch.sampler.replace(processors=adopt(batch.sampler.processors))
    parts = {"runner": runner, "drafter": drafter, "sampler": sampler, "prompts": batch.prompts}
    return batch.replace(**(without_gradients(parts) if stops_gradients else parts))


def without_gradients(tree: Any) -> Any:
    def stopped(leaf: Any) -> Any:
        has_gradient = is_traced(leaf) and jax.numpy.issubdtype(leaf.dtype, np.inexact)
        return jax.lax.stop_gradient(leaf) if has_gradient else leaf

    return jax.tree.map(stopped, tree)

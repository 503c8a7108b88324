"""A caller's arguments, checked and in the form that the programs take."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.sharding import Placement, under_automatic_axes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.decoding.sizes import MAX_BEAMS, copies_of_each
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.model.protocol import Variables, adapt
from flax_cached_attn.sampling import row_options
from flax_cached_attn.sampling.sampler import Sampler

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Prompts, with the models that continue them.

    Attributes:
        sampler: For `copies` rows of each prompt, which are its samples or its beams.
        options: The caller's, for what is not parsed here.
    """

    runner: Runner
    drafter: Runner | None
    prompts: Prompts
    sampler: Sampler
    copies: int
    placement: Placement
    options: Mapping[str, Any]

    @property
    def size(self) -> int:
        return len(self.prompts.tokens)

    @property
    def parents(self) -> np.ndarray:
        """The prompt that each row continues."""
        return np.arange(self.size, dtype=np.int32).repeat(self.copies)

    def row(self, number: int) -> "Batch":
        """One row as a batch of its own, which samples what it would here."""
        parent = slice(number // self.copies, number // self.copies + 1)
        prompts = self.prompts.select(parent)
        rows = jax.tree.map(lambda leaf: leaf[number : number + 1], self.sampler.rows)
        if self.sampler.key is not None:
            place = np.array([number], np.int32)
            data = row_options.key_data(self.sampler.key)[None]
            rows = dataclasses.replace(rows, key_data=data, key_row=place)  # type: ignore[arg-type]
        return dataclasses.replace(
            self,
            runner=self.runner.select(parent),
            drafter=self.drafter and self.drafter.select(parent),
            prompts=prompts.padded(prompts.longest),
            sampler=dataclasses.replace(self.sampler, rows=rows, key=None),
            copies=1,
        )

    def with_own_arrays(self) -> "Batch":
        """With copies of the rows' NumPy arguments, which the caller may then overwrite."""

        def own(runner: Runner) -> Runner:
            return runner.replace(row_kwargs=jax.tree.map(_copied, runner.row_kwargs))

        drafter = self.drafter and own(self.drafter)
        return dataclasses.replace(self, runner=own(self.runner), drafter=drafter)


def _copied(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array


def with_batch(
    function: Callable[[Batch], Result],
    model: Any,
    variables: Variables | None,
    prompts: Any,
    max_new_tokens: Any,
    options: Mapping[str, Any],
) -> Result:
    """Calls `function` on the parsed arguments, where any mesh has automatic axes."""
    draft = options.get("draft")
    if not isinstance(draft, Draft | PromptLookup | None):
        raise TypeError(f"`draft` must be a `Draft` or a `PromptLookup`, got {draft!r:.80}.")
    models = [adapt(model, variables, options.get("method"))]
    if isinstance(draft, Draft):
        models.append(adapt(draft.model, draft.variables, draft.method))  # type: ignore[arg-type]
    explicit = [ExplicitAxes.of(model, prompts) for model in models]

    def parse(arguments: Any) -> Result:
        models, given, options = arguments
        others = [options.get(name) for name in ("cache", "key", "model_kwargs", "row_kwargs")]
        placement = Placement.of(models[0], given, (others, models[1:]))
        with placement.active():
            prompts = Prompts.of(given, options)
            size = len(prompts.tokens)
            if "num_beams" in options:
                copies = copies_of_each("num_beams", options["num_beams"], size, MAX_BEAMS)
            else:
                copies = copies_of_each("num_samples", options.get("num_samples", 1), size)
            keywords = [{**options, "prompt_kwargs": prompts.kwargs}, vars(draft) if draft else {}]
            runners = [
                Runner.of(model, size, own).replace(split=placement.split, explicit=axes)
                for model, own, axes in zip(models, keywords, explicit, strict=False)
            ]
            batch = Batch(
                runner=runners[0],
                drafter=runners[1] if isinstance(draft, Draft) else None,
                prompts=prompts,
                sampler=Sampler.of(options, max_new_tokens, size, copies),
                copies=copies,
                placement=placement,
                options=options,
            )
            return function(batch)

    return under_automatic_axes(parse, (models, prompts, dict(options)))

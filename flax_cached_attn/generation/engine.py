"""Continuous batching for any model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Int

from flax_cached_attn.core.checks import count
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.generation.options import GenerateOptions, RequestOptions, with_options
from flax_cached_attn.generation.requests import Request, Update
from flax_cached_attn.generation.scheduler import Scheduler
from flax_cached_attn.model.protocol import Method, Variables, adapt
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.sampling.processors import Processor


class Engine:
    """Generates for many requests in a fixed number of rows, refilling each row when it ends.

    It has no thread: `step` does all the work. A request's tokens are those of `generate` on its
    prompt alone, to rounding, and come from the weights that the model had when it was added.

    Args:
        model: A linen or NNX module, as for `generate`.
        variables: A linen model's variables. Leave it out for an NNX model.
        max_rows: How many requests decode at once.
        max_length: The most tokens of a request, its prompt included.
        prefix_cache: Keeps prefixes for longer than the rows themselves do.
        draft: Decodes speculatively.
        processors: As for `generate`. They see all rows at once.
        method: The model's method to call.
        model_kwargs: Keyword arguments that all requests share.
        check_model: As for `generate`.
        has_aux: As for `generate`. Each update then has `aux`.

    Example:
        >>> import jax, jax.numpy as jnp, flax.linen as nn, flax_cached_attn as fca
        >>> attention = fca.SelfAttention(2, decode=True, rope=fca.Rotary())
        >>> model = nn.Sequential([nn.Embed(50, 16), attention, nn.Dense(50)])
        >>> variables = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
        >>> engine = fca.Engine(model, variables, max_rows=2, max_length=32)
        >>> answers = {engine.add([5, n], max_new_tokens=n): [] for n in (3, 20, 1)}
        >>> while engine.busy:
        ...     for update in engine.step():
        ...         answers[update.request] += update.tokens
        >>> [len(answer) for answer in answers.values()]
        [3, 20, 1]
    """

    def __init__(
        self,
        model: Any,
        variables: Variables | None = None,
        *,
        max_rows: int,
        max_length: int,
        prefix_cache: PrefixCache | None = None,
        draft: Draft | PromptLookup | None = None,
        processors: Sequence[Processor] = (),
        method: Method = None,
        model_kwargs: Mapping[str, Any] | None = None,
        check_model: bool = True,
        has_aux: bool = False,
    ) -> None:
        adapt(model, variables, method)  # raises if these do not make a model
        self._model, self._variables = model, variables
        self._scheduler = Scheduler(max_rows, max_length)
        self._options = GenerateOptions.among(locals()).replace(max_rows=None, max_length=None)

    @property
    def busy(self) -> bool:
        """Whether some request has not ended."""
        return self._scheduler.busy

    @with_options(RequestOptions)
    def add(
        self,
        prompt: Sequence[int] | Int[ArrayLike, " time"],
        max_new_tokens: int,
        **options: Any,
    ) -> Request:
        """Queues a request. One that is invalid or cannot fit raises here, and harms no other.

        The options are those of `generate` for a single prompt, so none has a batch axis.

        Args:
            prompt: A non-empty list of ids.
            max_new_tokens: The most tokens to add to it.
        """
        if not isinstance(prompt, str) and np.ndim(prompt) != 1:
            raise ValueError(f"`prompt` must be one list of token ids, got {prompt!r:.80}.")
        for name in options.keys() & {"row_kwargs", "prompt_kwargs"}:
            options[name] = jax.tree.map(_as_one_row, options[name])
        if options.get("block_ids") is not None:
            options["block_ids"] = _as_one_row(options["block_ids"])
        new, given = count("max_new_tokens", max_new_tokens, 0), self._options.replace(**options)

        def add(batch: Batch) -> Request:
            return self._scheduler.add(batch.rows()[0])

        model = self._model, self._variables
        return with_batch(add, *model, [prompt], new, given, on_host="An `Engine`", is_queued=True)

    def step(self) -> list[Update]:
        """Admits waiting requests into free rows, and decodes for a short while.

        If it raises, the requests that were concerned end with `ERROR` in the next step's updates.

        Returns:
            An update for each request that has new tokens or has ended.
        """
        return self._scheduler.step()

    def cancel(self, request: Request) -> None:
        """Ends a request at once, with no further update. One that has ended is left alone."""
        if not isinstance(request, Request):
            raise TypeError(f"`request` must be what `add` returned, got {request!r:.80}.")
        self._scheduler.cancel(request)


def _as_one_row(value: Any) -> Any:
    return value[None] if hasattr(value, "shape") else np.asarray(value)[None]

"""Runs completions: in rows that are refilled, as `Engine` does, or as one fixed batch."""

import contextlib
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from flax_cached_attn.core.checks import count, to_host
from flax_cached_attn.core.extras import require
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.decoding.sizes import bucket, on_accelerator
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.generate import stream
from flax_cached_attn.generation.options import GenerateOptions
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.requests import Request
from flax_cached_attn.generation.scheduler import Scheduler
from flax_cached_attn.models.encoder_decoder import source_width
from flax_cached_attn.text.answers import Completion

# Each completion that has moved on, with its new text.
Steps: TypeAlias = Generator[tuple[Completion, str], None, None]

# By default, the most rows, and the most tokens that they may hold together.
_ON_CPU, _ON_ACCELERATOR = (16, 2**15), (64, 2**17)
# An answer that is read as it comes is handed over after so many steps.
_STREAMED_STEPS = 2
# What a row of a fixed batch gives once it has ended.
_PAD = -1


class TextEngine:
    """Continuous batching of completions. It has no room until it is given some with `resize`.

    Args:
        model: The model.
        variables: Its variables; `None` for an NNX model.
        options: Those of the text methods, of which it reads `max_rows` and `max_length`.
        context_length: The most tokens that the model lets a row hold, if it has a limit.

    Attributes:
        rows: How many completions run at once.
    """

    def __init__(
        self, model: Any, variables: Any, options: Mapping[str, Any], context_length: int | None
    ) -> None:
        self._model, self._variables, self._context_length = model, variables, context_length
        self._max_rows, self._max_length = options.get("max_rows"), options.get("max_length")
        self._scheduler: Scheduler
        self._completions: dict[Request, Completion] = {}
        self.rows = self._length = self._source_width = 0

    @property
    def unfinished(self) -> int:
        return len(self._completions)

    def has_room_for(self, completion: Completion) -> bool:
        source_fits = not self._source_width or len(completion.source) <= self._source_width
        return source_fits and completion.length <= self._length

    def resize(self, completions: int | None, length: int) -> None:
        """Starts afresh, for so many completions, if that is known, of up to `length` tokens."""
        assert not self.unfinished
        if (chosen := self._max_length) is None:
            chosen = min(bucket(length), self._context_length or sys.maxsize)
        self._length = count("max_length", chosen)
        if (rows := self._max_rows) is None:
            rows, tokens = _ON_ACCELERATOR if on_accelerator() else _ON_CPU
            rows = max(1, min(rows, tokens // self._length))
        self.rows = min(count("max_rows", rows), completions or rows)
        self._scheduler, self._source_width = Scheduler(self.rows, self._length), 0

    def add(self, completions: Sequence[Completion], options: Mapping[str, Any]) -> None:
        """Queues the completions of one call. Each samples as its row of a fixed batch would."""

        def queue(batch: Batch) -> None:
            # The longest answers start first, so that few rows are idle at the end.
            pairs = zip(batch.rows(), completions, strict=True)
            for row, completion in sorted(pairs, key=lambda pair: -pair[1].max_new_tokens):
                request = self._scheduler.add(row, completion.matcher)
                self._completions[request] = completion
                completion.sampler = row.sampler

        # The sources in one cache have one width, which the first to come decide.
        if not self._source_width and (longest := max(len(c.source) for c in completions)):
            self._source_width = source_width(longest)
        model, variables = self._model, self._variables
        arguments = _arguments(model, variables, completions, options, self._source_width)
        with_batch(queue, model, variables, *arguments, on_host="`TextModel`", is_queued=True)

    def step(self, streamed: bool = False) -> list[tuple[Completion, str]]:
        pieces, steps = [], _STREAMED_STEPS if streamed else None
        for update in self._scheduler.step(steps) if self.unfinished else ():
            if update.error:
                raise update.error
            completion = self._completions[update.request]
            if update.finish_reason == FinishReason.NON_FINITE and (pool := self._scheduler._pool):
                completion.vocabulary = pool.rows.target.info.vocabulary
            pieces.append((completion, completion.add(update.tokens, update.finish_reason)))
            completion.add_scores(update.logprobs, update.top_tokens, update.top_logprobs)
            if completion.finish_reason is not None:
                del self._completions[update.request]
                if update.finish_reason is None:
                    self._scheduler.cancel(update.request)
        return pieces

    def run(self, streamed: bool) -> Steps:
        """Steps until every completion has ended. Closing it cancels those that have not."""
        try:
            while self.unfinished:
                yield from self.step(streamed)
        except GeneratorExit:
            while self._completions:
                self._scheduler.cancel(self._completions.popitem()[0])
            raise


def needs_engine(completions: Sequence[Completion], options: Mapping[str, Any]) -> bool:
    """Whether to refill rows. Raises if the options need both that and a fixed batch."""
    wanted = [c.matcher.kind for c in completions if c.matcher][:1]
    wanted += ["max_rows"] if options.get("max_rows") is not None else []
    continues_cache = options.get("cache") is not None
    if wanted and continues_cache:
        raise ValueError(
            f"`{wanted[0]}` runs in an engine, which has a cache of its own, so it takes no "
            "`cache`. To reuse earlier work, pass a `prefix_cache`."
        )
    # A processor may tell the prompts apart by their rows, and a ring may outrun `max_length`.
    longest = max(completion.length for completion in completions)
    outruns = longest > (options.get("max_length") or longest)
    is_fixed = continues_cache or bool(options.get("processors")) or outruns
    return bool(wanted) or (len(completions) > 1 and not is_fixed)


def run_as_batch(
    model: Any,
    variables: Any,
    completions: Sequence[Completion],
    options: Mapping[str, Any],
    streamed: bool,
) -> Steps:
    """Gives each completion a row of one `stream`. Bad arguments raise before any iteration."""
    prompts, limits, generate_options = _arguments(model, variables, completions, options)
    columns = stream(model, variables, prompts, limits, **vars(generate_options))
    if not (streamed or options.get("stop")):  # Nothing waits for the tokens as they come.
        columns._sizer = SliceSizer()

    def steps() -> Steps:
        yield from ((c, c.add([])) for c in completions if not c.max_new_tokens)
        # A row whose logits were not finite is padded, and its own completion reports that.
        with contextlib.closing(columns), contextlib.suppress(FloatingPointError):
            for column in columns:
                for completion, token in zip(completions, column.tolist(), strict=True):
                    if completion.finish_reason is None and token != _PAD:
                        yield completion, completion.add([token])
                if all(completion.finish_reason is not None for completion in completions):
                    break
        if (result := columns.result) is not None:
            scores = result.logprobs, result.top_tokens, result.top_logprobs
            arrays = [to_host(array) for array in scores if array is not None]
            for row, completion in enumerate(completions):
                completion.add_scores(*(array[row] for array in arrays))
        for row, completion in enumerate(completions):
            if completion.finish_reason is None:
                completion.sampler = columns._batch.sampler.select(np.array([row]))
                completion.vocabulary = columns._rows.target.info.vocabulary
                yield completion, completion.add([], FinishReason.NON_FINITE)

    return steps()


def progress_bar(total: int | None, shown: bool, unit: str = "answer") -> Any:
    """A bar on stderr, which appears only on a terminal."""
    shown = shown and sys.stderr is not None and sys.stderr.isatty()
    hidden = {} if shown else {"disable": True}  # otherwise `TQDM_DISABLE` decides
    return require("tqdm").tqdm(total=total, unit=unit, leave=False, **hidden)


def _arguments(
    model: Any,
    variables: Any,
    completions: Sequence[Completion],
    options: Mapping[str, Any],
    width: int = 0,
) -> tuple[list[Sequence[int]], list[int], GenerateOptions]:
    """The `prompts`, the `max_new_tokens` and the options that `generate` would take.

    An encoder-decoder's sources are encoded here, and padded to `width` if that is given.
    """
    own = GenerateOptions.among(options).replace(pad_id=_PAD)
    prompts = [completion.prompt for completion in completions[:: own.num_samples]]
    if completions[0].source:
        sources = [completion.source for completion in completions[:: own.num_samples]]
        own = own.replace(row_kwargs=model.prepare(variables, sources, width or None)[1])
    return prompts, [c.max_new_tokens for c in completions], own

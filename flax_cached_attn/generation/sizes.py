"""Chooses the static sizes of a request, from few enough that compilations stay bounded."""

import dataclasses
from typing import Any

import jax
import numpy as np

from flax_cached_attn._checks import count, is_traced
from flax_cached_attn.errors import CacheOverflowError
from flax_cached_attn.generation.prompts import Prompts
from flax_cached_attn.generation.runner import Layout

_LEAST_CAPACITY = 256
_LEAST_CHUNK = 16
_LEAST_STAGE = 512
_GROWTH = 4
_MOST_NEW = 2**28
# What one pass of a prefill may hold, over all rows.
_PASS_TOKENS_ON_CPU = 512
_PASS_TOKENS_ON_ACCELERATOR = 8192
_PASS_LOGITS = 2**26

MAX_BEAMS = 4096
MAX_FORKED_ROWS = 2**18


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def bucket(size: int, least: int = _LEAST_CAPACITY) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())


def copies_of_each(name: str, value: Any, batch: int, maximum: int | None = None) -> int:
    """Checks a number of samples or beams for each of `batch` prompts."""
    copies = count(name, value, maximum=maximum)
    if copies > 1 and batch * copies > MAX_FORKED_ROWS:
        raise ValueError(
            f"`{name}={copies}` for {batch} prompts makes {batch * copies:,} rows, each with a "
            f"cache of its own; the limit is {MAX_FORKED_ROWS:,}. Ask for fewer in one call."
        )
    return copies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much room one model needs.

    Attributes:
        held: At least what any row of a continued cache holds, as far as that takes up capacity.
        limit: The least of the model's position table and the `max_length` that holds.
    """

    held: int
    prompt: int
    new: int
    limit: int | None

    @classmethod
    def of(
        cls,
        name: str,
        layout: Layout,
        prompts: Prompts,
        new: int,
        held: Any = None,
        most: int = 0,
        max_length: int | None = None,
    ) -> "Sizes":
        """Raises if the request cannot fit.

        Args:
            name: What to call the model in an error.
            layout: The model's.
            prompts: The request's.
            new: `max_new_tokens`.
            held: The lengths of a continued cache, which may outgrow `max_length`.
            most: That cache's capacity, which stands in for lengths that are traced.
            max_length: The caller's, which overrides the layers'.
        """
        limits = {"positions": layout.limit(resizable=False)}
        slots = layout.limit(resizable=True) if held is None else None
        if max_length is not None and any(e.resizable for e in layout.entries.values()):
            slots = count("max_length", max_length, maximum=_MOST_NEW)
        limits["cache slots (its `max_length`)"] = slots
        lengths = 1 if is_traced(prompts.lengths) else prompts.lengths
        before = int(np.max(lengths + (0 if held is None or is_traced(held) else held)))
        for what, limit in limits.items():
            if limit is not None and before + new > limit:
                fewer = (
                    f"Ask for at most {limit - before} new tokens, or use"
                    if limit > before
                    else "Use"
                )
                raise CacheOverflowError(
                    f"{before} tokens of input and {new} new ones need {before + new} {what}, but "
                    f"{name} has {limit}. {fewer} a shorter input.",
                    needed=before + new,
                )
        if new > _MOST_NEW:
            raise ValueError(
                f"`max_new_tokens` sets the size of arrays; {new} is over {_MOST_NEW}."
            )
        if held is not None and not is_traced(held):
            most = min(most, int(held.max()))
        limit = min(filter(None, limits.values()), default=None)
        return cls(held=most, prompt=prompts.longest, new=new, limit=limit)

    def capacity(self, width: int) -> int:
        """For a stage of this width."""
        return min(width, self.limit or width)

    @property
    def prefill_width(self) -> int:
        return bucket(self.held + self.prompt)

    def stage_widths(self) -> list[int]:
        """The widths that the loop is compiled for, in turn.

        On an accelerator a step may cost its capacity, so that grows as the rows fill it. Each
        stage compiles the model again, so there are few of them.
        """
        widths = [bucket(self.held + self.prompt + self.new)]
        least = bucket(self.held + self.prompt + 1, _LEAST_STAGE)
        while on_accelerator() and widths[0] // _GROWTH >= least:
            widths.insert(0, widths[0] // _GROWTH)
        return widths

    def chunk(self, tokens: int, batch: int = 1, logits: int = 0) -> int:
        """How many of so many prompt tokens to feed at a time.

        Args:
            tokens: The most that a row has.
            batch: The rows.
            logits: How many the model computes for every token; 0 if it takes `logits_at`.
        """
        size = min(bucket(tokens, _LEAST_CHUNK), 1024)
        if on_accelerator():
            most = _PASS_TOKENS_ON_ACCELERATOR // batch
        else:
            # Padding costs a CPU as much as real tokens do, and a further pass costs little.
            if size > 128:
                size = 64 if tokens <= 192 else 128 if tokens <= 384 else 256
            most = max(_PASS_TOKENS_ON_CPU // batch, _LEAST_CHUNK)
        if logits:
            most = min(most, _PASS_LOGITS // (batch * logits))
        while size > max(most, 2):
            size //= 2
        return self.capacity(size)

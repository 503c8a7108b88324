"""Chooses static sizes, from few enough that compilations stay bounded."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.core.checks import count
from flax_cached_attn.core.ladder import bucket
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.dispatch import cost_follows_length

_LEAST_CHUNK = 16
_LEAST_STAGE = 512
_LEAST_STAGE_FOR_MEMORY = 4096
_GROWTH = 4
# What one pass of a prefill may hold, over all rows.
_PASS_TOKENS_ON_CPU = 512
_PASS_TOKENS_ON_ACCELERATOR = 8192
_PASS_LOGITS = 2**26
_LEAST_SHARED_ON_CPU = 64
_LEAST_SHARED_ON_ACCELERATOR = 256

# The most that idle rows may add to a cache.
MAX_IDLE_BYTES = 2**30
# A small model on a CPU has a program of its own for prompts of up to so many tokens.
SHORT_PROMPT = 8
MAX_BEAMS = 4096
MAX_FORKED_ROWS = 2**18


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def copies_of_each(name: str, value: Any, batch: int, maximum: int | None = None) -> int:
    """Checks a number of samples or beams for each of `batch` prompts."""
    copies = count(name, value, maximum=maximum)
    if copies > 1 and batch * copies > MAX_FORKED_ROWS:
        raise ValueError(
            f"`{name}={copies}` for {batch} prompts makes {batch * copies:,} rows, each with keys "
            f"of its own; the limit is {MAX_FORKED_ROWS:,}. Ask for fewer in one call."
        )
    return copies


def sharing_pays(prompt: int, new: int) -> bool:
    """Whether rows that add `new` tokens to a prompt of this length should share its keys.

    Sharing needs programs of its own, which a short prompt does not repay. On a GPU it also takes
    XLA's attention in place of our kernel, so the prompt must be most of what a step reads.
    """
    if on_accelerator():
        return prompt >= max(_LEAST_SHARED_ON_ACCELERATOR, new)
    return prompt >= _LEAST_SHARED_ON_CPU


def least_saved_by_stems(is_small: bool) -> int:
    """How many tokens it must save to prefill the common starts of a batch by themselves."""
    return 1024 if on_accelerator() or is_small else 256


def copies_for(counts: Int[np.ndarray, " prompts"]) -> int:
    """The most rows to a group, for prompts with so many rows each, that leave few rows idle.

    A prompt with more rows is repeated for several groups.
    """
    sizes = range(int(counts.max()), 0, -1)
    return next(n for n in sizes if (counts + -counts % n).sum() <= 1.25 * counts.sum())


def own_slots(new: int) -> int:
    """Those of a row that adds `new` tokens to a shared prompt."""
    return bucket(new, 64)


def batch_size(rows: int, is_small: bool) -> int:
    """The next of 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on. A small model goes from 1 to 8."""
    size = bucket(rows, 8 if is_small and rows > 1 else 1)
    return size * 3 // 4 if 8 < rows <= size * 3 // 4 else size


def stage_widths(
    before: int, longest: int, backend: str = "auto", traced: bool = False
) -> list[int]:
    """The widths that the loop is compiled for, as rows grow from `before` to `longest` tokens.

    Each stage compiles the model again, so there are few. They start sooner where a step takes time
    in proportion to the capacity; elsewhere they only save memory, which a traced loop cannot.
    """
    widths, follows = [bucket(longest)], cost_follows_length(backend)
    least = bucket(before + 1, _LEAST_STAGE_FOR_MEMORY if follows else _LEAST_STAGE)
    while not (follows and traced) and widths[0] // _GROWTH >= least:
        widths.insert(0, widths[0] // _GROWTH)
    return widths


def chunk_width(
    tokens: int, batch: int = 1, logits: int = 0, is_small: bool = False, traced: bool = False
) -> int:
    """How many of so many prompt tokens to feed at a time.

    Args:
        tokens: The most that a row has.
        batch: The rows.
        logits: How many the model computes for every token; 0 if it takes `logits_at`.
        is_small: As `ModelInfo` says.
        traced: Whether shapes follow the caller's anyway, so that a ladder would save nothing.
    """
    if on_accelerator():
        size = 128 if tokens <= 128 else 512 if tokens <= 512 else 1024
        most = _PASS_TOKENS_ON_ACCELERATOR // batch
    else:
        # Padding costs a CPU as much as real tokens do, and a further pass costs little.
        size = 16 if tokens <= 16 else 64 if tokens <= 192 else 256
        size = 32 if is_small and tokens <= 256 else size
        # In a large batch of very short prompts, most of a chunk of 16 would be padding.
        if not is_small and tokens <= 8 and batch >= 16:
            size = bucket(tokens, 4)
        most = max(_PASS_TOKENS_ON_CPU // batch, _LEAST_CHUNK)
    if traced and tokens <= 128:
        size = bucket(tokens, _LEAST_CHUNK)
    if logits:
        most = min(most, _PASS_LOGITS // (batch * logits))
    while size > max(most, 2):
        size //= 2
    return size


def even_chunk(tokens: int, chunk: int) -> int:
    """The least width that needs no more chunks for so many tokens than this one does."""
    return -(-tokens // -(-tokens // chunk)) if tokens else chunk


def rows_to_score(length: int) -> int:
    """How many texts of this length `score` holds the keys of at once."""
    return max((2**17 if on_accelerator() else 2**14) // bucket(length), 1)


def group_shape(batch: int, typical: float = math.inf) -> tuple[int, int]:
    """The rows and the tokens of a pass, when a batch is prefilled a few rows at a time.

    It is about the least that keeps the arithmetic units busy, so that little of it is padding.

    Args:
        batch: The rows.
        typical: The median length of the prompts, if it is known.
    """
    if on_accelerator():
        return min(bucket(batch // 8 or 1, 1), 4), 256
    # The native matmul is quicker on more rows, and in most models it skips the padding.
    return 1, 128 if native.status().automatic and typical > 64 else 64


def prefill_cost(lengths: Int[np.ndarray, " batch"], rows: int, chunk: int, is_small: bool) -> int:
    """In tokens, to feed `rows` prompts at a time, the longest first."""
    passes = int((-(-np.sort(lengths)[::-1][::rows] // chunk)).sum())
    # Each pass also reads the weights, which takes as long as about this many tokens. For a small
    # model, the launch takes longer.
    return passes * (rows * chunk + (256 if on_accelerator() or is_small else 16))

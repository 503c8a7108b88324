"""Turns the accepted forms of prompts into one: right-padded ids and their lengths."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn._checks import as_array, integers, is_traced, per_row


@dataclasses.dataclass(frozen=True)
class Prompts:
    """Each array is NumPy unless it is traced. Padding is 0."""

    tokens: Int[Array, "batch width"]
    lengths: Int[Array, " batch"]

    @classmethod
    def of(cls, prompts: Any, prompt_lengths: Any, attention_mask: Any) -> "Prompts":
        if prompt_lengths is not None and attention_mask is not None:
            raise ValueError("Pass `prompt_lengths` or `attention_mask`, not both.")
        lengths: Any
        if hasattr(prompts, "shape"):
            tokens, lengths = integers("prompts", prompts), None
        else:
            tokens, lengths = _from_lists(prompts)
        if tokens.ndim != 2 or 0 in tokens.shape:
            raise ValueError(
                f"`prompts` has shape {tokens.shape}; expected [batch, time], with neither empty."
            )
        batch, width = tokens.shape
        described = prompt_lengths is not None or attention_mask is not None
        if described and lengths is not None and (lengths < width).any():
            raise ValueError("Lists of different lengths need no `prompt_lengths` or mask.")
        if attention_mask is not None:
            tokens, lengths = _moved_left(tokens, as_array(attention_mask))
        elif prompt_lengths is not None:
            lengths = per_row(
                "prompt_lengths", integers("prompt_lengths", prompt_lengths), (batch,)
            )
        elif lengths is None:
            lengths = np.full(batch, width, np.int32)

        if is_traced(lengths):
            lengths = jnp.where((lengths > 0) & (lengths <= width), lengths, 0)
        elif (lengths < 1).any():
            raise _empty(int(lengths.argmin()))
        elif (lengths > width).any():
            raise ValueError(
                f"`prompt_lengths` holds {lengths.max()}, but `prompts` is {width} wide."
            )
        real = np.arange(width)[None] < lengths[:, None]
        return cls(_module(tokens, lengths).where(real, tokens, 0), lengths)

    @property
    def longest(self) -> int:
        """An upper bound, if the lengths are traced."""
        return self.tokens.shape[1] if is_traced(self.lengths) else int(self.lengths.max())

    def check_ids(self, vocabulary: int) -> None:
        if is_traced(self.tokens):
            return
        for row, column in np.argwhere((self.tokens < 0) | (self.tokens >= vocabulary))[:1]:
            raise ValueError(
                f"Prompt {row} holds the id {self.tokens[row, column]}, outside the model's "
                f"vocabulary of {vocabulary}. If it is padding, say so with `prompt_lengths` or "
                "`attention_mask`; if not, check the tokenizer."
            )

    def within(self, vocabulary: int) -> "Prompts":
        """With 0 in place of the ids that a smaller embedding table lacks."""
        tokens = _module(self.tokens).where(self.tokens < vocabulary, self.tokens, 0)
        return dataclasses.replace(self, tokens=tokens)

    def padded(self, width: int) -> Int[Array, "batch width"]:
        tokens = self.tokens[:, :width]
        return _module(tokens).pad(tokens, ((0, 0), (0, width - tokens.shape[1])))


def _from_lists(prompts: Any) -> tuple[Any, np.ndarray]:
    if not isinstance(prompts, Sequence) or any(isinstance(row, str) for row in prompts):
        raise TypeError(
            f"`prompts` must be lists or an array of token ids, got {prompts!r:.60}. "
            "For text, use `TextModel`."
        )
    rows = [integers("prompts", row) for row in prompts]
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError("`prompts` must be a non-empty list of token lists, such as [[5, 0, 6]].")
    lengths = np.array([len(row) for row in rows], np.int32)
    if not lengths.all():
        raise _empty(int(lengths.argmin()))
    xp = _module(rows)
    return xp.stack([xp.pad(row, (0, lengths.max() - len(row))) for row in rows]), lengths


def _moved_left(tokens: Any, mask: Any) -> tuple[Any, Any]:
    if mask.shape != tokens.shape or not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"`attention_mask` must be 1 for each real token and 0 for padding, in the prompts' "
            f"shape, {tokens.shape}; its shape is {mask.shape}."
        )
    order = _module(mask).argsort(mask == 0, axis=1, stable=True)
    moved = _module(tokens, mask).take_along_axis(tokens, order, axis=1)
    return moved, (mask != 0).sum(1).astype(np.int32)


def _module(*arrays: Any) -> Any:
    return jnp if is_traced(arrays) else np


def _empty(row: int) -> ValueError:
    return ValueError(f"Prompt {row} is empty. Give it at least one token, such as the BOS.")

"""Turns the accepted forms of prompts into one: right-padded ids and their lengths."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn.core.checks import as_array, integers, is_traced, per_row, to_host
from flax_cached_attn.sampling.row_options import stack_padded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prompts:
    """Tokens and lengths are NumPy unless they are traced. Padding is 0.

    Attributes:
        kwargs: The model's arguments for each token, lined up with `tokens`.
        prefix_lengths: How many of a row's first tokens all see one another.
        given_width: If the lengths are traced, the width before any padding of ours.
    """

    tokens: Int[Any, "batch width"]
    lengths: Int[Any, " batch"]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prefix_lengths: Int[Any, " batch"] | None = None
    given_width: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, prompts: Any, options: Mapping[str, Any]) -> "Prompts":
        prompt_lengths, attention_mask = map(options.get, ("prompt_lengths", "attention_mask"))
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
        kwargs = _checked_kwargs(options.get("prompt_kwargs") or {}, tokens.shape)
        if attention_mask is not None:
            (tokens, kwargs), lengths = _moved_left((tokens, kwargs), as_array(attention_mask))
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
        tokens, kwargs = jax.tree.map(lambda array: _zeroed(array, real), (tokens, kwargs))
        return cls(tokens, lengths, kwargs, _prefix_lengths(options.get("prefix_lengths"), lengths))

    @property
    def longest(self) -> int:
        """An upper bound, if the lengths are traced."""
        if is_traced(self.lengths):
            return self.given_width or self.tokens.shape[1]
        return int(self.lengths.max())

    def check_ids(self, vocabulary: int, name: str = "Prompt") -> None:
        if is_traced(self.tokens):
            return
        for row, column in np.argwhere((self.tokens < 0) | (self.tokens >= vocabulary))[:1]:
            raise ValueError(
                f"{name} {row} holds the id {self.tokens[row, column]}, outside the model's "
                f"vocabulary of {vocabulary}. If it is padding, say so with `prompt_lengths` or "
                "`attention_mask`; if not, check the tokenizer."
            )

    def for_draft(self, vocabulary: int) -> "Prompts":
        """Only the tokens, with 0 in place of the ids that a smaller embedding table lacks."""
        tokens = _module(self.tokens).where(self.tokens < vocabulary, self.tokens, 0)
        return Prompts(tokens, self.lengths)

    def select(self, rows: Any) -> "Prompts":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def padded_tokens(self, width: int) -> Int[Array, "batch width"]:
        return with_width(self.tokens, width)

    def padded(self, width: int) -> "Prompts":
        given = self.longest if is_traced(self.lengths) else 0
        tokens, kwargs = jax.tree.map(lambda x: with_width(x, width), (self.tokens, self.kwargs))
        return dataclasses.replace(self, tokens=tokens, kwargs=kwargs, given_width=given)


def real_tokens(tokens: Any, lengths: Any) -> Iterator[Int[np.ndarray, " time"]]:
    """Each row without its padding, on the host. Nothing is read until the first is asked for."""
    yield from (row[:n] for row, n in zip(to_host(tokens), to_host(lengths), strict=True))


def _zeroed(array: Any, real: Any) -> Any:
    real = real.reshape(real.shape + (1,) * (array.ndim - 2))
    xp = np if isinstance(array, np.ndarray) and not is_traced(real) else jnp
    return xp.where(real, array, np.zeros((), array.dtype))


def with_width(array: Any, width: int) -> Any:
    """Cuts the second axis, or pads it with zeros."""
    array, rest = array[:, :width], [(0, 0)] * (array.ndim - 2)
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.pad(array, [(0, 0), (0, width - array.shape[1]), *rest])


def _checked_kwargs(kwargs: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    for path, leaf in jax.tree.leaves_with_path(dict(kwargs)):
        if getattr(leaf, "shape", ())[:2] != shape:
            raise ValueError(
                f"prompt_kwargs{jax.tree_util.keystr(path)} must be an array with a value for each "
                f"prompt token, [{shape[0]}, {shape[1]}, ...]; its shape is "
                f"{getattr(leaf, 'shape', None)}. What a whole row shares goes in `row_kwargs`."
            )
    return dict(kwargs)


def _prefix_lengths(given: Any, lengths: Any) -> Any:
    if given is None:
        return None
    prefix = per_row("prefix_lengths", integers("prefix_lengths", given), lengths.shape)
    if not is_traced(prefix, lengths) and ((prefix < 0) | (prefix > lengths)).any():
        raise ValueError(
            f"`prefix_lengths` is {prefix.tolist()}, but a prefix is a part of its prompt, and the "
            f"prompts have {lengths.tolist()} tokens."
        )
    return prefix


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
    return stack_padded(rows, 0), lengths


def _moved_left(arrays: tuple[Any, Any], mask: Any) -> tuple[Any, Any]:
    """The tokens and their arguments, with each row's real ones first; and how many those are."""
    tokens = arrays[0]
    if mask.shape != tokens.shape or not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"`attention_mask` must be 1 for each real token and 0 for padding, in the prompts' "
            f"shape, {tokens.shape}; its shape is {mask.shape}."
        )
    order = _module(mask).argsort(mask == 0, axis=1, stable=True)
    rows = np.arange(len(mask))[:, None]
    moved = jax.tree.map(lambda x: (jnp.asarray(x) if is_traced(order) else x)[rows, order], arrays)
    return moved, (mask != 0).sum(1).astype(np.int32)


def _module(*arrays: Any) -> Any:
    return jnp if is_traced(arrays) else np


def _empty(row: int) -> ValueError:
    return ValueError(f"Prompt {row} is empty. Give it at least one token, such as the BOS.")

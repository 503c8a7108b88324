"""Turns the accepted forms of prompts into one: each row's ids, and their number."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from flax_cached_attn.attention.segments import per_token
from flax_cached_attn.core.checks import as_array, integers, is_traced, numpy_for, per_row
from flax_cached_attn.core.columns import first_columns, read_columns, with_width
from flax_cached_attn.sampling.row_options import stack_padded

# Inputs that are not token ids travel among the arguments for each token, under this name, beside
# ids that are all 0. `Runner` gives them to the model in place of those ids.
FEATURES = "<inputs>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prompts:
    """Tokens and lengths are NumPy unless they are traced. Padding is 0, and on the right.

    Attributes:
        tokens: Until they are `padded`, lists stay an array of rows, whose memory follows them.
        kwargs: The model's arguments for each token, lined up with `tokens`.
        prefix_lengths: How many of a row's first tokens all see one another.
        block_ids: For every layer.
    """

    tokens: Int[Any, "batch width"]
    lengths: Int[Any, " batch"]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prefix_lengths: Int[Any, " batch"] | None = None
    block_ids: Int[Any, "batch width"] | None = None

    @classmethod
    def of(
        cls,
        prompts: Any,
        prompt_lengths: Any = None,
        attention_mask: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        prefix_lengths: Any = None,
        block_ids: Any = None,
        may_be_empty: bool = False,
    ) -> "Prompts":
        """Checks a caller's arguments. With `may_be_empty`, only some row needs to have a token."""
        if prompt_lengths is not None and attention_mask is not None:
            raise ValueError("Pass `prompt_lengths` or `attention_mask`, not both.")
        given = cls._of_array(prompts) if hasattr(prompts, "shape") else cls._of_lists(prompts)
        batch, width = shape = len(given), given.longest
        _checked_lengths(given.lengths, width, may_be_empty)
        extras = checked_kwargs(kwargs or {}, shape), _checked_blocks(block_ids, shape)
        tokens, lengths = given.tokens, given.lengths
        if prompt_lengths is not None or attention_mask is not None:
            if (lengths < width).any():
                raise ValueError("Lists of different lengths need no `prompt_lengths` or mask.")
            tokens = given.padded(width).tokens
            if attention_mask is None:
                lengths = integers("prompt_lengths", prompt_lengths)
                lengths = per_row("prompt_lengths", lengths, (batch,))
            else:
                (tokens, extras), lengths = _moved_left((tokens, extras), attention_mask)
            lengths = _checked_lengths(lengths, width, may_be_empty)
            tokens = first_columns(tokens, lengths)
        kwargs, block_ids = jax.tree.map(lambda x: first_columns(x, lengths), extras)
        return cls(tokens, lengths, kwargs, _prefix_lengths(prefix_lengths, lengths), block_ids)

    @classmethod
    def _of_array(cls, prompts: Any) -> "Prompts":
        tokens = integers("prompts", prompts)
        if tokens.ndim != 2 or 0 in tokens.shape:
            raise ValueError(
                f"`prompts` has shape {tokens.shape}; expected [batch, time], with neither empty."
            )
        return cls(tokens, np.full(len(tokens), tokens.shape[1], np.int32))

    @classmethod
    def _of_lists(cls, prompts: Any) -> "Prompts":
        if not isinstance(prompts, Sequence) or any(isinstance(row, str) for row in prompts):
            raise TypeError(
                f"`prompts` must be lists or an array of token ids, got {prompts!r:.60}. "
                "For text, use `TextModel`."
            )
        rows = [integers("prompts", row) for row in prompts]
        if not rows or any(row.ndim != 1 for row in rows):
            raise ValueError(
                "`prompts` must be a non-empty list of token lists, such as [[5, 0, 6]]."
            )
        lengths = np.array([len(row) for row in rows], np.int32)
        return cls(stack_padded(rows, 0) if is_traced(rows) else np.fromiter(rows, object), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def replace(self, **changes: Any) -> "Prompts":
        return dataclasses.replace(self, **changes)

    @property
    def longest(self) -> int:
        """The width, if the lengths are traced."""
        return self.tokens.shape[1] if is_traced(self.lengths) else int(self.lengths.max())

    @property
    def unbroken(self) -> int:
        """How many leading tokens must arrive in one call, so that no prefix or block is cut."""
        if is_traced(self.prefix_lengths, self.block_ids):
            return self.longest
        in_blocks: Any = (
            [] if self.block_ids is None else np.flatnonzero((self.block_ids > 0).any(0))
        )
        prefixes = [] if self.prefix_lengths is None else self.prefix_lengths
        return int(max(np.max(in_blocks, initial=-1) + 1, np.max(prefixes, initial=0)))

    def rows(self) -> list[Int[np.ndarray, " time"]]:
        """Each without its padding."""
        return [row[:length] for row, length in zip(self.tokens, self.lengths, strict=True)]

    def check_ids(
        self,
        vocabulary: int,
        name: str = "Prompt",
        lengths: str = "`prompt_lengths` or `attention_mask`",
    ) -> None:
        if is_traced(self.tokens):
            return
        ids = self.tokens if self.tokens.ndim == 2 else np.concatenate(self.tokens)
        if ids.size and (ids.min() < 0 or ids.max() >= vocabulary):
            outside = (row[(row < 0) | (row >= vocabulary)] for row in self.tokens)
            number, found = next((i, row[0]) for i, row in enumerate(outside) if len(row))
            raise ValueError(
                f"{name} {number} holds the id {found}, outside the model's vocabulary of "
                f"{vocabulary}. If it is padding, say so with {lengths}; if not, check the "
                "tokenizer."
            )

    def check_not_padded(self, pad_id: Any) -> None:
        """Raises if rows of one length look as if they had been padded to it with this id."""
        if is_traced(self.tokens, pad_id) or (self.lengths != self.longest).any():
            return
        is_real = self.padded(self.longest).tokens != np.asarray(pad_id)
        leading = np.where(is_real.any(1), is_real.argmax(1), self.longest)
        # One such id at the start of every row is a BOS, which often has the id of the padding.
        is_padded = (leading > min(leading.min(), 1)) | (is_real.any(1) & ~is_real[:, -1])
        for row in np.flatnonzero(is_padded)[:1]:
            raise ValueError(
                f"Prompt {row} begins or ends with the `pad_id`, {pad_id}, which may be padding or "
                "a real token. Say which tokens are real with `attention_mask` or "
                f"`prompt_lengths`; if all are, pass `prompt_lengths={self.longest}`."
            )

    def for_draft(self, vocabulary: int) -> "Prompts":
        """Only the tokens, with 0 in place of the ids that a smaller embedding table lacks."""
        tokens = self.padded(self.longest).tokens
        return Prompts(numpy_for(tokens).where(tokens < vocabulary, tokens, 0), self.lengths)

    def select(self, rows: Any) -> "Prompts":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def padded(self, width: int) -> "Prompts":
        tokens = self.tokens
        if tokens.ndim == 1:
            tokens = np.zeros((len(self), width), np.int32)
            for target, row in zip(tokens, self.tokens, strict=True):
                target[: len(row)] = row[:width]
        arrays = {"tokens": tokens, "kwargs": self.kwargs, "block_ids": self.block_ids}
        return self.replace(**jax.tree.map(lambda x: with_width(x, width), arrays))

    def extended(self, tokens: Int[Any, "batch new"], lengths: Int[Any, " batch"]) -> "Prompts":
        """Each row followed by so many of these tokens, with the arguments that those are given."""
        longer = self.padded(width := self.longest + tokens.shape[1])
        xp, total = numpy_for(self, tokens, lengths), self.lengths + lengths
        after = np.arange(width, dtype=np.int32)[None] - self.lengths[:, None]
        new = read_columns(xp.asarray(tokens), -self.lengths, width)
        kwargs = dict(longer.kwargs)
        if (positions := kwargs.get("positions")) is not None:
            steps = (after + 1).clip(0).reshape(after.shape + (1,) * (positions.ndim - 2))
            last = read_columns(positions, self.lengths - 1, 1)
            kwargs["positions"] = xp.where(steps > 0, last + steps.astype(last.dtype), positions)
        tokens = first_columns(xp.where(after < 0, longer.tokens, new), total)
        return longer.replace(tokens=tokens, lengths=total, kwargs=kwargs)


def _checked_lengths(lengths: Any, width: int, may_be_empty: bool) -> Any:
    if is_traced(lengths):
        return jnp.where((lengths > 0) & (lengths <= width), lengths, 0)
    if (lengths < (0 if may_be_empty and lengths.any() else 1)).any():
        raise ValueError(
            f"Prompt {lengths.argmin()} is empty. Give it at least one token, such as the BOS."
        )
    if int(lengths.max()) > width:
        raise ValueError(f"`prompt_lengths` holds {lengths.max()}, but `prompts` is {width} wide.")
    return lengths


def checked_kwargs(kwargs: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    for path, leaf in jax.tree.leaves_with_path(dict(kwargs)):
        if getattr(leaf, "shape", ())[:2] != shape:
            raise ValueError(
                f"prompt_kwargs{jax.tree_util.keystr(path)} must be an array with a value for each "
                f"prompt token, [{shape[0]}, {shape[1]}, ...]; its shape is "
                f"{getattr(leaf, 'shape', None)}. What a whole row shares goes in `row_kwargs`."
            )
    return dict(kwargs)


def _checked_blocks(given: Any, shape: tuple[int, ...]) -> Any:
    if given is None:
        return None
    if isinstance(given, Sequence) and given and all(np.ndim(row) == 1 for row in given):
        given = stack_padded([as_array(row) for row in given], 0)
    return per_token("block_ids", given, shape)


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


def _moved_left(arrays: tuple[Any, Any], mask: Any) -> tuple[Any, Any]:
    """The tokens and their arguments, with each row's real ones first; and how many those are.

    That is -1 for a row of a traced mask that holds anything but 0 and 1.
    """
    tokens, mask = arrays[0], as_array(mask)
    if mask.shape != tokens.shape:
        raise ValueError(
            f"`attention_mask` must have the prompts' shape, {tokens.shape}; it has {mask.shape}."
        )
    is_binary = ((mask == 0) | (mask == 1)).all(1)
    if not is_traced(mask) and not is_binary.all():
        raise ValueError(
            "`attention_mask` must be 1 for each real token and 0 for padding, and is not added to "
            f"the scores; it holds {mask[(mask != 0) & (mask != 1)][0]}."
        )
    order = numpy_for(mask).argsort(mask == 0, axis=1, stable=True)
    rows = np.arange(len(mask))[:, None]
    moved = jax.tree.map(lambda x: (jnp.asarray(x) if is_traced(order) else x)[rows, order], arrays)
    return moved, numpy_for(mask).where(is_binary, (mask != 0).sum(1), -1).astype(np.int32)

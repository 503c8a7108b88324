"""Generates the texts of a batch of prompts, a token at a time."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import numpy as np
from jaxtyping import Int

from flax_cached_attn._checks import to_host
from flax_cached_attn.cache.operations import reset
from flax_cached_attn.generation.generate import generate, stream
from flax_cached_attn.text.pieces import Pieces

# What a row gives once it has ended.
_PAD = -1


@dataclasses.dataclass
class Row:
    """One answer as it grows.

    Attributes:
        prompt: The number of the prompt that it answers.
        tokens: How many it has had, counting an EOS.
        ended: Whether an EOS or a stop string has come. If none does, its limit cut it short.
    """

    prompt: int
    pieces: Pieces
    eos_ids: Sequence[int]
    tokens: int = 0
    ended: bool = False

    def add(self, token: int) -> str:
        if token == _PAD:
            raise _not_finite()
        self.tokens += 1
        is_eos = token in self.eos_ids
        text = self.pieces.add_eos(token) if is_eos else self.pieces.add(token)
        self.ended = is_eos or self.pieces.stopped
        return text


class Answers:
    """Iterating gives every row's new text for each token, and at the end what was held back.

    `generate` takes one `max_new_tokens`, which must fit every prompt. Prompts whose limits differ
    therefore take turns. Each turn has the whole batch's shape, so that options with a value for
    each row stay valid and the model is not compiled for another batch size.

    Args:
        limits: The most new tokens for each prompt.
        rows: The answers to fill; a prompt's samples are adjacent.
        options: For `generate`.
        streamed: Whether tokens are wanted as they come. If not, the device runs on to the end.
    """

    def __init__(
        self,
        model: nn.Module,
        variables: Mapping[str, Any],
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        rows: Iterable[Row],
        options: Mapping[str, Any],
        streamed: bool,
    ) -> None:
        self.limits = limits
        self._model, self._variables, self._prompts = model, variables, prompts
        self._options = {**options, "pad_id": _PAD}
        self._turns = sorted(set(limits))
        self._streamed = streamed or len(self._turns) > 1
        # The tightest turn begins at once, so that bad arguments are refused before any iteration.
        self._first = self._columns(self._turns[0])
        self.rows = list(rows)

    def __iter__(self) -> Generator[list[str], None, None]:
        for limit in self._turns:
            columns = self._first if limit == self._turns[0] else self._columns(limit)
            with contextlib.closing(columns):
                yield from self._read(columns, limit)
        yield [row.pieces.finish() for row in self.rows]

    def _columns(self, limit: int) -> Any:
        """The tokens of one turn. A prompt whose turn it is not is cut to one token."""
        idle = [own != limit for own in self.limits]
        prompts = [ids[:1] if cut else ids for ids, cut in zip(self._prompts, idle, strict=True)]
        options: dict[str, Any] = {**self._options, "max_new_tokens": limit}
        if any(idle) and options.get("cache") is not None:
            options["cache"] = reset(options["cache"], np.array(idle))
        if self._streamed:
            return stream(self._model, self._variables, prompts, **options)
        result = generate(self._model, self._variables, prompts, **options)
        return (column for column in to_host(result.tokens).T)

    def _read(
        self, columns: Iterable[Int[np.ndarray, " batch"]], limit: int
    ) -> Iterator[list[str]]:
        def runs(row: Row) -> bool:
            return self.limits[row.prompt] == limit and not row.ended and row.tokens < limit

        try:
            for column in columns:
                tokens = zip(self.rows, column.tolist(), strict=True)
                yield [row.add(token) if runs(row) else "" for row, token in tokens]
                if not any(map(runs, self.rows)):
                    return
        except FloatingPointError:
            raise _not_finite() from None


def _not_finite() -> FloatingPointError:
    return FloatingPointError(
        "The model's logits were not finite. Try `dtype='float32'`, and check that no processor "
        "rules out every token."
    )

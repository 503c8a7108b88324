"""Finds the starts that the prompts of a batch have in common, so that each is computed once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from flax_cached_attn.core.checks import is_key, is_traced, to_host
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.prefix.index import common_length

# Fewer tokens in common do not repay a pass of their own.
SHORTEST = 32


class Stems(NamedTuple):
    """A stem is the start of several prompts. Stems may have stems of their own.

    Attributes:
        sources: For each stem, a prompt that starts with it.
        numbers: Each prompt's stem, if its length is not 0.
        lengths: Of each prompt's stem. It leaves at least one token, which gives the logits.
    """

    sources: Int[np.ndarray, " stems"]
    numbers: Int[np.ndarray, " batch"]
    lengths: Int[np.ndarray, " batch"]

    @classmethod
    def of(cls, prompts: Prompts, row_kwargs: Any, least_saved: int) -> "Stems | None":
        """`None` unless they save so many tokens, and a quarter of all.

        Only prompts with equal `row_kwargs` have a stem in common.
        """
        least_saved = max(least_saved, int(prompts.lengths.sum()) // 4)
        if len(prompts) < 2 or prompts.longest <= SHORTEST:
            return None
        rows = [row[:-1] for row in prompts.rows()]
        # The tokens alone are looked at first, since the arguments may be large and on a device.
        stems = cls._among(rows, np.zeros(len(rows), int))
        if stems.saved >= least_saved and jax.tree.leaves(row_kwargs):
            stems = cls._among(rows, first_equal_rows(len(rows), row_kwargs))
        return stems if stems.saved >= least_saved else None

    @property
    def saved(self) -> int:
        return int(self.lengths.sum() - self.lengths[self.sources].sum())

    @classmethod
    def _among(cls, rows: Sequence[np.ndarray], kinds: Int[np.ndarray, " batch"]) -> "Stems":
        # In this order, the rows that start alike are neighbours.
        order = np.array(sorted(range(len(rows)), key=lambda i: (kinds[i], rows[i].tobytes())))
        neighbours = itertools.pairwise(order)
        common = np.array(
            [common_length(rows[a], rows[b]) * (kinds[a] == kinds[b]) for a, b in neighbours]
        )
        lengths, firsts = np.zeros((2, len(rows)), np.int32)
        runs = [(0, len(rows), 0)]
        while runs:
            start, stop, known = runs.pop()
            cuts = start + 1 + np.flatnonzero(common[start : stop - 1] < known + SHORTEST)
            for first, end in zip([start, *cuts], [*cuts, stop], strict=True):
                if end - first > 1:
                    length = int(common[first : end - 1].min())
                    lengths[order[first:end]], firsts[order[first:end]] = length, first
                    runs.append((first, end, length))
        has_one, numbers = np.flatnonzero(lengths), np.zeros(len(rows), np.int32)
        # A stem is known by its first row and its length.
        names = np.ravel_multi_index((firsts, lengths), (len(rows), lengths.max() + 1))
        _, places, numbers[has_one] = np.unique(
            names[has_one], return_index=True, return_inverse=True
        )
        return cls(has_one[places], numbers, lengths)


def first_equal_rows(rows: int, arrays: Any, *lists: Sequence[np.ndarray]) -> Int[np.ndarray, " n"]:
    """For each row, the first that is equal to it in this pytree of arrays and in these lists.

    If that cannot be seen, or the rows have random keys, it is the row itself.
    """
    leaves = jax.tree.leaves(arrays)
    if is_traced(leaves) or any(map(is_key, leaves)):
        return np.arange(rows)
    parts: list[Any] = [*lists, *map(to_host, leaves)]
    first = dict[tuple[bytes, ...], int]()
    keys = (tuple(part[row].tobytes() for part in parts) for row in range(rows))
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])

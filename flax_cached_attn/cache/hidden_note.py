"""How a row's `fault` records the tokens that a mask hid. `attention/hidden.py` has the rules."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache.entry import HIDDEN


class HiddenNote(NamedTuple):
    """A `fault` which says that a row holds tokens that a mask hid.

    Attributes:
        code: That fault, or 0. It packs whether the hidden tokens are just the row's first, and
            with that how many they are, or else the position of the first.
    """

    code: Int[Array, "*rows"]

    @classmethod
    def of(cls, number: Int[Array, "*rows"], is_leading: Any) -> "HiddenNote":
        return cls(HIDDEN - 2 * number - jnp.asarray(is_leading, jnp.int32))

    @classmethod
    def among(cls, fault: Int[Array, "*rows"]) -> "HiddenNote":
        return cls(jnp.where(fault <= HIDDEN, fault, 0))

    @property
    def exists(self) -> Bool[Array, "*rows"]:
        return self.code != 0

    @property
    def is_leading(self) -> Bool[Array, "*rows"]:
        return self.exists & ((HIDDEN - self.code) % 2 == 1)

    @property
    def leading(self) -> Int[Array, "*rows"]:
        """How many hidden tokens start the row, if it has no others; else 0."""
        return jnp.where(self.is_leading, (HIDDEN - self.code) // 2, 0)

    @property
    def first(self) -> Int[Array, "*rows"]:
        """The position of the first hidden token."""
        return jnp.where(self.is_leading, 0, (HIDDEN - self.code) // 2)

    def cut_to(self, lengths: Int[Array, "*rows"]) -> "HiddenNote":
        """For rows that keep only so many tokens."""
        shorter = HiddenNote.of(jnp.minimum(self.leading, lengths), True).code
        code = jnp.where(self.is_leading, shorter, self.code)
        return HiddenNote(jnp.where(lengths > self.first, code, 0))

"""The entry of rows that continue one prompt, as samples, beams and scored answers do."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.cache.entry import Linear
from flax_cached_attn.kernels.call import SharedPrompts, Stored
from flax_cached_attn.kernels.copies import after_prompts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Forked(Linear):
    """A linear cache whose rows continue shared prompts. Its own slots hold only what follows.

    Only generation holds one, and never moves a row away from its prompt. `resized` changes the
    number of its own slots.

    Attributes:
        prompts: Their keys and any values, `[*stack, prompts, kv_heads, slots, dim]`. Each is
            continued by the same number of adjacent rows.
        prompt_lengths: How many of a row's tokens are in its prompt.
    """

    prompts: tuple[Stored, ...]
    prompt_lengths: Int[Array, "*rows"]

    content_fields = (*Linear.content_fields, "prompts")

    @classmethod
    def of(cls, entry: Linear, copies: int, capacity: int) -> "Forked":
        """So many rows for each of this entry's, with `capacity` empty slots of their own."""
        axis = entry.index.ndim
        rows = entry.resized_slots(0).map_rows(lambda leaf: leaf.repeat(copies, axis - 1))
        return cls(
            **vars(rows.resized_slots(capacity)),
            prompts=jax.tree.map(lambda leaf: leaf.swapaxes(axis, axis + 1), entry.stored),
            prompt_lengths=rows.index,
        )

    def unshared(self, capacity: int) -> Linear:
        """An ordinary entry of this capacity, with a copy of its prompt in every row."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Linear)}
        both = zip(self.prompts, self.stored, strict=True)
        stored = [after_prompts(*pair, self.prompt_lengths) for pair in both]
        return Linear(**fields).with_stored(stored).resized(capacity)

    @property
    def limit(self) -> int:
        return self.prompts[0].data.shape[-2] + self.capacity

    @property
    def offsets(self) -> Int[Array, "*rows"]:
        return self.index - self.prompt_lengths

    @property
    def shared_prompts(self) -> SharedPrompts:
        return SharedPrompts(self.prompts[0], self.prompts[-1], self.prompt_lengths)

    def room(self) -> Int[Array, "*rows"]:
        return self.capacity - self.offsets

    def map_rows(self, function: Callable[..., Any], *others: Self) -> Self:
        own = [entry.replace(prompts=None) for entry in (self, *others)]
        return Linear.map_rows(own[0], function, *own[1:]).replace(prompts=self.prompts)

    def shortest(self) -> Int[Array, "*rows"]:
        return jnp.maximum(super().shortest(), self.prompt_lengths)

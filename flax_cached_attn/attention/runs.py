"""Which of a call's columns hold real tokens.

The kernels take rows that are padded on the right. So after `with_attention_mask` a layer moves
each row's real tokens to the left, and moves its outputs back.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Entry
from flax_cached_attn.core.checks import integers, per_row


class Run(NamedTuple):
    """Each row's real tokens, which are next to one another.

    Attributes:
        starts: The column of each row's first real token. `None` if all padding is on the right.
        time: The number of columns.
    """

    lengths: Int[Any, "*batch"]
    starts: Int[Any, "*batch"] | None
    time: int

    @classmethod
    def of(cls, entry: Entry | None, lengths: Any, shape: tuple[int, ...]) -> "Run":
        """From the call's `lengths`, else from what the cache was told, else every token."""
        batch, time = shape[:-1], shape[-1]
        if lengths is not None:
            lengths = per_row("lengths", integers("lengths", lengths), batch)
        return cls(*counters.real_run(entry, lengths, batch, time), time)

    @property
    def is_real(self) -> Bool[Array, "*batch time"]:
        return self.back(self.is_real_on_the_left)

    @property
    def is_real_on_the_left(self) -> Bool[Array, "*batch time"]:
        """`is_real`, once the rows have been moved."""
        return self._columns < jnp.asarray(self.lengths)[..., None]

    def to_left(self, tree: Any, axis: int | None = None) -> Any:
        """Rolls each row's real tokens to the start of an axis, by default that of time."""
        return tree if self.starts is None else self._rolled(tree, self.starts, axis)

    def back(self, tree: Any) -> Any:
        """The inverse of `to_left`."""
        return tree if self.starts is None else self._rolled(tree, -self.starts, None)

    @property
    def _columns(self) -> Int[Array, "*#batch time"]:
        return jnp.arange(self.time, dtype=jnp.int32).reshape((1,) * self.lengths.ndim + (-1,))

    def _rolled(self, tree: Any, shifts: Int[Any, "*batch"], axis: int | None) -> Any:
        rank = shifts.ndim
        sources = (self._columns + jnp.asarray(shifts)[..., None]) % self.time

        def roll(leaf: Array) -> Array:
            at = rank if axis is None else axis % leaf.ndim
            others = [other for other in range(rank, leaf.ndim) if other != at]
            return jnp.take_along_axis(leaf, jnp.expand_dims(sources, others), at, mode="clip")

        return jax.tree.map(roll, tree)

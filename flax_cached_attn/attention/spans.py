"""How far each query sees. Blocks and a prefix reach ahead; segments and chunks cut both ends."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from flax_cached_attn.attention import segments

PerToken = Int[Array, "*batch time"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Which of a call's tokens belong together.

    Attributes:
        prefix_lengths: How many of the first tokens of the call, or of a segment, see one another.
        hidden: How many of the tokens that a row already holds, from its first, no query sees.
    """

    prefix_lengths: Int[Array, "*batch"] | None = None
    block_ids: PerToken | None = None
    segment_ids: PerToken | None = None
    hidden: Int[Array, "*batch"] | None = None

    def spans(
        self, index: Int[Array, "*batch"], time: int, chunk_size: int | None
    ) -> tuple[PerToken | None, PerToken | None]:
        """The `ahead` and `behind` of a `Call`, for rows that held `index` tokens before it."""
        steps = jnp.broadcast_to(jnp.arange(time, dtype=jnp.int32), (*index.shape, time))
        reaches, ends, behind, positions = [], [], None, index[..., None] + steps
        if self.segment_ids is not None:
            steps = segments.positions(self.segment_ids)
            behind = positions = segments.positions(self.segment_ids, index)
            ends.append(_left_in_run(self.segment_ids))
        if chunk_size is not None:
            behind = positions % chunk_size
            ends.append(chunk_size - 1 - behind)
        if self.hidden is not None:
            after_hidden = positions - self.hidden[..., None]
            behind = after_hidden if behind is None else jnp.minimum(behind, after_hidden)
        if self.prefix_lengths is not None:
            reaches.append(jnp.maximum(jnp.asarray(self.prefix_lengths)[..., None] - 1 - steps, 0))
        if self.block_ids is not None:
            reaches.append(jnp.where(self.block_ids > 0, _left_in_run(self.block_ids), 0))
        if not self.see_ahead(time):
            return None, behind
        return functools.reduce(jnp.minimum, ends, functools.reduce(jnp.maximum, reaches)), behind

    def over(self, others: "Groups") -> "Groups":
        """With the fields of `others` where it has none."""
        return dataclasses.replace(others, **{k: v for k, v in vars(self).items() if v is not None})

    def see_ahead(self, time: int) -> bool:
        return time != 1 and not (self.prefix_lengths is None and self.block_ids is None)


def _left_in_run(ids: PerToken) -> PerToken:
    """How many tokens follow each before the id changes."""
    return segments.positions(ids[..., ::-1])[..., ::-1]

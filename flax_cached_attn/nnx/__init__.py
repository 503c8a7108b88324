"""The layers for Flax NNX. Each keeps its cache in `nnx.Cache` variables of its own."""

from flax_cached_attn.nnx.attention import CachedAttention
from flax_cached_attn.nnx.drop_in import MultiHeadAttention
from flax_cached_attn.nnx.positions import Positions
from flax_cached_attn.nnx.recurrent import Recurrent

__all__ = ["CachedAttention", "MultiHeadAttention", "Positions", "Recurrent"]

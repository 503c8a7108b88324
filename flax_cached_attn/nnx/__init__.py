"""The layers for Flax NNX. Each keeps its cache in `nnx.Cache` variables of its own."""

import flax
import jax

try:
    import flax.nnx
except AttributeError as error:
    raise ImportError(
        f"The `flax.nnx` of Flax {flax.__version__} does not work with JAX {jax.__version__}. "
        "Upgrade Flax: pip install --upgrade flax"
    ) from error

from flax_cached_attn.nnx.attention import CachedAttention
from flax_cached_attn.nnx.drop_in import MultiHeadAttention
from flax_cached_attn.nnx.positions import Positions
from flax_cached_attn.nnx.recurrent import Recurrent
from flax_cached_attn.nnx.structure import pin

__all__ = ["CachedAttention", "MultiHeadAttention", "Positions", "Recurrent", "pin"]

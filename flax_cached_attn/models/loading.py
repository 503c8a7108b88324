"""`load`: from a name or a folder to a model and its variables."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_cached_attn.core.quantized import Quantized
from flax_cached_attn.kernels import native
from flax_cached_attn.models import decoder
from flax_cached_attn.models.adapter import Adapter, open_model
from flax_cached_attn.models.checkpoint import Checkpoint
from flax_cached_attn.models.encoder_decoder import EncoderDecoder
from flax_cached_attn.models.source import Source
from flax_cached_attn.models.weights import Weight
from flax_cached_attn.quantization import check_format, is_large, quantized


def load(
    name_or_folder: str | os.PathLike[str] | None = None,
    dtype: Any = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    param_dtype: Any = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    cache_dtype: Any = None,
    backend: str = "auto",
    weights: str | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Loads a Hugging Face checkpoint as `(model, variables)`. No code in it is ever run.

    The model is a `Decoder` or, for T5, an `EncoderDecoder`.

    Args:
        name_or_folder: A hub name, or a folder with `config.json` and the weights. If it is a
            LoRA adapter, its base model is found and loaded with it.
        dtype: What to compute in. `None`: float32 on a CPU, and elsewhere the weights' own type.
        adapter: A hub name or a folder with a LoRA that PEFT saved. It is merged into the weights.
        param_dtype: The weights' type. `None`: `dtype` if that is given, or else `"auto"`, which is
            the type computed in, but leaves bfloat16 matrices as they are where that is faster.
        revision: A branch, tag or commit on the hub.
        mesh: Splits heads, the MLP and the vocabulary over the mesh's last axis, as far as they
            divide. Each device is sent only its share.
        cache_dtype: As for `CachedAttention`.
        backend: As for `CachedAttention`.
        weights: `"int8"` holds large matrices in 8 bits, as `quantize` does. `None`: exactly.

    Raises:
        CheckpointError: It cannot be found, is damaged, or has a setting that is not supported; or
            the adapter was made for another model.
    """
    opened = open_model(name_or_folder, adapter, revision)
    fields: dict[str, Any] = {"cache_dtype": cache_dtype, "backend": backend}
    return load_from(*opened, dtype, param_dtype=param_dtype, mesh=mesh, weights=weights, **fields)


def load_from(
    source: Source,
    adapter: Adapter | None,
    dtype: Any = None,
    *,
    param_dtype: Any = None,
    mesh: Mesh | None = None,
    weights: str | None = None,
    **fields: Any,
) -> tuple[Any, dict[str, Any]]:
    if weights is not None:
        check_format(weights)
    dtype = _float_type("dtype", dtype)
    if isinstance(param_dtype, str) and param_dtype == "auto":
        param_dtype = None
    else:
        param_dtype = dtype if param_dtype is None else _float_type("param_dtype", param_dtype)
    checkpoint = Checkpoint(source, adapter)
    is_decoder = isinstance(checkpoint.config, decoder.Config)

    on_cpu = jax.default_backend() == "cpu"
    if dtype is None:
        dtype = jnp.dtype(jnp.float32) if on_cpu else param_dtype
    if dtype is None:
        stored = checkpoint.stored_dtype()
        dtype = stored if stored.itemsize == 2 else jnp.dtype(jnp.float32)
    # XLA on a CPU would convert bfloat16 weights at every step; the native matmul reads them.
    reads_bfloat16 = on_cpu and mesh is None and native.is_allowed(fields.get("backend", "auto"))
    keeps_bfloat16 = reads_bfloat16 and param_dtype is None and dtype == jnp.float32
    params: dict[tuple[str, ...], Array | Quantized] = {}
    arena = _Arena()
    for weight in checkpoint.weights:
        array = weight.read(checkpoint.merged)
        held = dtype if param_dtype is None else param_dtype
        if weights is not None and array.ndim == 2 and is_large(array):
            params[weight.path] = _quantized(weight, array, held, mesh, arena)
            continue
        # The first T5 checkpoints hold bfloat16 numbers in float32 tensors.
        if (
            keeps_bfloat16
            and array.ndim == 2
            and (array.dtype == jnp.bfloat16 or (not is_decoder and _is_exact_in_bfloat16(array)))
        ):
            held = jnp.bfloat16
        params[weight.path] = _placed(weight, array, held, mesh, arena)
    module = decoder.Decoder if is_decoder else EncoderDecoder
    variables = {"params": traverse_util.unflatten_dict(params)}
    return module(checkpoint.config, dtype, **fields), variables


def _float_type(argument: str, dtype: Any) -> Any:
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise ValueError(f"`{argument}` must be a float type, got {dtype}.")
    return dtype


def _is_exact_in_bfloat16(array: np.ndarray) -> bool:
    """Whether it is float32, and the lower half of every number is zero."""
    if array.dtype != np.float32:
        return False
    return not np.bitwise_or.reduce(array.view(np.uint32), axis=None) & 0xFFFF


class _Arena:
    """Host memory that a CPU device can use as it is, with no further copy.

    It is aligned as XLA requires, and taken in blocks so large that NumPy asks the system for huge
    pages, on which the weights both load and stream faster.
    """

    _BLOCK, _ALIGNMENT = 64 << 20, 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def copy(self, array: np.ndarray, dtype: Any) -> np.ndarray:
        size = array.size * np.dtype(dtype).itemsize
        if len(self._free) < size + self._ALIGNMENT:
            self._free = np.empty(max(self._BLOCK, size + self._ALIGNMENT), np.uint8)
        start = -self._free.ctypes.data % self._ALIGNMENT
        space, self._free = np.split(self._free[start:], [size])
        target = space.view(dtype).reshape(array.shape)
        # In bands, so that a transposition stays within the processor's cache.
        for first in range(0, array.shape[-1], band := 64 if array.flags.fnc else array.size):
            target[..., first : first + band] = array[..., first : first + band]
        return target


def _quantized(
    weight: Weight, array: np.ndarray, dtype: Any, mesh: Mesh | None, arena: _Arena
) -> Quantized:
    """The codes and their scales, each split as the matrix would be."""
    found = quantized(array, "/".join(weight.path), dtype)
    return jax.tree.map(lambda x: _placed(weight, np.asarray(x), x.dtype, mesh, arena), found)


def _placed(
    weight: Weight, array: np.ndarray, dtype: Any, mesh: Mesh | None, arena: _Arena
) -> Array:
    if mesh is None:
        # Waiting keeps host copies from piling up behind a slower transfer.
        return jax.device_put(arena.copy(array, dtype)).block_until_ready()
    axis = mesh.axis_names[-1]
    split = None if weight.groups % mesh.shape[axis] else weight.split
    # Scales have axes of size 1, which are not split.
    spec = PartitionSpec(
        *(axis if i == split and n > 1 else None for i, n in enumerate(array.shape))
    )
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, spec), lambda index: arena.copy(array[index], dtype)
    )

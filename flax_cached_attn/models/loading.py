"""`load`: from a name or a folder to a model and its variables."""

import dataclasses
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
from flax_cached_attn.models.decoder import Decoder
from flax_cached_attn.models.encoder_decoder import EncoderDecoder
from flax_cached_attn.models.families import FAMILIES, t5
from flax_cached_attn.models.formats import read_config
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import Source
from flax_cached_attn.models.tensors import Tensors
from flax_cached_attn.models.weights import Parameter, parameters
from flax_cached_attn.quantization import check_format, is_large, quantized


def load(
    name_or_folder: str | os.PathLike[str],
    dtype: Any = None,
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    cache_dtype: Any = None,
    backend: str = "auto",
    weights: str | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Loads a Hugging Face checkpoint as `(model, variables)`. No code in it is ever run.

    The model is a `Decoder` or, for T5, an `EncoderDecoder`.

    Args:
        name_or_folder: A hub name, or a folder with `config.json` and the weights.
        dtype: What to compute in. `None`: float32 on a CPU, and elsewhere the weights' own type.
        revision: A branch, tag or commit on the hub.
        mesh: Splits heads, the MLP and the vocabulary over the mesh's last axis, as far as they
            divide. Each device is sent only its share.
        cache_dtype: As for `CachedAttention`.
        backend: As for `CachedAttention`.
        weights: `"int8"` holds large matrices in 8 bits, as `quantize` does. `None`: exactly.

    Raises:
        CheckpointError: It cannot be found, is damaged, or has a setting that is not supported.
    """
    source = Source(name_or_folder, revision)
    return load_from(
        source, dtype, mesh=mesh, cache_dtype=cache_dtype, backend=backend, weights=weights
    )


def load_from(
    source: Source,
    dtype: Any = None,
    *,
    mesh: Mesh | None = None,
    weights: str | None = None,
    **fields: Any,
) -> tuple[Any, dict[str, Any]]:
    if weights is not None:
        check_format(weights)
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise ValueError(f"`dtype` must be a float type, got {dtype}.")
    settings = Settings(read_config(source), source.name)
    model_type = settings.choice("model_type", None, [*FAMILIES, "t5"])
    settings.only("auto_map", None, "code from a checkpoint is never run")
    settings.only("quantization_config", None, "use the checkpoint that it was quantised from")
    settings.only("add_cross_attention", False)
    settings.only("is_causal", True)
    config: Any
    if model_type == "t5":
        config = t5.describe(settings)
        found = t5.parameters(Tensors(source), config)
    else:
        describe, names = FAMILIES[model_type]
        config = describe(settings)
        found = parameters(Tensors(source), names, config)

    on_cpu = jax.default_backend() == "cpu"
    # XLA on a CPU would convert bfloat16 weights at every step; the native product reads them.
    keeps_bfloat16 = on_cpu and mesh is None and native.is_allowed(fields.get("backend", "auto"))
    params: dict[tuple[str, ...], Array | Quantized] = {}
    arena = _Arena()
    for parameter in found:
        stored = parameter.array.dtype
        if dtype is None:
            dtype = jnp.dtype(jnp.float32) if on_cpu or stored.itemsize > 2 else stored
        # The first T5 checkpoints hold bfloat16 numbers in float32 tensors.
        if keeps_bfloat16 and model_type == "t5" and _is_exact_in_bfloat16(parameter.array):
            stored = jnp.dtype(jnp.bfloat16)
        kept = keeps_bfloat16 and (stored, dtype) == (jnp.bfloat16, jnp.float32)
        matrix = parameter.array.ndim == 2
        if weights is not None and matrix and is_large(parameter.array):
            params[parameter.path] = _quantized(parameter, dtype, mesh, arena)
        else:
            held = stored if kept and matrix else dtype
            params[parameter.path] = _placed(parameter, held, mesh, arena)
    config = dataclasses.replace(config, tied=("head",) not in params)
    module = EncoderDecoder if model_type == "t5" else Decoder
    return module(config, dtype, **fields), {"params": traverse_util.unflatten_dict(params)}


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


def _quantized(parameter: Parameter, dtype: Any, mesh: Mesh | None, arena: _Arena) -> Quantized:
    """The codes and their scales, each split as the matrix would be."""
    found = quantized(parameter.array, "/".join(parameter.path), dtype)

    def place(part: Array) -> Array:
        is_split = parameter.split is not None and part.shape[parameter.split] > 1
        share = parameter._replace(
            array=np.asarray(part), split=parameter.split if is_split else None
        )
        return _placed(share, part.dtype, mesh, arena)

    return jax.tree.map(place, found)


def _placed(parameter: Parameter, dtype: Any, mesh: Mesh | None, arena: _Arena) -> Array:
    array = parameter.array
    if mesh is None:
        # Waiting keeps host copies from piling up behind a slower transfer.
        return jax.device_put(arena.copy(array, dtype)).block_until_ready()
    axis = mesh.axis_names[-1]
    split = None if parameter.parts % mesh.shape[axis] else parameter.split
    spec = PartitionSpec(*(axis if i == split else None for i in range(array.ndim)))
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, spec), lambda index: arena.copy(array[index], dtype)
    )

"""Saves a cache as a safetensors file. `docs/cache.md` gives the format."""

import functools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from flax_cached_attn.cache import storage
from flax_cached_attn.cache.atomic_write import replacing
from flax_cached_attn.cache.entry import Cache, Counter, Entry, Keys, Linear, Ring
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import Stored

_FORMAT = "flax_cached_attn.cache"
_VERSION = 2
# safetensors' own NumPy reader knows no float8.
_DTYPES = {
    "F64": np.dtype("float64"),
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "I32": np.dtype("int32"),
    "I8": np.dtype("int8"),
    # Only recurrent state has these.
    "C64": np.dtype("complex64"),
    "I64": np.dtype("int64"),
    "I16": np.dtype("int16"),
    "U64": np.dtype("uint64"),
    "U32": np.dtype("uint32"),
    "U16": np.dtype("uint16"),
    "U8": np.dtype("uint8"),
    "BOOL": np.dtype("bool"),
}


def save_cache(path: str | os.PathLike[str], cache: Cache) -> None:
    """Writes a cache to `path`. If it fails or is killed, a file already there stays whole."""
    if is_traced(cache):
        raise TypeError("`save_cache` writes a file; call it outside `jit`.")
    layers = entries(cache).values()
    if any(entry.has_pending_mask for entry in layers):
        raise CacheError("A file keeps no mask. Save the cache before `with_attention_mask`.")
    flat = dict(_flattened(cache))
    named = {"/".join(map(_escape, names)): leaf for names, leaf in flat.items()}
    for name, leaf in named.items():
        if leaf.dtype not in _DTYPES.values():
            raise CacheError(f"Cannot save '{name}': safetensors has no {leaf.dtype}.")
    # safetensors takes an array's memory as it lies.
    arrays = {name: np.asarray(to_host(leaf), order="C") for name, leaf in named.items()}
    fits_version_1 = all(isinstance(name, str) for names in flat for name in names) and all(
        isinstance(x, Linear | Ring | Counter) and not x.tracked and len(x.stored) != 1
        for x in layers
    )

    # The checksum follows the order in which safetensors lays the arrays out.
    _, checksums = _metadata_and_checksums(safetensors.numpy.save(arrays))
    metadata = {"format": _FORMAT, "version": "1" if fits_version_1 else "2", **checksums}
    try:
        with replacing(path) as new:
            new.write_bytes(safetensors.numpy.save(arrays, metadata))
    except OSError as error:
        raise OSError(error.errno, f"Cannot save the cache: {error.strerror}", str(path)) from error


def load_cache(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Reads a cache that `save_cache` wrote, in this release or an earlier one.

    It is a nested dict of arrays, which both linen's `apply` and `nnx.update` accept.

    Raises:
        CacheError: The file is cut short, damaged, not a cache or from a newer release.
    """
    try:
        cache = _nested(_verified_tensors(Path(path).read_bytes()))
        entries(cache)
    except CacheError as error:
        raise CacheError(f"Cannot load '{path}': {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CacheError(f"Cannot load '{path}': its header is damaged ({error!r:.200}).") from None
    return map_entries(_with_finite_values, cache)


def _with_finite_values(path: str, entry: Entry) -> Entry:
    """The first release stored values that are not finite as they were. Kernels expect none."""
    if not isinstance(entry, Keys) or entry.value is None:
        return entry
    if np.isfinite(to_host(entry.value.data)).all():
        return entry
    key, value = storage.with_finite_values(entry.key.data, entry.value.data)
    return entry.replace(key=Stored(key), value=Stored(value))


def _verified_tensors(content: bytes) -> list[tuple[str, Any]]:
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise CacheError(
            f"it is cut short, damaged or not a safetensors file ({error!s:.200}). Save it again."
        ) from None
    metadata, checksums = _metadata_and_checksums(content)
    if metadata.get("format") != _FORMAT:
        raise CacheError("it is a safetensors file, but not one that `save_cache` wrote.")
    if int(metadata["version"]) > _VERSION:
        raise CacheError(
            f"it has format version {metadata['version']}, and this release reads up to "
            f"{_VERSION}. Upgrade flax_cached_attn."
        )
    # The first release wrote no checksum of the header.
    unchecked = int(metadata["version"]) == 1 and metadata.get("header_crc32") is None
    if not unchecked and metadata["header_crc32"] != checksums["header_crc32"]:
        raise CacheError("its header does not match its checksum. Save it again.")
    if metadata["crc32"] != checksums["crc32"]:
        raise CacheError("its contents do not match their checksum. Save it again.")
    return tensors


def _metadata_and_checksums(content: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """What a valid safetensors file says of itself, and the checksums of what it holds."""
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:header_end])
    metadata = header.pop("__metadata__", None) or {}
    described = [[name, item["dtype"], item["shape"]] for name, item in sorted(header.items())]
    return metadata, {
        "crc32": str(zlib.crc32(memoryview(content)[header_end:])),
        "header_crc32": str(zlib.crc32(json.dumps(described, separators=(",", ":")).encode())),
    }


def _flattened(node: Cache, names: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for name, child in node.items():
        if isinstance(child, Mapping):
            yield from _flattened(child, (*names, name))
        else:
            yield (*names, name), jax.tree.leaves(child)[0]  # the array in a Variable


def _nested(tensors: list[tuple[str, Any]]) -> dict[Any, Any]:
    cache: dict[Any, Any] = {}
    for path, tensor in sorted(tensors):
        dtype = _DTYPES[tensor["dtype"]]
        leaf = jnp.asarray(np.frombuffer(tensor.pop("data"), dtype).reshape(tensor["shape"]))
        if leaf.dtype != dtype:
            raise CacheError(f"'{path}' is {dtype}, which needs `jax_enable_x64`.")
        *parents, name = map(_unescape, path.split("/"))
        node = functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, cache)
        if node.setdefault(name, leaf) is not leaf:
            raise ValueError("two tensors have one name")
    return cache


def _escape(name: str | int) -> str:
    if isinstance(name, str):
        return name.replace("%", "%25").replace("/", "%2F")
    if isinstance(name, int):  # a place in an NNX list
        return f"%#{name:d}"
    raise CacheError(f"Cannot save a cache with the key {name!r}: keys must be strings or ints.")


def _unescape(name: str) -> str | int:
    return int(name[2:]) if name.startswith("%#") else name.replace("%2F", "/").replace("%25", "%")

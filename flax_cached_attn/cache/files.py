"""Saves a cache as a safetensors file. `docs/cache.md` gives the format.

The container is eight bytes of length, a JSON header and raw arrays, and is handled here so that
saving a cache needs no more than the core dependencies.
"""

import functools
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.cache import storage
from flax_cached_attn.cache.atomic_write import replacing
from flax_cached_attn.cache.entry import Cache, Counter, Entry, Keys, Linear, Ring
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.errors import CacheError
from flax_cached_attn.kernels.call import Stored

_FORMAT = "flax_cached_attn.cache"
_VERSION = 2
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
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
    flat = dict(_flattened(cache))
    named = {"/".join(map(_escape, names)): leaf for names, leaf in flat.items()}
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    for name, leaf in named.items():
        if leaf.dtype not in codes:
            raise CacheError(f"Cannot save '{name}': safetensors has no {leaf.dtype}.")
    # Wide types first, which keeps every array aligned.
    ordered = sorted(named, key=lambda name: (-named[name].dtype.itemsize, name.split("/")))
    arrays = {name: to_host(named[name]) for name in ordered}
    fits_version_1 = all(isinstance(name, str) for names in flat for name in names) and all(
        isinstance(entry, Linear | Ring | Counter) and entry.prefix is None for entry in layers
    )

    header: dict[str, Any] = {}
    offset = checksum = 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": span}
        checksum = zlib.crc32(_bytes(array), checksum)
    header["__metadata__"] = {
        "format": _FORMAT,
        "version": "1" if fits_version_1 else "2",
        "crc32": str(checksum),
        "header_crc32": _header_checksum(header),
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    try:
        with replacing(path) as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for array in arrays.values():
                file.write(_bytes(array))
    except OSError as error:
        raise OSError(error.errno, f"Cannot save the cache: {error.strerror}", str(path)) from error


def load_cache(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Reads a cache that `save_cache` wrote, in this release or an earlier one.

    It is a nested dict of arrays, which both linen's `apply` and `nnx.update` accept.

    Raises:
        CacheError: The file is cut short, damaged, not a cache or from a newer release.
    """
    with open(path, "rb") as file:
        try:
            cache = _read(file, os.fstat(file.fileno()).st_size)
            entries(cache)
        except CacheError as error:
            raise CacheError(f"Cannot load '{path}': {error}") from None
        except (
            AttributeError,
            OverflowError,
            RecursionError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise CacheError(
                f"Cannot load '{path}': its header is damaged ({error!r:.200})."
            ) from None
    return map_entries(_with_finite_values, cache)


def _with_finite_values(path: str, entry: Entry) -> Entry:
    """The first release stored values that are not finite as they were. Kernels expect none."""
    if not isinstance(entry, Keys) or np.isfinite(to_host(entry.value.data)).all():
        return entry
    key, value = storage.with_finite_values(entry.key.data, entry.value.data)
    return entry.replace(key=Stored(key), value=Stored(value))


def _read(file: BinaryIO, size: int) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if size > 8 and file.read(1) != b"{":
        raise CacheError("it is not a safetensors file, so `save_cache` did not write it.")
    if size < 9 or 8 + length > size:
        raise CacheError(f"it is cut short, at {size} bytes. Save it again.")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"{length} bytes long")
    header = json.loads(b"{" + file.read(max(length - 1, 0)))
    metadata = header.pop("__metadata__", None) or {}
    if metadata.get("format") != _FORMAT:
        raise CacheError("it is a safetensors file, but not one that `save_cache` wrote.")
    if int(metadata["version"]) > _VERSION:
        raise CacheError(
            f"it has format version {metadata['version']}, and this release reads up to "
            f"{_VERSION}. Upgrade flax_cached_attn."
        )
    # The first release wrote no checksum of the header.
    unchecked = int(metadata["version"]) == 1 and metadata.get("header_crc32") is None
    if not unchecked and metadata["header_crc32"] != _header_checksum(header):
        raise CacheError("its header does not match its checksum. Save it again.")
    tensors = sorted(header.items(), key=lambda pair: pair[1]["data_offsets"])
    expected = 8 + length + _data_size(tensors)
    if size != expected:
        problem = "it is cut short" if size < expected else "it is too long"
        raise CacheError(f"{problem}, at {size} bytes of {expected}. Save it again.")

    flat, checksum = [], 0
    for name, item in tensors:
        dtype = _DTYPES[item["dtype"]]
        data = file.read(math.prod(item["shape"]) * dtype.itemsize)
        checksum = zlib.crc32(data, checksum)
        leaf = jnp.asarray(np.frombuffer(data, dtype).reshape(item["shape"]))
        if leaf.dtype != dtype:
            raise CacheError(f"'{name}' is {dtype}, which needs `jax_enable_x64`.")
        flat.append((list(map(_unescape, name.split("/"))), leaf))
    if checksum != int(metadata["crc32"]):
        raise CacheError("its contents do not match their checksum. Save it again.")
    return _nested(flat)


def _flattened(node: Cache, names: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for name, child in node.items():
        if isinstance(child, Mapping):
            yield from _flattened(child, (*names, name))
        else:
            yield (*names, name), jax.tree.leaves(child)[0]  # the array in a Variable


def _nested(flat: list[tuple[list[Any], Any]]) -> dict[Any, Any]:
    cache: dict[Any, Any] = {}
    for (*parents, name), leaf in flat:
        node = functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, cache)
        if node.setdefault(name, leaf) is not leaf:
            raise ValueError("two tensors have one name")
    return cache


def _data_size(tensors: list[tuple[str, Any]]) -> int:
    """The bytes after the header, once the tensors are seen to lie one after another in them."""
    end = 0
    for name, item in tensors:
        if not all(type(size) is int and size >= 0 for size in item["shape"]):
            raise ValueError(f"the shape of '{name}'")
        span = [end, end := end + math.prod(item["shape"]) * _DTYPES[item["dtype"]].itemsize]
        if item["data_offsets"] != span:
            raise ValueError(f"the offsets of '{name}'")
    return end


def _header_checksum(tensors: dict[str, Any]) -> str:
    described = [[name, item["dtype"], item["shape"]] for name, item in sorted(tensors.items())]
    return str(zlib.crc32(json.dumps(described, separators=(",", ":")).encode()))


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _escape(name: str | int) -> str:
    if isinstance(name, str):
        return name.replace("%", "%25").replace("/", "%2F")
    if isinstance(name, int):  # a place in an NNX list
        return f"%#{name:d}"
    raise CacheError(f"Cannot save a cache with the key {name!r}: keys must be strings or ints.")


def _unescape(name: str) -> str | int:
    return int(name[2:]) if name.startswith("%#") else name.replace("%2F", "/").replace("%25", "%")

"""Reads a checkpoint's tensors one at a time, from safetensors or from torch's files."""

import importlib.util
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import Source

_PREFIXES = re.compile(r"^((base_model|model|language_model|transformer)\.)+")


class Tensors:
    """The tensors by name, less any prefix such as `model.`.

    Args:
        source: The checkpoint.
        chosen: The checkpoint's file of tensors, or the index of its shards.
    """

    def __init__(self, source: Source, chosen: str) -> None:
        self.source = source
        self._places: dict[str, tuple[str, str]] = {}
        self._unpickled: dict[tuple[str, str], Any] = {}
        self._index: dict[str, str] = {}
        for file in self._shards(chosen) if chosen.endswith(".json") else [chosen]:
            is_safe = ".safetensors" in chosen
            for name in self._list_safetensors(file) if is_safe else self._unpickle(file):
                short = _PREFIXES.sub("", name)
                # A shard may keep an old copy of a tensor that the index places in another.
                if short not in self._places or self._index.get(name, file) == file:
                    self._places[short] = (file, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored_name(self, name: str) -> str:
        return self._places[name][1]

    def read(self, name: str) -> np.ndarray:
        file, stored_name = place = self._places[name]
        try:
            if place in self._unpickled:
                return _from_torch(self._unpickled[place])
            # Opened anew each time, so that the pages already read do not stay mapped.
            with self._open(file) as opened:
                return opened.get_tensor(stored_name)
        except (AttributeError, TypeError, safetensors.SafetensorError):  # a type that NumPy lacks
            raise self._quantized(name) from None

    def read_floats(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """A tensor that must hold floats, and have this shape if one is given."""
        array, (file, stored_name) = self.read(name), self._places[name]
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.itemsize == 1:
            raise self._quantized(name)
        if shape is not None and array.shape != shape:
            raise CheckpointError(
                f"'{stored_name}' in {file} has shape {array.shape}; the config implies {shape}."
            )
        return array

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """`read_floats`, for the last time."""
        array = self.read_floats(name, shape)
        self._unpickled.pop(self._places[name], None)
        return array

    def _shards(self, index: str) -> list[str]:
        places = self.source.json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
            raise CheckpointError(f"{index} of '{self.source.name}' has no valid `weight_map`.")
        self._index = places
        return sorted(set(places.values()))

    def _open(self, file: str) -> Any:
        try:
            return safetensors.safe_open(self.source.path(file), framework="numpy")
        except safetensors.SafetensorError as error:
            raise self._damaged(file, error) from None

    def _list_safetensors(self, file: str) -> list[str]:
        with self._open(file) as opened:
            return list(opened.keys())

    def _unpickle(self, file: str) -> list[str]:
        if importlib.util.find_spec("torch") is None:
            raise CheckpointError(
                f"'{self.source.name}' has its weights only in torch's format ({file}). Run "
                "`pip install torch` to read it, or convert it to safetensors."
            )
        torch, path = importlib.import_module("torch"), self.source.path(file)
        if torch.__version__ < "2.6":  # earlier weights-only loaders can be made to run code
            raise CheckpointError(f"Reading {file} safely needs torch 2.6 or later. Upgrade it.")
        try:
            mapped = zipfile.is_zipfile(path)  # torch's older format cannot be
            content = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=mapped))
        except Exception as error:  # a damaged pickle can raise anything
            raise self._damaged(file, "it is not a whole file of plain tensors") from error
        tensors = {name: x for name, x in content.items() if isinstance(x, torch.Tensor)}
        self._unpickled |= {(file, name): tensor for name, tensor in tensors.items()}
        return list(tensors)

    def _damaged(self, file: str, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{file} of '{self.source.name}' is cut short or damaged ({cause}). Download it again."
        )

    def _quantized(self, name: str) -> CheckpointError:
        file, stored_name = self._places[name]
        return CheckpointError(f"'{stored_name}' in {file} is quantised, which is not supported.")


def _from_torch(tensor: Any) -> np.ndarray:
    if str(tensor.dtype) == "torch.bfloat16":
        as_bits = tensor.detach().view(importlib.import_module("torch").int16)
        return as_bits.numpy().view(jnp.bfloat16)
    return tensor.detach().numpy()

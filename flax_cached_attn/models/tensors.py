"""Reads a checkpoint's tensors one at a time, from safetensors or from torch's files."""

import importlib.util
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.formats import adapter_refusal
from flax_cached_attn.models.source import Source

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_SAFETENSORS_FLOATS = ("F64", "F32", "F16", "BF16")
_PREFIXES = re.compile(r"^((model|language_model|transformer)\.)+")


class Tensors:
    """The tensors by name, less any prefix such as `model.`. Each can be taken once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._places: dict[str, tuple[str, str]] = {}
        self._unpickled: dict[tuple[str, str], Any] = {}
        self._index: dict[str, str] = {}
        safe = self._files("model.safetensors")
        if not (files := safe or self._files("pytorch_model.bin")):
            source.require_known("model.safetensors")
            raise CheckpointError(
                f"'{source.name}' has no weights: neither model.safetensors nor pytorch_model.bin."
            )
        for file in files:
            for name in self._list_safetensors(file) if safe else self._unpickle(file):
                if ".lora_" in name:
                    raise adapter_refusal(source, f"the tensor '{name}' in {file}")
                short = _PREFIXES.sub("", name)
                # A shard may keep an old copy of a tensor that the index places in another.
                if short not in self._places or self._index.get(name, file) == file:
                    self._places[short] = (file, name)

    def remaining(self) -> list[str]:
        return list(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._places:
            raise CheckpointError(
                f"'{self._source.name}' has no tensor '{name}', which its config calls for."
            )
        file, stored_name = self._places.pop(name)
        if (file, stored_name) in self._unpickled:
            array = _from_torch(self._unpickled.pop((file, stored_name)))
        else:
            # Opened anew each time, so that the pages already read do not stay mapped.
            with self._open(file) as opened:
                is_float = opened.get_slice(stored_name).get_dtype() in _SAFETENSORS_FLOATS
                array = opened.get_tensor(stored_name) if is_float else None
        if array is None:
            raise CheckpointError(
                f"'{stored_name}' in {file} is quantised, which is not supported."
            )
        if array.shape != shape:
            raise CheckpointError(
                f"'{stored_name}' in {file} has shape {array.shape}; the config implies {shape}."
            )
        return array

    def _files(self, stem: str) -> list[str]:
        if self._source.has(stem):
            return [stem]
        if not self._source.has(index := f"{stem}.index.json"):
            return []
        places = self._source.json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
            raise CheckpointError(f"{index} of '{self._source.name}' has no valid `weight_map`.")
        self._index = places
        return sorted(set(places.values()))

    def _open(self, file: str) -> Any:
        safetensors = require("safetensors")
        try:
            return safetensors.safe_open(self._source.path(file), framework="numpy")
        except safetensors.SafetensorError as error:
            raise self._damaged(file, error) from None

    def _list_safetensors(self, file: str) -> list[str]:
        with self._open(file) as opened:
            return list(opened.keys())

    def _unpickle(self, file: str) -> list[str]:
        if importlib.util.find_spec("torch") is None:
            raise CheckpointError(
                f"'{self._source.name}' has its weights only in torch's format ({file}). Run "
                "`pip install torch` to read it, or convert it to safetensors."
            )
        torch, path = importlib.import_module("torch"), self._source.path(file)
        if torch.__version__ < "2.6":  # earlier weights-only loaders can be made to run code
            raise CheckpointError(f"Reading {file} safely needs torch 2.6 or later. Upgrade it.")
        try:
            content = dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged pickle can raise anything
            raise self._damaged(file, "it is not a whole file of plain tensors") from error
        tensors = {name: x for name, x in content.items() if isinstance(x, torch.Tensor)}
        self._unpickled |= {(file, name): tensor for name, tensor in tensors.items()}
        return list(tensors)

    def _damaged(self, file: str, cause: object) -> CheckpointError:
        return CheckpointError(
            f"{file} of '{self._source.name}' is cut short or damaged ({cause}). Download it again."
        )


def _from_torch(tensor: Any) -> np.ndarray | None:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype == "bfloat16":
        as_bits = tensor.detach().view(importlib.import_module("torch").int16)
        return as_bits.numpy().view(jnp.bfloat16)
    return tensor.detach().numpy() if dtype in _FLOATS else None

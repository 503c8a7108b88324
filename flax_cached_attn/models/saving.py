"""`save`: from a bundled model's variables to a folder that transformers opens."""

import functools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from flax_cached_attn.cache.atomic_write import filling, replacing
from flax_cached_attn.core.checks import to_host
from flax_cached_attn.core.quantized import is_quantized
from flax_cached_attn.models.checkpoint import Checkpoint
from flax_cached_attn.models.formats import NAMED_WEIGHTS, TEMPLATE_FILE, template_files
from flax_cached_attn.models.source import CONFIG, Source

_SHARD_BYTES = 1 << 30
_FLOATS = ("float64", "float32", "float16", "bfloat16")
# Without one of these that `like` has, the saved model would give other text.
_DECISIVE_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
_OTHER_FILES = (
    "added_tokens.json",
    "chat_template.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
)
_TABLE_OF_AN_ADAPTER = (
    "If an adapter from PEFT added tokens or a head, save the model with its `merge_and_unload`."
)


def save(
    folder: str | os.PathLike[str],
    variables: Mapping[str, Any],
    *,
    like: str | os.PathLike[str],
    revision: str | None = None,
) -> None:
    """Writes a checkpoint that transformers and `load` open. A failure leaves none of it.

    Args:
        folder: One that does not exist yet, or is empty.
        variables: Of the shapes that `load(like)` gives. Each is saved in its own type.
        like: A hub name or a folder. It gives the config, the tokenizer, and any tensors that
            `load` leaves out, such as those of a vision tower.
        revision: Of `like`, as for `load`.

    Raises:
        FileExistsError: `folder` is not empty.
        ValueError: The variables do not fit `like`, or are quantised.
        CheckpointError: `like` cannot be read.
    """
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"'{folder}' is a file. Name a new or empty folder.")
    if folder.exists() and (entry := next(folder.iterdir(), None)):
        raise FileExistsError(f"'{folder}' holds '{entry.name}'. Name a new or empty folder.")
    source = Source(like, revision)
    templates = template_files(source).values()
    source.require_known(*_DECISIVE_FILES, *dict.fromkeys([TEMPLATE_FILE, *templates]))
    checkpoint = Checkpoint(source)
    params = _checked_params(variables, checkpoint)

    # Transformers rounds all weights to the type that the config names.
    dtype = functools.reduce(jnp.promote_types, {array.dtype for array in params.values()}).name
    config = {**checkpoint.settings.values, "dtype": dtype}
    config.pop(NAMED_WEIGHTS, None)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with filling(folder, last=CONFIG) if folder.exists() else replacing(folder) as new:
        new.mkdir()
        _write_json(new / CONFIG, _with_dtype(config, dtype))
        for file in filter(source.has, [*_DECISIVE_FILES, *templates, *_OTHER_FILES]):
            (new / file).parent.mkdir(exist_ok=True)
            if file.endswith(".model"):
                shutil.copyfile(source.path(file), new / file)
            else:  # transformers reads only plain UTF-8
                (new / file).write_bytes(source.text(file).encode())
        _write_shards(new, _tensors(params, checkpoint))


def _checked_params(variables: Any, checkpoint: Checkpoint) -> dict[tuple[str, ...], Any]:
    if not isinstance(variables, Mapping) or not isinstance(variables.get("params"), Mapping):
        raise ValueError('`variables` must be as `load` returns them: `{"params": params}`.')
    params = traverse_util.flatten_dict(dict(variables["params"]))
    shapes = {weight.path: weight.shape for weight in checkpoint.weights}
    for path in shapes | params:
        name, array = "/".join(map(str, path)), params.get(path)
        if path in params and not (
            is_quantized(array) or isinstance(array, jax.Array | np.ndarray)
        ):
            raise ValueError(
                f"'{name}' is {array!r:.40} in the variables, which is not an array. Give every "
                "weight as a JAX or NumPy array; if you trained only some, merge in the rest first."
            )
        if path in params and (is_quantized(array) or str(array.dtype) not in _FLOATS):
            raise ValueError(
                f"'{name}' is quantised, or no array of floats. Save the variables from before "
                '`quantize`, or those of a `load` without `weights="int8"`.'
            )
        found, wanted = getattr(array, "shape", "absent"), shapes.get(path, "absent")
        if found != wanted:
            is_table = path in (("embedding",), ("head",))
            remedy = (
                _TABLE_OF_AN_ADAPTER if is_table else "Merge any adapters into the weights first."
            )
            raise ValueError(
                f"'{name}' is {found} in the variables, and {wanted} in "
                f"'{checkpoint.settings.owner}'. `like` must be the checkpoint that they were "
                f"loaded from. {remedy}"
            )
    return params


def _with_dtype(config: Any, dtype: str) -> Any:
    """The config, with this type wherever it or a section of it names one."""
    if not isinstance(config, dict):
        return config
    return {
        name: dtype if name in ("dtype", "torch_dtype") else _with_dtype(value, dtype)
        for name, value in config.items()
    }


def _tensors(
    params: dict[tuple[str, ...], Any], checkpoint: Checkpoint
) -> Iterator[tuple[str, np.ndarray]]:
    like = checkpoint.tensors
    for weight in checkpoint.weights:
        # An array keeps what it sends to the host, so a copy is sent in its place.
        for name, tensor in weight.stored(to_host(params[weight.path].copy()), like).items():
            yield like.stored_name(name), tensor
    for name in checkpoint.others:
        yield like.stored_name(name), like.read(name)


def _write_shards(folder: Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    files: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}
    sizes = [0]

    def write(file: str) -> None:
        try:
            safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save the weights: {error}") from None
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors makes private files
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > _SHARD_BYTES:
            write(f"model-{len(sizes):05}.safetensors")
            sizes.append(0)
        shard[name] = np.asarray(tensor, order="C")  # safetensors takes its memory as it lies
        sizes[-1] += tensor.nbytes
    write(f"model-{len(sizes):05}.safetensors" if files else "model.safetensors")
    if len(sizes) > 1:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": files}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

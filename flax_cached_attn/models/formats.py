"""Knows a checkpoint's files, and refuses by name the kinds of checkpoint that are not read."""

from typing import Any

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import ADAPTER_CONFIG, CONFIG, Source

# The setting by which a config names its file of weights, or their index.
NAMED_WEIGHTS = "transformers_weights"
TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATE_FOLDER = "additional_chat_templates"
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = [
    file + index
    for file in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "TensorFlow's format",
    ".msgpack": "Flax's format",
    "consolidated.00.pth": "its authors' own layout",
    "consolidated.safetensors": "its authors' own layout",
}


def read_config(source: Source, adapter: Source | None = None) -> dict[str, Any]:
    """The content of `config.json`, once the checkpoint is known to be a whole model.

    It may lie beside an adapter only if that is the `adapter` which is to be merged into it.
    """
    if (file := adapter_file(source)) and not (adapter and source.is_same_as(adapter)):
        raise _adapter_refusal(source, file)
    config = source.json(CONFIG, optional=True)
    if not (config and has_weights(source)):
        _refuse_other_formats(source)
    return config or source.json(CONFIG)


def adapter_file(source: Source) -> str | None:
    """One of the files of a PEFT adapter, if the source has any."""
    return next((x for x in _ADAPTER_FILES if x in source.files() or source.has(x)), None)


def has_weights(source: Source) -> bool:
    """Whether it has those of a whole model, in a format that is read."""
    is_named = source.json(CONFIG, optional=True).get(NAMED_WEIGHTS)
    return bool(is_named) or any(map(source.has, _WEIGHTS))


def weights_file(source: Source, settings: Settings) -> str:
    """The file of weights, or the index of their shards, that transformers would read."""
    if (named := settings.values.get(NAMED_WEIGHTS)) is not None:
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise settings.refusal(NAMED_WEIGHTS, "it must name a safetensors file or index")
        return named
    if found := next(filter(source.has, _WEIGHTS), None):
        return found
    source.require_known("model.safetensors")
    raise CheckpointError(
        f"'{source.name}' has no weights: neither model.safetensors nor pytorch_model.bin."
    )


def template_files(source: Source) -> dict[str, str]:
    """The files of the checkpoint's chat templates, by the templates' names."""
    files = {"default": TEMPLATE_FILE} if source.has(TEMPLATE_FILE) else {}
    # This one is also asked for by name, in case the hub has not given its list.
    tools = ["tool_use.jinja"] if source.has(f"{_TEMPLATE_FOLDER}/tool_use.jinja") else []
    for file in [*source.files(_TEMPLATE_FOLDER), *tools]:
        if file.endswith(".jinja"):
            files[file.removesuffix(".jinja")] = f"{_TEMPLATE_FOLDER}/{file}"
    return files


def _adapter_refusal(source: Source, file: str) -> CheckpointError:
    if not has_weights(source):
        return CheckpointError(
            f"'{source.name}' is a LoRA or other PEFT adapter ({file}), but a whole model is "
            "needed here. Name the model that the adapter was trained on."
        )
    return CheckpointError(
        f"'{source.name}' holds a LoRA or other PEFT adapter ({file}) beside a model's weights, "
        "which may or may not include it already. To merge it into them, give the same name as "
        "`adapter` too. To use the weights as they are, load a folder that holds only those."
    )


def _refuse_other_formats(source: Source) -> None:
    """Raises if a checkpoint that cannot be read has weights in a format that we recognise."""
    for file in source.files():
        for ending, name in _OTHER_FORMATS.items():
            if file.lower().endswith(ending):
                raise CheckpointError(
                    f"'{source.name}' has weights in {name} ({file}), which is not supported. "
                    "Use a release of the model with config.json and model.safetensors."
                )

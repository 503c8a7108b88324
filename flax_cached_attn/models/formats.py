"""Knows a checkpoint's files, and refuses by name the kinds of checkpoint that are not read."""

from typing import Any

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import CONFIG, Source

# The setting by which a config names its file of weights, or their index.
NAMED_WEIGHTS = "transformers_weights"
TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATE_FOLDER = "additional_chat_templates"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
WEIGHTS = [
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


def read_config(source: Source) -> dict[str, Any]:
    """The content of `config.json`, once the checkpoint is known to be a whole model."""
    for file in _ADAPTER_FILES:
        if file in source.files() or source.has(file):
            raise adapter_refusal(source, file)
    config = source.json(CONFIG, optional=True)
    if not (config and (config.get(NAMED_WEIGHTS) or any(map(source.has, WEIGHTS)))):
        _refuse_other_formats(source)
    return config or source.json(CONFIG)


def template_files(source: Source) -> dict[str, str]:
    """The files of the checkpoint's chat templates, by the templates' names."""
    files = {"default": TEMPLATE_FILE} if source.has(TEMPLATE_FILE) else {}
    # This one is also asked for by name, in case the hub has not given its list.
    tools = ["tool_use.jinja"] if source.has(f"{_TEMPLATE_FOLDER}/tool_use.jinja") else []
    for file in [*source.files(_TEMPLATE_FOLDER), *tools]:
        if file.endswith(".jinja"):
            files[file.removesuffix(".jinja")] = f"{_TEMPLATE_FOLDER}/{file}"
    return files


def adapter_refusal(source: Source, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"'{source.name}' holds a LoRA or other PEFT adapter ({evidence}), and adapters are not "
        "applied. Merge it into its base model with peft's `merge_and_unload` and load the result. "
        "To run weights without the adapter, load a folder that holds only those."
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

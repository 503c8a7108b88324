"""Copies of the tiny checkpoints that transformers made, changed as people's differ."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

CHECKPOINTS = Path(__file__).parent.parent / "data/checkpoints"
TOKENS = np.array([[(7 * i * i + 3 * i) % 23 for i in range(12)]])
ABSENT = object()

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# Changes to the config of "qwen3-yarn". `data/rope.npz` holds transformers' logits for each.
ROPE_SETTINGS = {
    name: {"rope_parameters": _YARN | {"rope_theta": 50.0} | settings}
    for name, settings in {
        "plain": {},
        "mscale alone": {"mscale": 2.0},
        "both mscales": {"mscale": 2.0, "mscale_all_dim": 0.5},
        "attention_factor wins": {"mscale": 2.0, "mscale_all_dim": 0.5, "attention_factor": 0.8},
        "not truncated": {"truncate": False},
        "not truncated, betas": {"truncate": False, "beta_fast": 2, "beta_slow": 0.25},
        "truncate is null": {"truncate": None},
        "attn_factor": {"attn_factor": 0.87, "finetuned": True},
    }.items()
}


def tensors_of(name):
    return safetensors.numpy.load_file(CHECKPOINTS / name / "model.safetensors")


def logits_of(name):
    return np.load(CHECKPOINTS / name / "logits.npy")


def with_vocabulary(name, folder, size, **settings):
    """A copy whose tables repeat their rows until they have `size` of them."""
    tensors = {
        key: np.resize(tensor, (size, tensor.shape[1])) if len(tensor) == 23 else tensor
        for key, tensor in tensors_of(name).items()
    }
    return copy(name, folder, tensors, vocab_size=size, **settings)


def copy(name, folder, tensors=None, **settings):
    """With other `tensors` (none if empty), and settings changed or `ABSENT`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((CHECKPOINTS / name / "config.json").read_text()) | settings
    config = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if tensors := tensors_of(name) if tensors is None else tensors:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def write_adapter(folder, edit=None, **settings):
    """A LoRA for "llama", as PEFT saves it. Returns what it adds to each of the base's tensors."""
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["v_proj", "up_proj"]}
    tensors, changes, draw = {}, {}, np.random.default_rng(0)
    for name, weight in tensors_of("llama").items():
        if name.split(".")[-2] in config["target_modules"]:
            up = 0.2 * draw.standard_normal((len(weight), 2), np.float32)
            down = 0.2 * draw.standard_normal((2, weight.shape[1]), np.float32)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            changes[name] = 3 * up @ down
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings, indent=1))
    tensors = edit(tensors) if edit else tensors
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return changes

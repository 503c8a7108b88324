"""Copies of the tiny checkpoints that transformers made, changed as people's differ."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

CHECKPOINTS = Path(__file__).parent.parent / "data/checkpoints"
TOKENS = np.array([[(7 * i * i + 3 * i) % 23 for i in range(12)]])
ABSENT = object()


def tensors_of(name):
    return safetensors.numpy.load_file(CHECKPOINTS / name / "model.safetensors")


def logits_of(name):
    return np.load(CHECKPOINTS / name / "logits.npy")


def copy(name, folder, tensors=None, **settings):
    """With other `tensors` (none if empty), and settings changed or `ABSENT`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((CHECKPOINTS / name / "config.json").read_text()) | settings
    config = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if tensors := tensors_of(name) if tensors is None else tensors:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder

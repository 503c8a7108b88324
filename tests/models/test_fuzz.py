"""A damaged checkpoint gives a `CheckpointError` or its true content, and never anything else.

The format has no checksum, so a changed byte of a tensor's data cannot be noticed. The damage here
is to what describes the data: headers, lengths, the index of shards and the configs.
"""

import collections
import json
import random

import jax
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from tests.models.folders import copy, tensors_of
from tests.text import tokenizer_kinds

ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf")]
ODD_VALUES += [
    "",
    "x",
    "\0",
    "F16",
    "I32",
    "../x",
    "x" * 5000,
    [],
    [0],
    [[]],
    [2**63, 2],
    {},
    {"": {}},
]


def damaged_bytes(rng, data, described):
    """A flipped bit, a changed byte, or a lost or added stretch, within the first bytes."""
    at, other = rng.randrange(described), rng.randrange(len(data))
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(3)]) + data[at + 1 :],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[at + rng.randrange(1, 9) :],
            data[:other],
            data + rng.randbytes(rng.randrange(1, 9)),
        ]
    )


def damaged_json(rng, value):
    """A copy with one value, at any depth, removed or replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del changed[key]
    else:
        changed[key] = damaged_json(rng, value[key])
    return changed


def damaged_safetensors(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.7:
        return damaged_bytes(rng, data, end)
    header = json.dumps(damaged_json(rng, json.loads(data[8:end]))).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def sharded(folder, name):
    tensors = tensors_of(name)
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    copy(name, folder, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in sorted(set(places.values())):
        shard = {key: tensor for key, tensor in tensors.items() if places[key] == file}
        safetensors.numpy.save_file(shard, folder / file)
    return folder


def outcomes(files, damage, attempt, rounds):
    """How often `attempt` was refused and how often it passed, with one file damaged each time."""
    rng, seen = random.Random(0), collections.Counter()
    for _ in range(rounds):
        original = (file := rng.choice(files)).read_bytes()
        file.write_bytes(damage(rng, file, original))
        try:
            attempt()
            seen["loaded"] += 1
        except fca.CheckpointError:
            seen["refused"] += 1
        file.write_bytes(original)
    return seen


def damaged_file(rng, file, data):
    if file.suffix == ".safetensors":
        return damaged_safetensors(rng, data)
    if file.suffix != ".json" or rng.random() < 0.3:
        return damaged_bytes(rng, data, len(data))
    return json.dumps(damaged_json(rng, json.loads(data))).encode()


@pytest.mark.parametrize(("name", "shards"), [("gpt2", False), ("qwen3-yarn", True)])
def test_damaged_weights(tmp_path, name, shards):
    folder = sharded(tmp_path, name) if shards else copy(name, tmp_path)
    true_model, true_variables = fca.models.load(folder)

    def attempt():
        model, variables = fca.models.load(folder)
        assert model == true_model
        jax.tree.map(np.testing.assert_array_equal, variables, true_variables)

    seen = outcomes(sorted(folder.glob("model*")), damaged_file, attempt, rounds=400)
    assert seen["refused"] > 300 and seen["loaded"]


@pytest.mark.parametrize(
    "name", ["gemma3-multimodal", "gpt2", "opt", "llama3", "qwen2", "qwen3-yarn"]
)
def test_a_damaged_config(tmp_path, name):
    """Another valid value makes another model, so only the kind of error can be checked."""
    config = copy(name, tmp_path) / "config.json"
    seen = outcomes([config], damaged_file, lambda: fca.models.load(tmp_path), rounds=60)
    assert seen["refused"] and seen["loaded"]


@pytest.mark.filterwarnings("ignore:The tokenizer files")
@pytest.mark.parametrize("kind", ["Llama", "plain, Qwen"])
def test_damaged_tokenizer_files(tmp_path, kind):
    tokenizer_kinds.write(kind, tmp_path, chat_template="{{ messages[0].content }}")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    files = sorted(
        {*tmp_path.iterdir()} - {tmp_path / "config.json", tmp_path / "model.safetensors"}
    )

    def attempt():
        model = fca.TextModel.load(tmp_path)
        model.decode(model.encode("the user <s>"))

    seen = outcomes(files, damaged_file, attempt, rounds=100)
    assert seen["refused"] and seen["loaded"]


def test_json_that_is_nested_too_deeply(tmp_path):
    (tmp_path / "config.json").write_text("[" * 1_000_000)
    with pytest.raises(fca.CheckpointError, match="not valid JSON"):
        fca.models.load(tmp_path)

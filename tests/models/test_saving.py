"""Weights that are loaded, changed and saved, and the types that they are loaded in."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from flax_cached_attn.models import saving
from tests.models.folders import CHECKPOINTS, TOKENS, copy, logits_of, tensors_of
from tests.toys import close, noise

T5 = CHECKPOINTS.parent / "t5"
FOLDERS = [CHECKPOINTS / name for name in sorted(os.listdir(CHECKPOINTS))] + [
    T5 / "gated",
    T5 / "relu",
]
every_family = pytest.mark.parametrize("like", FOLDERS, ids=lambda folder: folder.name)


def changed(variables):
    return jax.tree.map(lambda x: x + 0.05 * noise(*x.shape, seed=x.size), variables)


def tensors_in(folder):
    files = map(safetensors.numpy.load_file, folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


@every_family
def test_unchanged_weights_are_saved_exactly_and_changed_ones_load_again(like, tmp_path):
    _, variables = fca.models.load(like, jnp.float32)
    fca.models.save(tmp_path / "same", variables, like=like)
    saved, original = tensors_in(tmp_path / "same"), tensors_in(like)
    assert saved.keys() == original.keys()
    for name, tensor in original.items():
        np.testing.assert_array_equal(saved[name], tensor.astype(saved[name].dtype))
    fca.models.save(tmp_path / "new", changed(variables), like=like)
    loaded = fca.models.load(tmp_path / "new", jnp.float32)[1]
    jax.tree.map(np.testing.assert_array_equal, loaded, changed(variables))


@pytest.mark.slow
@every_family
def test_transformers_gives_the_same_logits_for_what_was_saved(like, tmp_path, monkeypatch):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    monkeypatch.setattr(saving, "_SHARD_BYTES", 4000)
    model, variables = fca.models.load(like, jnp.float32)
    fca.models.save(tmp_path, variables := changed(variables), like=like)
    tokens, arguments, kind = torch.tensor(TOKENS), {}, transformers.AutoModelForCausalLM
    if like.parent == T5:
        kind, arguments = transformers.AutoModelForSeq2SeqLM, {"decoder_input_ids": tokens}
        ours = model.apply(variables, TOKENS, **model.prepare(variables, TOKENS.tolist())[1])
    else:
        ours = model.apply(variables, TOKENS)
    with torch.no_grad():
        theirs = kind.from_pretrained(tmp_path, attn_implementation="eager")(tokens, **arguments)
    close(ours, theirs.logits.numpy(), 1e-4)


def test_no_shard_is_larger_than_the_limit_or_its_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SHARD_BYTES", 2000)
    fca.models.save(tmp_path, fca.models.load(CHECKPOINTS / "llama")[1], like=CHECKPOINTS / "llama")
    shards = [safetensors.numpy.load_file(file) for file in tmp_path.glob("*.safetensors")]
    assert len(shards) > 2
    assert all(len(x) == 1 or sum(t.nbytes for t in x.values()) <= 2000 for x in shards)
    close(
        fca.models.load(tmp_path)[0].apply(fca.models.load(tmp_path)[1], TOKENS), logits_of("llama")
    )


def test_what_cannot_be_saved_harms_nothing(tmp_path, monkeypatch):
    like, (_, variables) = CHECKPOINTS / "llama", fca.models.load(CHECKPOINTS / "llama")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        fca.models.save(tmp_path, variables, like=like)
    with pytest.raises(ValueError, match="`like` must be the checkpoint"):
        fca.models.save(tmp_path / "new", variables, like=CHECKPOINTS / "gpt2")
    codes = fca.quantize({"w": noise(128, 128)}, "int8")["w"]
    with pytest.raises(ValueError, match="quantised"):
        fca.models.save(
            tmp_path / "new", {"params": variables["params"] | {"embedding": codes}}, like=like
        )

    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        fca.models.save(tmp_path / "new", variables, like=like)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_folder_that_exists_stays_the_same_folder(tmp_path, monkeypatch):
    like, (_, variables) = CHECKPOINTS / "llama", fca.models.load(CHECKPOINTS / "llama")
    monkeypatch.chdir(tmp_path)
    rename, arrived = os.rename, []

    def fails_at_the_config(old, new):
        arrived.append(new.name)
        if new.name == "config.json":
            raise OSError("Input/output error")
        rename(old, new)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "rename", fails_at_the_config)
        fca.models.save(".", variables, like=like)
    assert arrived[:2] == ["model.safetensors", "config.json"] and os.listdir() == []
    fca.models.save(".", variables, like=like)
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]
    jax.tree.map(np.testing.assert_array_equal, fca.models.load(".")[1], variables)


def test_a_file_that_appears_during_a_save_is_not_overwritten(tmp_path, monkeypatch):
    like, (_, variables) = CHECKPOINTS / "llama", fca.models.load(CHECKPOINTS / "llama")
    monkeypatch.setattr(saving, "_write_shards", lambda *_: (tmp_path / "config.json").touch())
    with pytest.raises(FileExistsError, match=r"config\.json"):
        fca.models.save(tmp_path, variables, like=like)
    assert [file.read_text() for file in tmp_path.iterdir()] == [""]


@pytest.mark.parametrize("leaf", [None, [1.0], 1.0, jax.ShapeDtypeStruct((2,), jnp.float32)])
def test_a_leaf_that_is_no_array_is_named(leaf, tmp_path):
    like, (_, variables) = CHECKPOINTS / "llama", fca.models.load(CHECKPOINTS / "llama")
    for name in ("embedding", 3):
        with pytest.raises(ValueError, match=f"'{name}' is .* not an array"):
            fca.models.save(tmp_path, {"params": variables["params"] | {name: leaf}}, like=like)


@pytest.mark.parametrize(
    ("options", "computed", "held"),
    [
        ({"dtype": "float32"}, "float32", "float32"),
        ({"dtype": "bfloat16"}, "bfloat16", "bfloat16"),
        ({"dtype": "bfloat16", "param_dtype": "float32"}, "bfloat16", "float32"),
        ({"dtype": "float32", "param_dtype": "bfloat16"}, "float32", "bfloat16"),
    ],
)
def test_the_weights_of_a_bfloat16_checkpoint_have_the_type_asked_for(
    options, computed, held, tmp_path
):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tensors_of("llama").items()}
    model, variables = fca.models.load(copy("llama", tmp_path, tensors), **options)
    assert model.dtype == computed and {x.dtype.name for x in jax.tree.leaves(variables)} == {held}


def test_a_config_may_name_its_weights(tmp_path):
    zeros = {name: 0 * x for name, x in tensors_of("llama").items()}
    copy("llama", tmp_path, zeros, transformers_weights="tuned.safetensors")
    shutil.copy(CHECKPOINTS / "llama/model.safetensors", tmp_path / "tuned.safetensors")
    model, variables = fca.models.load(tmp_path)
    close(model.apply(variables, TOKENS), logits_of("llama"))
    fca.models.save(tmp_path / "saved", variables, like=tmp_path)
    assert "transformers_weights" not in json.loads((tmp_path / "saved/config.json").read_text())


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_packed_sequences_are_each_as_alone(name):
    model, variables = fca.models.load(CHECKPOINTS / name)
    packed, segments = (
        np.hstack([TOKENS[:, :3], TOKENS[:, :7], TOKENS[:, :2]]),
        [[1] * 3 + [2] * 7 + [1] * 2],
    )
    logits = jax.jit(model.apply)(variables, packed, segment_ids=np.array(segments))
    close(logits, np.hstack([logits_of(name)[:, :n] for n in (3, 7, 2)]))

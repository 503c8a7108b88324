import importlib.util
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from flax_cached_attn.kernels import native
from tests.models.folders import (
    ABSENT,
    CHECKPOINTS,
    ROPE_SETTINGS,
    TOKENS,
    copy,
    logits_of,
    tensors_of,
)
from tests.toys import close, feed, rows

LLAMA3 = json.loads((CHECKPOINTS / "llama3/config.json").read_text())["rope_parameters"]
EMBEDDING = "model.embed_tokens.weight"


def matches(folder, name):
    model, variables = fca.models.load(folder, jnp.float32)
    cache = fca.init_cache(model, variables, TOKENS, max_length=12)
    first, cache = feed(model, variables, cache, TOKENS[:, :6])
    second, _ = feed(model, variables, cache, TOKENS[:, 6:])
    close(np.concatenate([first, second], 1), logits_of(name))
    return model, variables


@pytest.mark.parametrize("name", sorted(os.listdir(CHECKPOINTS)))
def test_every_family_matches_transformers(name):
    model, variables = matches(CHECKPOINTS / name, name)
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)["params"]
    assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, variables["params"])


def test_a_plain_apply_needs_no_cache():
    model, variables = fca.models.load(CHECKPOINTS / "gpt2")
    close(jax.jit(model.apply)(variables, TOKENS), logits_of("gpt2"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rope_parameters": ABSENT, "rope_theta": 30, "dtype": ABSENT, "head_dim": None}),
        ("llama", {"dtype": ABSENT, "torch_dtype": "bfloat16", "rope_scaling": None}),
        (
            "llama3",
            {
                "rope_parameters": ABSENT,
                "rope_theta": 50,
                "rope_scaling": LLAMA3 | {"rope_theta": None},
            },
        ),
        (
            "llama-biased",
            {"rope_parameters": ABSENT, "rope_scaling": {"type": "linear", "factor": 3}},
        ),
        ("qwen2", {"layer_types": ABSENT}),
        ("gpt2", {"tie_word_embeddings": ABSENT, "n_inner": ABSENT}),
    ],
)
def test_configs_of_transformers_4(tmp_path, name, settings):
    matches(copy(name, tmp_path, **settings), name)


@pytest.mark.parametrize("name", ROPE_SETTINGS)
def test_yarn_settings_match_transformers(tmp_path, name):
    model, variables = fca.models.load(copy("qwen3-yarn", tmp_path, **ROPE_SETTINGS[name]))
    with np.load(CHECKPOINTS.parent / "rope.npz") as expected:
        close(jax.jit(model.apply)(variables, TOKENS), expected[name])


@pytest.mark.parametrize(("own", "base"), [({}, 1e6), ({"rope_theta": 5e5}, 5e5)])
def test_added_rope_scaling_keeps_the_base(tmp_path, own, base):
    settings = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": {"type": "yarn", "factor": 4.0} | own,
    }
    model, _ = fca.models.load(copy("qwen2", tmp_path, **settings))
    scaling = fca.YarnScaling(factor=4, original_length=64)
    assert model.config.rope == fca.Rotary(base, scaling=scaling)


def test_the_index_says_which_shard_holds_a_tensor(tmp_path):
    tensors, folder = tensors_of("llama"), copy("llama", tmp_path, {})
    stale = {EMBEDDING: np.zeros_like(tensors[EMBEDDING])}
    safetensors.numpy.save_file({EMBEDDING: tensors[EMBEDDING]}, folder / "a.safetensors")
    safetensors.numpy.save_file(tensors | stale, folder / "b.safetensors")
    places = dict.fromkeys(tensors, "b.safetensors") | {EMBEDDING: "a.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    close(fca.models.load(folder)[1]["params"]["embedding"], tensors[EMBEDDING], 0)


@pytest.mark.parametrize("load", [fca.models.load, fca.TextModel.load])
@pytest.mark.parametrize(
    ("base", "file", "message"),
    [
        ("whole", "adapter_config.json", r"LoRA .*adapter_config\.json.*as `adapter` too"),
        ("whole", "adapter_model.safetensors", r"LoRA .*adapter_model\.safetensors"),
        ("none", "adapter_config.json", "`peft_type` is missing"),
        ("none", "model-Q4_K_M.gguf", r"GGUF \(model-Q4_K_M\.gguf\)"),
        ("config", "model-Q4_K_M.gguf", r"GGUF \(model-Q4_K_M\.gguf\)"),
        ("config", "flax_model.msgpack", r"flax_model\.msgpack"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused_by_name(tmp_path, load, base, file, message):
    if base != "none":
        copy("llama", tmp_path, None if base == "whole" else {})
    (tmp_path / file).write_text("{}")
    with pytest.raises(fca.CheckpointError, match=message):
        load(tmp_path)


def test_an_adapter_among_the_weights_and_a_gguf_file_beside_them(tmp_path):
    (copy("llama", tmp_path) / "model.gguf").touch()
    assert fca.models.load(tmp_path)[0].config.layers == 2
    with pytest.raises(fca.CheckpointError, match="is a GGUF file"):
        fca.models.load(tmp_path / "model.gguf")
    adapter = {"base_model.model.lm_head.lora_A.weight": np.ones((2, 16), np.float32)}
    with pytest.raises(fca.CheckpointError, match=r"LoRA .*lm_head\.lora_A"):
        fca.models.load(copy("llama", tmp_path, tensors_of("llama") | adapter))


@pytest.mark.slow
def test_use_cache_changes_nothing(tmp_path):
    pair = matches(copy("opt", tmp_path, use_cache=False), "opt")
    out = fca.generate(*pair, TOKENS[:, :11], 5, draft=fca.Draft(*pair))
    assert rows(out)[0][0] == logits_of("opt")[0, 10].argmax() and out.accepted[0] == 3


def test_a_config_saved_by_windows_in_an_unusual_folder(tmp_path):
    folder = copy("llama", tmp_path / "mes modèles" / "été 1")
    text = (folder / "config.json").read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "config.json").write_bytes(text.encode(encoding))
        matches(str(folder), "llama")


def test_a_tied_checkpoint_may_store_either_table(tmp_path):
    tensors = tensors_of("llama")
    table = tensors.pop(EMBEDDING)
    for stored in (["lm_head.weight"], ["lm_head.weight", EMBEDDING]):
        model, _ = matches(copy("llama", tmp_path, tensors | dict.fromkeys(stored, table)), "llama")
        assert model.config.tied
    with pytest.raises(fca.CheckpointError, match=r"no tensor 'embed_tokens\.weight'"):
        fca.models.load(copy("llama", tmp_path, tensors))


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt"])
def test_names_without_their_prefix(tmp_path, name):
    tensors = {key.split(".", 1)[1]: value for key, value in tensors_of(name).items()}
    matches(copy(name, tmp_path, tensors), name)


def test_bfloat16_shards(tmp_path):
    tensors = {key: value.astype(jnp.bfloat16) for key, value in tensors_of("llama").items()}
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    folder = copy("llama", tmp_path, {})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in set(places.values()):
        safetensors.numpy.save_file(
            {k: v for k, v in tensors.items() if places[k] == file}, folder / file
        )
    _, variables = matches(folder, "llama")
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {jnp.dtype("float32")}
    _, variables = fca.models.load(folder)
    stays = native.status().automatic and jax.default_backend() == "cpu"
    assert variables["params"]["embedding"].dtype == (
        jnp.bfloat16 if stays or jax.default_backend() != "cpu" else jnp.float32
    )
    model, variables = fca.models.load(folder, jnp.bfloat16)
    close(jax.jit(model.apply)(variables, TOKENS), logits_of("llama"), 0.15)

    shard = folder / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(fca.CheckpointError, match=r"model-1\.safetensors .* cut short"):
        fca.models.load(folder)
    shard.unlink()
    with pytest.raises(fca.CheckpointError, match=r"has no model-1\.safetensors"):
        fca.models.load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "`rope_type` is 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "mscale": 2}}, "`mscale` is 2"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}, "rope_scaling": LLAMA3}, "`partial_"),
        ({"rope_parameters": {"full_attention": {}}, "rope_scaling": LLAMA3}, "`full_attention`"),
        ({"rope_parameters": LLAMA3 | {"high_freq_factor": 0.5}}, "`high_freq_factor` is 0.5"),
        ({"rms_norm_eps": float("inf")}, "`rms_norm_eps` is inf"),
        ({"num_hidden_layers": 10**9}, "at most 10,000 layers"),
        ({"hidden_act": "mish"}, "`hidden_act` is 'mish'"),
        ({"model_type": "bart"}, "`model_type` is 'bart'"),
        ({"model_type": ABSENT}, "`model_type` is missing"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "never run"),
        ({"num_key_value_heads": 3}, "must divide 4"),
        ({"hidden_size": "16"}, "whole number"),
        ({"intermediate_size": 13}, r"up_proj\.weight.* implies \(13, 16\)"),
        ({"num_hidden_layers": 1}, r"'layers\.1\..* no use for"),
        ({"attention_bias": True}, r"no tensor .*q_proj\.bias"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(fca.CheckpointError, match=message):
        fca.models.load(copy("llama", tmp_path, **settings))


@pytest.mark.skipif(importlib.util.find_spec("torch") is not None, reason="torch is installed")
def test_torchs_format_without_torch(tmp_path):
    (copy("opt", tmp_path, {}) / "pytorch_model.bin").touch()
    with pytest.raises(fca.CheckpointError, match="pip install torch"):
        fca.models.load(tmp_path)


def test_torchs_format(tmp_path):
    torch = pytest.importorskip("torch")
    path = copy("opt", tmp_path, {}) / "pytorch_model.bin"
    for dtype in (torch.float32, torch.bfloat16):
        torch.save({k: torch.tensor(v, dtype=dtype) for k, v in tensors_of("opt").items()}, path)
        matches(tmp_path, "opt")

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Code()}, path)
    with pytest.raises(fca.CheckpointError, match="plain tensors"):
        fca.models.load(tmp_path)
    assert not (tmp_path / "ran").exists()

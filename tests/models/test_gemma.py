"""Gemma's configs as they are published. `test_loading.py` compares the tiny ones as saved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.models.families import gemma
from flax_cached_attn.models.settings import Settings
from tests.models.folders import ABSENT, CHECKPOINTS, TOKENS, copy, logits_of, tensors_of
from tests.toys import close


def same_model(folder, name):
    (model, variables), (expected, weights) = map(fca.models.load, (folder, CHECKPOINTS / name))
    assert model == expected
    jax.tree.map(np.testing.assert_array_equal, variables, weights)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma2", {"hidden_act": "gelu", "hidden_activation": None}),
        (
            "gemma3",
            {
                "sliding_window_pattern": 2,
                "rope_theta": 200,
                "rope_local_base_freq": 20,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
    ],
)
def test_configs_of_transformers_4(tmp_path, name, settings):
    absent = dict.fromkeys(("layer_types", "rope_parameters", "tie_word_embeddings"), ABSENT)
    same_model(copy(name, tmp_path, **absent, **settings), name)


def test_a_multimodal_config_states_only_what_differs_from_the_defaults():
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = gemma.describe_multimodal_3(Settings({"text_config": text}, "4B"))
    sizes = config.vocabulary, config.positions, config.heads, config.kv_heads, config.head_dim
    assert sizes == (262_208, 131_072, 8, 4, 256) and config.tied and config.scales[0] == 1 / 16
    assert config.windows[:7] == (1024,) * 5 + (None, 1024)
    assert config.ropes[4:6] == (fca.Rotary(10_000), fca.Rotary(1_000_000, scaling=8))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_either_name_for_the_text_model_of_a_multimodal_checkpoint(tmp_path, prefix):
    name = "gemma3-multimodal"
    tensors = {
        prefix + key.split("model.")[-1] if "language_model" in key else key: tensor
        for key, tensor in tensors_of(name).items()
    }
    same_model(copy(name, tmp_path, tensors), name)


def test_null_turns_a_cap_off_and_absence_does_not(tmp_path):
    caps = {"attn_logit_softcapping": None, "final_logit_softcapping": ABSENT}
    config = fca.models.load(copy("gemma2", tmp_path, **caps))[0].config
    assert (config.attention_softcap, config.logits_softcap) == (None, 30)


def test_bfloat16():
    model, variables = fca.models.load(CHECKPOINTS / "gemma2", jnp.bfloat16)
    logits = jax.jit(model.apply)(variables, TOKENS)
    assert logits.dtype == jnp.bfloat16
    close(logits, logits_of("gemma2"), 0.1)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "hidden_activation", "mish"),
        ("gemma2", "final_logit_softcapping", 0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "layer_types", ["full_attention", "linear_attention"]),
        ("gemma3", "sliding_window_pattern", 0),
        ("gemma3-multimodal", "text_config", "gemma3_text"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, name, setting, value):
    with pytest.raises(fca.CheckpointError, match=f"`{setting}` is"):
        fca.models.load(copy(name, tmp_path, **{setting: value}))

"""Adapters that PEFT saved give the logits that PEFT computes with them unmerged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flax_cached_attn as fca
from tests.models.folders import CHECKPOINTS, TOKENS
from tests.toys import close

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore:The following"),
]


def trained(base, folder, vocabulary=None, saving=None, **config):
    """PEFT's model with random values in all that it trains. The adapter is saved in `folder`."""
    torch.manual_seed(0)
    kind = "AutoModelForSeq2SeqLM" if "t5" in base.parts else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model.eval()


def agrees(name, folder, **config):
    base = CHECKPOINTS / name
    theirs = trained(base, folder, **config)
    with torch.no_grad():
        expected = theirs(input_ids=torch.tensor(TOKENS)).logits.numpy()
    model, variables = fca.models.load(base, adapter=folder)
    close(model.apply(variables, TOKENS), expected, 2e-4)
    without = np.load(base / "logits.npy")
    assert abs(expected[..., :23].reshape(without.shape) - without).max() > 0.01
    return model


@pytest.mark.parametrize("name", sorted(folder.name for folder in CHECKPOINTS.iterdir()))
def test_every_projection_of_every_family(name, tmp_path):
    agrees(name, tmp_path, target_modules="all-linear")


LLAMAS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The modules that can have a LoRA, the embedding, and a norm.
MODULES = {
    "llama": (LLAMAS, "embed_tokens", "input_layernorm"),
    "qwen2": (LLAMAS, "embed_tokens", "norm"),
    "gemma2": (LLAMAS, "embed_tokens", "post_attention_layernorm"),
    "gpt2": (["c_attn", "attn.c_proj", "c_fc", "mlp.c_proj", "wpe"], "wte", "ln_f"),
}


@pytest.mark.parametrize("name", MODULES)
@settings(max_examples=25)
@given(data=st.data())
def test_any_settings(name, tmp_path_factory, data):
    projections, embedding, norm = MODULES[name]
    targets = data.draw(st.lists(st.sampled_from(projections), min_size=1, unique=True))
    whole = data.draw(st.lists(st.just(norm), max_size=1))
    for table in (embedding, "lm_head"):
        data.draw(st.sampled_from([[], targets, whole])).append(table)
    patterns = st.sampled_from([*targets, r"1\..*", r"^model\.layers\.0\..*", "proj"])
    agrees(
        name,
        tmp_path_factory.mktemp("adapter"),
        target_modules=targets,
        modules_to_save=whole or None,
        # PEFT sorts the patterns as it saves them, and the first that matches counts.
        rank_pattern=dict(sorted(data.draw(st.dictionaries(patterns, st.integers(1, 6))).items())),
        alpha_pattern=dict(sorted(data.draw(st.dictionaries(patterns, st.integers(2, 9))).items())),
        use_rslora=data.draw(st.booleans()),
        bias=data.draw(st.sampled_from(["none", "all", "lora_only"])),
    )


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_added_tokens(name, config, tmp_path):
    assert agrees(name, tmp_path, vocabulary=30, **config).config.vocabulary == 30


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["embed_tokens"], "vocabulary": 30},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"layers_to_transform": [1]},
        {"exclude_modules": ["layers.0.self_attn.q_proj"]},
        {"target_modules": r".*\.1\.mlp\..*_proj"},
        {"init_lora_weights": "gaussian", "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"saving": {"safe_serialization": False}},
    ],
)
def test_other_settings_on_a_tied_model(config, tmp_path):
    agrees("gemma2", tmp_path, **{"target_modules": ["q_proj"]} | config)


@pytest.mark.parametrize("name", ["relu", "gated"])
def test_t5(name, tmp_path):
    base = CHECKPOINTS.parent / "t5" / name
    theirs = trained(base, tmp_path, target_modules=["q", "v", "o", "wo", "lm_head"])
    with torch.no_grad():
        ids = {"input_ids": torch.tensor(TOKENS), "decoder_input_ids": torch.tensor(TOKENS[:, :5])}
        expected = theirs(**ids).logits.numpy()
    model, variables = fca.models.load(tmp_path)
    source = model.prepare(variables, TOKENS.tolist())[1]
    close(model.apply(variables, TOKENS[:, :5], **source), expected, 2e-4)

    trained(base, tmp_path, target_modules=["q", "shared"])
    with pytest.raises(fca.CheckpointError, match=r"'shared\.weight'.*several modules"):
        fca.models.load(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"lora_bias": True},
        {"trainable_token_indices": [1]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"task_type": "FEATURE_EXTRACTION"},
    ],
    ids=lambda config: next(iter(config)),
)
def test_other_kinds_of_lora_are_refused_by_their_setting(config, tmp_path):
    trained(CHECKPOINTS / "qwen2", tmp_path, target_modules=["q_proj"], **config)
    with pytest.raises(fca.CheckpointError, match=f"`{next(iter(config))}` is "):
        fca.models.load(tmp_path)

"""Loading with a LoRA. `tests/peers/test_peft.py` compares every setting with PEFT itself."""

import json

import jax
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.models.folders import CHECKPOINTS, copy, tensors_of, write_adapter
from tests.text import tokenizer_kinds
from tests.toys import close

BASE = CHECKPOINTS / "llama"
MODULE = "base_model.model.model.layers.1.mlp.up_proj"


def same_weights(first, second, tolerance=1e-6):
    jax.tree.map(lambda x, y: close(x, y, tolerance), first[1], second[1])


def merged_by_hand(folder, changes, dtype=np.float32):
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors_of("llama").items()}
    return copy("llama", folder, tensors | {k: tensors[k] + changes[k] for k in changes})


def test_every_way_to_name_an_adapter(tmp_path):
    adapter = tmp_path / "adapter"
    changes = write_adapter(adapter, base_model_name_or_path=str(BASE))
    expected = fca.models.load(merged_by_hand(tmp_path / "merged", changes))
    same_weights(fca.models.load(BASE, adapter=adapter), expected)
    same_weights(fca.models.load(adapter), expected)
    same_weights(fca.models.load(adapter=str(adapter)), expected)
    same_weights(fca.models.load(copy("llama", tmp_path / "moved"), adapter=adapter), expected)
    # Some trainers save the base's config beside the adapter, and some its weights too.
    same_weights(fca.models.load(copy("llama", adapter, {})), expected)
    same_weights(fca.models.load(copy("llama", adapter), adapter=adapter), expected)
    with pytest.raises(TypeError, match="Name a model or an adapter"):
        fca.models.load()


def test_a_small_change_to_bfloat16_weights_is_not_rounded_away(tmp_path):
    changes = write_adapter(tmp_path / "adapter", lora_alpha=6e-3)
    changes = {name: change / 1000 for name, change in changes.items()}
    base = merged_by_hand(tmp_path / "base", {}, "bfloat16")
    expected = fca.models.load(merged_by_hand(tmp_path / "merged", changes, "bfloat16"))
    same_weights(fca.models.load(base, adapter=tmp_path / "adapter"), expected)


def without(part):
    return lambda tensors: {name: x for name, x in tensors.items() if part not in name}


def plus(name, *shape, value=1):
    return lambda tensors: tensors | {name: np.full(shape, value, np.float32)}


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (without("lora_"), {}, "damaged: it has no tensor named `lora_A`"),
        (without(f"{MODULE}.lora_B"), {}, r"damaged: it lacks the tensor '.*up_proj\.lora_B"),
        (plus(f"{MODULE}.lora_A.weight", 2, 16, value=np.nan), {}, "damaged: .* holds NaN"),
        (None, {"r": 4}, "damaged: its config gives .* rank 4"),
        (None, {"lora_alpha": "6"}, "`lora_alpha` is '6'"),
        (None, {"alpha_pattern": {"(": 1}}, "not a regular expression"),
        (None, {"rank_pattern": [2]}, "`rank_pattern` .* must be an object"),
        (plus(f"{MODULE}.lora_A.weight", 2, 17), {}, r"another base.* has shape \(\d+, 17\)"),
        (without("layers.1."), {}, r"another base.*match 'layers\.1\.self_attn\.v_proj"),
        (plus("base_model.model.score.weight", 2, 16), {}, "another base.*'score.weight'"),
        (plus("model.layers.2.input_layernorm.weight", 16), {}, r"another base.*'layers\.2\."),
        (plus("model.norm.weight", 17), {}, r"another base.*\(17,\)"),
        (plus("model.embed_tokens.weight", 30, 17), {}, "another base.*30 rows"),
        (None, {"peft_type": "IA3"}, "`peft_type` is 'IA3'"),
        (None, {"use_dora": True}, "`use_dora` is True.*merge_and_unload"),
        (None, {"a_future_variant": {"on": 1}}, "`a_future_variant` is"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_with_its_cause(
    tmp_path, edit, settings, cause
):
    write_adapter(tmp_path, edit, **settings)
    with pytest.raises(fca.CheckpointError, match=cause):
        fca.models.load(BASE, adapter=tmp_path)


def test_files_that_are_missing_or_cut_short(tmp_path):
    with pytest.raises(fca.CheckpointError, match=r"has no adapter_config\.json"):
        fca.models.load(BASE, adapter=BASE)
    write_adapter(tmp_path)
    with pytest.raises(fca.CheckpointError, match="base is not known"):
        fca.models.load(tmp_path)
    write_adapter(tmp_path / "second")
    with pytest.raises(fca.CheckpointError, match="a whole model is needed"):
        fca.models.load(tmp_path, adapter=tmp_path / "second")
    write_adapter(tmp_path, base_model_name_or_path="/scratch/gone")
    with pytest.raises(fca.CheckpointError, match=r"trained on '/scratch/gone'.*Name the base"):
        fca.models.load(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(fca.CheckpointError, match=r"adapter_model\.safetensors .* cut short"):
        fca.models.load(BASE, adapter=tmp_path)
    file.unlink()
    with pytest.raises(fca.CheckpointError, match=r"has no adapter_model\.safetensors"):
        fca.models.load(BASE, adapter=tmp_path)


def test_a_base_of_the_same_shape_with_other_weights_is_refused(tmp_path):
    write_adapter(adapter := tmp_path / "adapter", base_model_name_or_path=str(BASE))
    fca.models.load(merged_by_hand(tmp_path / "rounded", {}, "bfloat16"), adapter=adapter)
    tuned = {name: tensor + 1e-3 for name, tensor in tensors_of("llama").items()}
    with pytest.raises(fca.CheckpointError, match=r"another base.*set `base_model_name_or_path`"):
        fca.models.load(copy("llama", tmp_path / "tuned", tuned), adapter=adapter)


def test_an_adapters_own_tokenizer_template_and_settings_come_first(tmp_path):
    base = tokenizer_kinds.write("byte-level", tmp_path / "base", chat_template="of the base")
    write_adapter(adapter := tmp_path / "adapter", base_model_name_or_path=str(base))
    plain, text = fca.TextModel.load(base), fca.TextModel.load(adapter)
    assert (text.chat_template, text.encode("a cat")) == ("of the base", plain.encode("a cat"))

    (adapter / "chat_template.jinja").write_text("of the adapter")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    other = tokenizer_kinds.write("unigram", tmp_path / "other")
    for file in other.glob("tokenizer*"):
        (adapter / file.name).write_bytes(file.read_bytes())
    text = fca.TextModel.load(base, adapter=adapter)
    assert text.chat_template == "of the adapter"
    assert 7 in text.eos_ids
    assert (
        text.encode("a cat") == fca.TextModel.load(other).encode("a cat") != plain.encode("a cat")
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(tmp_path, encoding):
    write_adapter(tmp_path)
    expected, file = fca.models.load(BASE, adapter=tmp_path), tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), encoding, newline="\r\n")
    same_weights(fca.models.load(BASE, adapter=tmp_path), expected, 0)

"""Gemma 2 and Gemma 3: Llama with norms after each branch too, and windows in most layers."""

import dataclasses
from typing import Any

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.families import llama
from flax_cached_attn.models.rope import read_rope
from flax_cached_attn.models.settings import Settings

NAMES = dataclasses.replace(
    llama.NAMES,
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def describe_2(settings: Settings) -> Config:
    settings = _completed(settings, period=2, vocab_size=256_000)
    return dataclasses.replace(
        _common(settings, positions=8192),
        attention_softcap=settings.number_or_null("attn_logit_softcapping", 50),
        logits_softcap=settings.number_or_null("final_logit_softcapping", 30),
    )


def describe_3(settings: Settings) -> Config:
    settings.only("attn_logit_softcapping", None, "Gemma 3 does not cap its attention scores")
    period = settings.size("sliding_window_pattern", 6)
    settings = _completed(settings, period, vocab_size=262_208, rope_theta=1_000_000)

    # Full and sliding layers have rotary settings of their own. `rope_scaling` is for the full.
    by_type = settings.section("rope_parameters")
    for key in by_type.values.keys() - {_FULL, _SLIDING}:
        by_type.only(key, None, f"Gemma 3's rotary settings are under {_FULL} and {_SLIDING}")
    full = settings.updated(rope_parameters=by_type.section(_FULL).values)
    sliding = settings.updated(
        rope_parameters=by_type.section(_SLIDING).values,
        rope_scaling=None,
        rope_theta=settings.number("rope_local_base_freq", 10_000),
    )
    # Gemma 3 states its length after scaling, so the scaling must not extend it again.
    positions = settings.size("max_position_embeddings", 131_072)
    ropes = {_FULL: read_rope(full, positions)[0], _SLIDING: read_rope(sliding, positions)[0]}
    return dataclasses.replace(
        _common(full, positions),  # which checks `layer_types`
        positions=positions,
        qk_norm=True,
        ropes=tuple(ropes[kind] for kind in settings.values["layer_types"]),
        logits_softcap=settings.number_or_null("final_logit_softcapping", None),
    )


def describe_multimodal_3(settings: Settings) -> Config:
    """The text model within it. The vision tower is not loaded."""
    text = settings.section("text_config")
    text.only("model_type", "gemma3_text")
    text.only("final_logit_softcapping", None, "a multimodal Gemma 3 does not cap its logits")
    return dataclasses.replace(describe_3(text), tied=settings.flag("tie_word_embeddings", True))


def _completed(settings: Settings, period: int, **defaults: Any) -> Settings:
    """With Gemma's defaults, under which the last layer of every `period` has no window."""
    settings = settings.with_defaults(**_DEFAULTS, **defaults)
    layers = range(1, settings.layers("num_hidden_layers", 26) + 1)
    return settings.with_defaults(layer_types=[_SLIDING if n % period else _FULL for n in layers])


def _common(settings: Settings, positions: int) -> Config:
    settings.only("use_bidirectional_attention", False, "such a model gives embeddings, not text")
    bias = settings.flag("attention_bias", False)
    # Gemma reads `hidden_activation`, whatever `hidden_act` says.
    config = llama.common(settings.updated(hidden_act=None), positions=positions, head_dim=256)
    return dataclasses.replace(
        llama.with_windows(config, settings, first=0),
        activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm="zero_centered_rms",
        output_norms=True,
        embedding_scale=config.features**0.5,
        scales=(settings.number("query_pre_attn_scalar", 256) ** -0.5,) * config.layers,
        qkv_bias=bias,
        out_bias=bias,
    )

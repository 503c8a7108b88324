"""Llama, and what the families derived from it share."""

import dataclasses

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.rope import read_rope
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.weights import Names

NAMES = Names(
    embedding="embed_tokens",
    final_norm="norm",
    layers="layers",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    gate="mlp.gate_proj",
    up="mlp.up_proj",
    down="mlp.down_proj",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
)


def describe(settings: Settings) -> Config:
    settings.only("sliding_window", None, "Llama has no window; a Mistral config has")
    bias = settings.flag("attention_bias", False)
    return dataclasses.replace(
        common(settings, positions=2048),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=settings.flag("mlp_bias", False),
    )


def common(
    settings: Settings, *, positions: int, kv_heads: int | None = None, head_dim: int | None = None
) -> Config:
    """With no biases and no windows. The arguments are a family's defaults."""
    features, heads = settings.size("hidden_size", 4096), settings.size("num_attention_heads", 32)
    if "num_key_value_heads" in settings.values:
        kv_heads = None  # null means one for each query head
    rope, positions = read_rope(settings, settings.size("max_position_embeddings", positions))
    return Config(
        vocabulary=settings.size("vocab_size", 32000),
        positions=positions,
        layers=settings.layers("num_hidden_layers", 32),
        features=features,
        embedding_features=features,
        mlp_features=settings.size("intermediate_size", 11008),
        heads=heads,
        kv_heads=settings.divisor("num_key_value_heads", of=heads, default=kv_heads or heads),
        head_dim=settings.size("head_dim", head_dim or features // heads),
        activation=settings.activation("hidden_act", "silu"),
        tied=settings.flag("tie_word_embeddings", False),
        gated=True,
        norm="rms",
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        rope=rope,
    )


def with_windows(config: Config, settings: Settings, *, first: int | None) -> Config:
    """Gives the window to the layers that `layer_types` names, or else to those from `first` on."""
    off = first is None or settings.values.get("sliding_window", 4096) is None
    window = None if off else settings.size("sliding_window", 4096)
    kinds = {"full_attention": None} | ({} if off else {"sliding_attention": window})
    types = settings.values.get("layer_types")
    if types is None:
        windows = [window if layer >= (first or 0) else None for layer in range(config.layers)]
    elif (
        isinstance(types, list)
        and len(types) == config.layers
        and all(str(t) in kinds for t in types)
    ):
        windows = [kinds[kind] for kind in types]
    else:
        raise settings.refusal("layer_types", f"each layer must be one of {', '.join(kinds)}")
    # A window that the model can never fill would only make its cache bigger.
    useful = tuple(size if size and size < config.positions else None for size in windows)
    return dataclasses.replace(config, windows=useful)

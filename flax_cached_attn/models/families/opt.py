"""OPT. The 350M model normalises after each branch and has narrower embeddings than the rest."""

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.weights import Names

NAMES = Names(
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    position_offset=2,
    project_in="decoder.project_in",
    project_out="decoder.project_out",
    final_norm="decoder.final_layer_norm",
    layers="decoder.layers",
    attention_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up="fc1",
    down="fc2",
)


def describe(settings: Settings) -> Config:
    features = settings.size("hidden_size", 768)
    heads = settings.divisor("num_attention_heads", of=features, default=12)
    bias, norm_first = (
        settings.flag("enable_bias", True),
        settings.flag("do_layer_norm_before", True),
    )
    return Config(
        vocabulary=settings.size("vocab_size", 50272),
        positions=settings.size("max_position_embeddings", 2048),
        layers=settings.layers("num_hidden_layers", 12),
        features=features,
        embedding_features=settings.size("word_embed_proj_dim", features),
        mlp_features=settings.size("ffn_dim", 3072),
        heads=heads,
        kv_heads=heads,
        head_dim=features // heads,
        activation=settings.activation("activation_function", "relu"),
        tied=settings.flag("tie_word_embeddings", True),
        norm_has_weights=settings.flag("layer_norm_elementwise_affine", True),
        norm_first=norm_first,
        final_norm=norm_first and not settings.flag("_remove_final_layer_norm", False),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
    )

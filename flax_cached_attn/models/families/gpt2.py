"""GPT-2."""

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.weights import Names

NAMES = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    mlp_norm="ln_2",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    up="mlp.c_fc",
    down="mlp.c_proj",
    inputs_first=True,
)

# Transformers accepts the usual names for these too.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def describe(settings: Settings, activation: str = "gelu_new") -> Config:
    aliased = {
        own: settings.values[name] for name, own in _ALIASES.items() if name in settings.values
    }
    settings = Settings({**settings.values, **aliased}, settings.owner)
    features, layers = settings.size("n_embd", 768), settings.layers("n_layer", 12)
    heads = settings.divisor("n_head", of=features, default=12)
    scale = (features // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx", False)
    return Config(
        vocabulary=settings.size("vocab_size", 50257),
        positions=settings.size("n_positions", 1024),
        layers=layers,
        features=features,
        embedding_features=features,
        mlp_features=settings.size("n_inner", 4 * features),
        heads=heads,
        kv_heads=heads,
        head_dim=features // heads,
        activation=settings.activation("activation_function", activation),
        tied=settings.flag("tie_word_embeddings", True),
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-5),
        scales=tuple(scale / (layer + 1 if by_depth else 1) for layer in range(layers)),
    )

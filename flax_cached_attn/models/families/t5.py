"""T5, and its later form with a gated MLP and an untied head, on which Flan-T5 is built."""

from collections.abc import Iterator
from typing import Any

from flax_cached_attn.models.encoder_decoder import Config
from flax_cached_attn.models.parts import ACTIVATIONS
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.weights import Readable, Weight, token_tables

_MOST_DISTANCE = 2**20


def describe(settings: Settings) -> Config:
    kinds = [prefix + name for prefix in ("", "gated-") for name in ACTIVATIONS]
    mlp = settings.choice("feed_forward_proj", "relu", kinds)
    activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
    layers, vocabulary = settings.layers("num_layers", 6), settings.size("vocab_size", 32128)
    buckets = settings.size("relative_attention_num_buckets", 32, minimum=4)
    distance = settings.size("relative_attention_max_distance", 128, minimum=buckets // 2 + 1)
    if distance > _MOST_DISTANCE:
        why = f"it must be at most {_MOST_DISTANCE:,}"
        raise settings.refusal("relative_attention_max_distance", why)
    padding = settings.size("pad_token_id", 0, minimum=0)
    if (start := settings.size("decoder_start_token_id", padding, minimum=0)) >= vocabulary:
        raise settings.refusal("decoder_start_token_id", f"it must be below {vocabulary}")
    tied = settings.flag("tie_word_embeddings", True)
    return Config(
        vocabulary=vocabulary,
        encoder_layers=layers,
        decoder_layers=settings.layers("num_decoder_layers", layers),
        features=settings.size("d_model", 512),
        mlp_features=settings.size("d_ff", 2048),
        heads=settings.size("num_heads", 8),
        head_dim=settings.size("d_kv", 64),
        activation=settings.activation("dense_act_fn", activation),
        gated=settings.flag("is_gated_act", mlp.startswith("gated-")),
        buckets=buckets,
        max_distance=distance,
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-6),
        tied=tied,
        scales_output=settings.flag("scale_decoder_outputs", tied),
        start_id=start,
    )


def weights(config: Config, tensors: Readable) -> Iterator[Weight]:
    """Every parameter of an encoder-decoder."""
    copies = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    yield from token_tables(tensors, copies, (config.vocabulary, config.features), config.tied)
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Weight((stack, "bias"), (config.buckets, config.heads), (table,))
        scale = f"{stack}.final_layer_norm.weight"
        yield Weight((stack, "final_norm", "scale"), (config.features,), (scale,))
        for layer in range(layers):
            yield from _layer(config, stack, layer)


def _layer(config: Config, stack: str, layer: int) -> Iterator[Weight]:
    features, hidden, heads = config.features, config.mlp_features, config.heads
    attended, prefix = heads * config.head_dim, f"{stack}.block.{layer}.layer"

    def norm(ours: str, number: int) -> Weight:
        name = f"{prefix}.{number}.layer_norm.weight"
        return Weight((stack, f"layer_{layer}_{ours}", "scale"), (features,), (name,))

    def dense(ours: str, theirs: list[str], inputs: int, outputs: int, **layout: Any) -> Weight:
        path, shape = (stack, f"layer_{layer}_{ours}", "kernel"), (inputs, outputs * len(theirs))
        names = tuple(f"{prefix}.{name}.weight" for name in theirs)
        return Weight(path, shape, names, transposed=True, **layout)

    def by_head(ours: str, module: str, letters: str) -> Weight:
        theirs, widths = [f"{module}.{letter}" for letter in letters], (attended,) * len(letters)
        return dense(ours, theirs, features, attended, split=1, groups=heads, widths=widths)

    yield norm("attention_norm", 0)
    yield by_head("qkv", "0.SelfAttention", "qkv")
    yield dense("out", ["0.SelfAttention.o"], attended, features, split=0, groups=heads)
    if stack == "decoder":
        yield norm("cross_norm", 1)
        yield by_head("cross_query", "1.EncDecAttention", "q")
        yield by_head("cross_kv", "1.EncDecAttention", "kv")
        yield dense("cross_out", ["1.EncDecAttention.o"], attended, features, split=0, groups=heads)
    last = 2 if stack == "decoder" else 1
    yield norm("mlp_norm", last)
    mlp = f"{last}.DenseReluDense"
    for ours, theirs in ({"gate": "wi_0", "up": "wi_1"} if config.gated else {"up": "wi"}).items():
        yield dense(ours, [f"{mlp}.{theirs}"], features, hidden, split=1, groups=hidden)
    yield dense("down", [f"{mlp}.wo"], hidden, features, split=0, groups=hidden)

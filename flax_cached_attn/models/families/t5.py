"""T5, and its later form with a gated MLP and an untied head, on which Flan-T5 is built."""

from collections.abc import Iterator

import numpy as np

from flax_cached_attn.models.encoder_decoder import Config
from flax_cached_attn.models.parts import ACTIVATIONS
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.tensors import Tensors
from flax_cached_attn.models.weights import Parameter, refuse_unused, token_tables

_MOST_DISTANCE = 2**20
# The first T5 checkpoints hold a table here that no release of transformers reads.
_UNUSED = (".EncDecAttention.relative_attention_bias.weight",)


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


def parameters(tensors: Tensors, config: Config) -> Iterator[Parameter]:
    """Every parameter, each read only when it is asked for. A tied head is left out."""
    copies = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    embedding = next((name for name in copies if name in tensors), copies[0])
    yield from token_tables(tensors, embedding, (config.vocabulary, config.features), config.tied)
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Parameter((stack, "bias"), tensors.take(table, (config.buckets, config.heads)))
        scale = tensors.take(f"{stack}.final_layer_norm.weight", (config.features,))
        yield Parameter((stack, "final_norm", "scale"), scale)
        for layer in range(layers):
            for part in _layer(tensors, config, f"{stack}.block.{layer}.layer", stack == "decoder"):
                yield part._replace(path=(stack, f"layer_{layer}_{part.path[0]}", part.path[1]))
    refuse_unused(tensors, ("encoder.block.", "decoder.block.", "lm_head."), _UNUSED)


def _layer(
    tensors: Tensors, config: Config, prefix: str, attends_source: bool
) -> Iterator[Parameter]:
    features, hidden, heads = config.features, config.mlp_features, config.heads
    attended = heads * config.head_dim

    def matrix(name: str, inputs: int, outputs: int) -> np.ndarray:
        return tensors.take(f"{prefix}.{name}.weight", (outputs, inputs)).T

    def norm(ours: str, number: int) -> Parameter:
        scale = tensors.take(f"{prefix}.{number}.layer_norm.weight", (features,))
        return Parameter((ours, "scale"), scale)

    def by_head(ours: str, module: str, letters: str) -> Parameter:
        parts = [matrix(f"{module}.{letter}", features, attended) for letter in letters]
        kernel = np.concatenate([part.reshape(features, heads, -1) for part in parts], axis=-1)
        return Parameter((ours, "kernel"), kernel.reshape(features, -1), 1, heads)

    yield norm("attention_norm", 0)
    yield by_head("qkv", "0.SelfAttention", "qkv")
    yield Parameter(("out", "kernel"), matrix("0.SelfAttention.o", attended, features), 0, heads)
    if attends_source:
        yield norm("cross_norm", 1)
        yield by_head("cross_query", "1.EncDecAttention", "q")
        yield by_head("cross_kv", "1.EncDecAttention", "kv")
        kernel = matrix("1.EncDecAttention.o", attended, features)
        yield Parameter(("cross_out", "kernel"), kernel, 0, heads)
    last = 2 if attends_source else 1
    yield norm("mlp_norm", last)
    for ours, theirs in ({"gate": "wi_0", "up": "wi_1"} if config.gated else {"up": "wi"}).items():
        kernel = matrix(f"{last}.DenseReluDense.{theirs}", features, hidden)
        yield Parameter((ours, "kernel"), kernel, 1, hidden)
    kernel = matrix(f"{last}.DenseReluDense.wo", hidden, features)
    yield Parameter(("down", "kernel"), kernel, 0, hidden)

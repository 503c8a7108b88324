"""A checkpoint's architecture and its table of weights, checked against each other."""

import dataclasses
from typing import Any

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.families import FAMILIES, t5
from flax_cached_attn.models.formats import read_config
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import Source
from flax_cached_attn.models.tensors import Tensors
from flax_cached_attn.models.weights import Weight

# What some releases of transformers saved within a layer, and none reads.
_HARMLESS = (
    ".attn.bias",
    ".attn.masked_bias",
    ".rotary_emb.inv_freq",
    ".EncDecAttention.relative_attention_bias.weight",
)


class Checkpoint:
    """What `load` reads, and what `save` imitates.

    Attributes:
        settings: Its `config.json`.
        config: That of a `Decoder` or an `EncoderDecoder`.
        weights: Every parameter of that model. A tied head is left out.
        others: The tensors that make no parameter, such as those of a vision tower.
    """

    def __init__(self, source: Source) -> None:
        self.settings = settings = Settings(read_config(source), source.name)
        model_type = settings.choice("model_type", None, [*FAMILIES, "t5"])
        settings.only("auto_map", None, "code from a checkpoint is never run")
        settings.only("quantization_config", None, "use the checkpoint that it was quantised from")
        settings.only("add_cross_attention", False)
        settings.only("is_causal", True)
        config: Any
        table: Any
        if model_type == "t5":
            config, table = t5.describe(settings), t5.weights
            layers = ["encoder.block.", "decoder.block."]
        else:
            describe, names = FAMILIES[model_type]
            config, table, layers = describe(settings), names.weights, [f"{names.layers}."]

        self.tensors = Tensors(source, settings)
        self.weights: list[Weight] = list(table(config, self.tensors))
        tied = all(weight.path != ("head",) for weight in self.weights)
        self.config = dataclasses.replace(config, tied=tied)

        used = [name for weight in self.weights for name in weight.names + weight.copies]
        if missing := [name for name in used if name not in self.tensors]:
            raise CheckpointError(
                f"'{source.name}' has no tensor '{missing[0]}', which its config calls for."
            )
        self.others = sorted(set(self.tensors).difference(used))
        for name in self.others:
            if name.startswith((*layers, "lm_head.")) and not name.endswith(_HARMLESS):
                raise CheckpointError(
                    f"The checkpoint has a tensor '{name}' that its config gives no use for. "
                    "Leaving it out would change the results; check that config.json belongs to "
                    "these weights."
                )

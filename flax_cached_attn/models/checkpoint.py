"""A checkpoint's architecture and its table of weights, checked against each other."""

import dataclasses
from typing import Any

import numpy as np

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.adapter import Adapter
from flax_cached_attn.models.families import FAMILIES, t5
from flax_cached_attn.models.formats import read_config, weights_file
from flax_cached_attn.models.merging import MergedTensors
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import Source
from flax_cached_attn.models.tensors import Tensors
from flax_cached_attn.models.weights import Readable, Weight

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
        tensors: As they are stored.
        merged: The same, with the adapter if there is one.
        weights: Every parameter of that model. A tied head is left out.
        others: The tensors that make no parameter, such as those of a vision tower.
    """

    def __init__(self, source: Source, adapter: Adapter | None = None) -> None:
        values = read_config(source, adapter.source if adapter else None)
        self.settings = settings = Settings(values, source.name)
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

        self.tensors = Tensors(source, weights_file(source, settings))
        if adapted := [name for name in self.tensors if ".lora_" in name]:
            raise CheckpointError(
                f"'{source.name}' has a LoRA adapter among its weights, as in '{adapted[0]}'. Save "
                "the adapter alone with PEFT's `save_pretrained`, or merge it with "
                "`merge_and_unload`."
            )
        self.weights: list[Weight] = list(table(config, self.tensors))
        self._first = self.weights[0].names[0]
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

        self.merged: Readable = self.tensors
        if adapter is not None:
            self.merged = merged = MergedTensors(self.tensors, self.weights, adapter)
            config = dataclasses.replace(config, vocabulary=merged.vocabulary)
            self.weights = list(table(config, merged))
        tied = all(weight.path != ("head",) for weight in self.weights)
        self.config = dataclasses.replace(config, tied=tied)

    def stored_dtype(self) -> np.dtype:
        """That of the first weight, before any adapter is merged into it."""
        return self.tensors.read_floats(self._first).dtype

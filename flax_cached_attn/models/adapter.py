"""Reads a LoRA adapter that PEFT saved, and finds the model that it was trained on."""

import math
import os
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.formats import adapter_file, has_weights, weights_file
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import ADAPTER_CONFIG, CONFIG, Source
from flax_cached_attn.models.tensors import Tensors

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE = "base_model_name_or_path"
# PEFT adds variants of LoRA often, and most have the same tensors but other mathematics. So any
# setting that is not listed here must be off.
_KNOWN_SETTINGS = {
    *("peft_type", "task_type", _BASE, "revision", "init_lora_weights"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    # These decide which tensors the adapter has.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
    # These have no effect on a trained adapter.
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout"),
    *("fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"),
}
# The other ways to initialise, such as PiSSA, change the base model's weights as well.
_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.weight)?")
# Beside a module's trained tensor, PEFT may save a second copy and the untrained one.
_SPARE_COPY = re.compile(r".+\.(modules_to_save|original_module)\.(weight|bias)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

Name = str | os.PathLike[str]


class Update(NamedTuple):
    """Adds `scale * up @ down` to a layer's matrix of `[outputs, inputs]`."""

    up: Float[np.ndarray, "outputs rank"]
    down: Float[np.ndarray, "rank inputs"]
    scale: float


class Adapter:
    """An adapter's settings and tensors. The names are those of the base model's `Tensors`.

    Attributes:
        updates: The low-rank change to each adapted matrix.
        replacements: The tensors that were trained or saved whole.
        frozen: The names of the replacements that PEFT saved untrained, beside an update.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        if not source.has(ADAPTER_CONFIG):
            source.require_known(ADAPTER_CONFIG)
            raise CheckpointError(
                f"'{source.name}' has no {ADAPTER_CONFIG}, which a LoRA adapter needs. Name the "
                "folder that PEFT's `save_pretrained` wrote."
            )
        self._settings = Settings(source.json(ADAPTER_CONFIG), source.name)
        self._check_settings()
        self.updates: dict[str, Update] = {}
        self.replacements: dict[str, np.ndarray] = {}
        self.frozen: set[str] = set()
        self._read(Tensors(source, next(filter(source.has, _WEIGHTS), _WEIGHTS[0])))

    @property
    def base_name(self) -> str:
        """The hub name or the folder of the model that it was trained on. It may be empty."""
        return str(self._settings.values.get(_BASE) or "")

    @property
    def base_revision(self) -> str | None:
        return str(self._settings.values.get("revision") or "") or None

    def find_base(self) -> Source:
        remedy = f"Name the base model yourself, and give '{self.source.name}' as its adapter"
        if not self.base_name:
            raise self._settings.refusal(_BASE, f"the adapter's base is not known. {remedy}")
        try:
            is_folder = os.path.isdir(self.base_name)
            return Source(self.base_name, None if is_folder else self.base_revision)
        except CheckpointError as error:
            raise CheckpointError(
                f"The adapter '{self.source.name}' was trained on '{self.base_name}', which cannot "
                f"be opened. {error} {remedy}."
            ) from error

    def check_base(self, base: Tensors) -> None:
        """Raises if the adapter was trained on another model, as far as is known offline.

        A model and its fine-tuned versions have the same shapes, so names or weights are compared.
        """
        if os.path.isdir(self.base_name):
            is_other = self._has_other_weights(base)
        else:
            is_on_hub = _HUB_NAME.fullmatch(self.base_name) and not base.source.is_folder
            is_other = bool(is_on_hub) and _model(self.base_name) != _model(base.source.name)
        if is_other:
            raise CheckpointError(
                f"The adapter '{self.source.name}' was made for another base, '{self.base_name}', "
                f"and not for '{base.source.name}'. Load the adapter alone, and it finds its base. "
                f"To merge it into this model anyway, set `{_BASE}` to null in {ADAPTER_CONFIG}."
            )

    def should_change(self, name: str) -> bool:
        """Whether the settings leave no doubt that the adapter changes this tensor of its base."""
        values = self._settings.values
        targets = values.get("target_modules")
        is_limited = values.get("exclude_modules") or values.get("layers_to_transform") is not None
        if is_limited or not isinstance(targets, list):
            return False
        return any(f".{name}".endswith(f".{target}.weight") for target in targets)

    def _has_other_weights(self, base: Tensors) -> bool:
        """Whether `base` and the folder that the config names differ in an adapted matrix."""
        name = next((name for name in self.updates if name in base), "")
        try:
            source = self.find_base()
            if source.is_same_as(base.source):
                return False
            own = Tensors(source, weights_file(source, Settings(source.json(CONFIG), source.name)))
            found, wanted = (x.read_floats(name).astype(np.float32) for x in (base, own))
        except (CheckpointError, KeyError):  # That folder may be quantised, or no longer a model.
            return False
        # The tolerance allows for a copy that was rounded to 16 bits.
        return found.shape != wanted.shape or not np.allclose(found, wanted, 2**-7, 1e-6)

    def _check_settings(self) -> None:
        settings = self._settings
        settings.choice("peft_type", None, ["LORA"])
        settings.choice("task_type", "CAUSAL_LM", ["CAUSAL_LM", "SEQ_2_SEQ_LM"])
        if settings.values.get("init_lora_weights") not in _INITIALISATIONS:
            raise settings.refusal(
                "init_lora_weights",
                "that changes the base weights too. Convert it to a plain LoRA with the argument "
                "`path_initial_model_for_weight_conversion` of PEFT's `save_pretrained`, or merge "
                "it with `merge_and_unload`",
            )
        for name, value in settings.values.items():
            if value and name not in _KNOWN_SETTINGS:
                raise settings.refusal(
                    name,
                    "only a plain LoRA can be merged here. Merge it with PEFT's "
                    "`merge_and_unload`, and load the result",
                )

    def _read(self, tensors: Tensors) -> None:
        for name in tensors:
            if factor := _FACTOR.fullmatch(name):
                module = factor["module"]
                if f"{module}.weight" not in self.updates:
                    self.updates[f"{module}.weight"] = self._update(tensors, factor)
            elif not _SPARE_COPY.fullmatch(name):
                in_base = name.replace(".base_layer.", ".")
                self.replacements[in_base] = self._finite(tensors, name)
                if in_base != name:
                    self.frozen.add(in_base)
        if not self.updates:
            raise self._damaged("it has no tensor named `lora_A` or `lora_B`")

    def _update(self, tensors: Tensors, factor: re.Match[str]) -> Update:
        """The update of a module, given the name of either of its two factors."""
        before, after = factor.string[: factor.start("side")], factor.string[factor.end("side") :]
        down, up = (self._finite(tensors, before + side + after) for side in "AB")
        # PEFT matches its patterns against the module's name in transformers.
        module = tensors.stored_name(factor.string).removeprefix("base_model.model.")
        module = module.rpartition(".lora_")[0]
        rank = self._for_module(module, "r", "rank_pattern").size("r", 8)
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern").number("lora_alpha", 8)
        if not (down.ndim == up.ndim == 2 and len(down) == up.shape[1] == rank):
            raise self._damaged(
                f"its config gives '{module}' rank {rank}, but the factors have the shapes "
                f"{down.shape} and {up.shape}"
            )
        scale = alpha / (math.sqrt(rank) if self._settings.flag("use_rslora", False) else rank)
        return Update(up, down, scale)

    def _for_module(self, module: str, setting: str, patterns: str) -> Settings:
        """The settings, with the value of the first pattern that the module's name ends in."""
        for pattern, value in self._settings.section(patterns).values.items():
            try:
                if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                    return self._settings.updated(**{setting: value})
            except re.error as error:
                why = f"'{pattern}' is not a regular expression ({error.msg})"
                raise self._settings.refusal(patterns, why) from None
        return self._settings

    def _finite(self, tensors: Tensors, name: str) -> np.ndarray:
        if name not in tensors:
            raise self._damaged(f"it lacks the tensor '{name}'")
        array = tensors.read_floats(name)
        if not np.isfinite(array).all():
            raise self._damaged(f"'{name}' holds NaN or infinity")
        return array

    def _damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter '{self.source.name}' is damaged: {cause}. Save or download it again."
        )


def open_model(
    name: Name | None, adapter_name: Name | None, revision: str | None
) -> tuple[Source, Adapter | None]:
    """The base model and the adapter that the arguments of `load` stand for."""
    if name is not None and adapter_name is not None:
        adapter = Adapter(Source(adapter_name, None))
        if revision is None and name == adapter.base_name and not os.path.isdir(name):
            revision = adapter.base_revision
        return Source(name, revision), adapter
    if (only := adapter_name if name is None else name) is None:
        raise TypeError("Name a model or an adapter to load: a folder, or a name on the hub.")
    source = Source(only, revision)
    if adapter_name is None and (not adapter_file(source) or has_weights(source)):
        return source, None
    adapter = Adapter(source)
    return adapter.find_base(), adapter


def _model(hub_name: str) -> str:
    """A model's name, without its owner and without the ending of a copy quantised for QLoRA."""
    return re.sub(r"(-unsloth)?-bnb-\dbit$", "", hub_name.rpartition("/")[2].lower())

"""Reads the rotary settings of a config, as transformers 4 or 5 wrote them."""

import math

from flax_cached_attn.attention.rotary import Llama3Scaling, Rotary, YarnScaling
from flax_cached_attn.models.settings import LARGEST_SIZE, Settings

_ALWAYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_YARN = {"beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"}
# Configs carry these for other programs, and transformers does not read them.
_YARN_UNUSED = {"attn_factor", "finetuned"}
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _ORIGINAL, *_YARN, *_YARN_UNUSED},
}


def read_rope(config: Settings, positions: int) -> tuple[Rotary, int]:
    """The embedding, and how many positions it serves."""
    parameters, added = config.section("rope_parameters"), config.section("rope_scaling")
    # Model cards tell people to add `rope_scaling` by hand. It replaces the scaling of
    # `rope_parameters`, but the base that the model was trained with still holds.
    rope = added if added.values else parameters
    base = config.number("rope_theta", 10_000)
    base = rope.number("rope_theta", parameters.number("rope_theta", base))

    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", _KEYS)
    for key in rope.values.keys() - _ALWAYS - _KEYS[kind]:
        rope.only(key, None, f"{kind} rotary scaling with it is not supported")
    for key, value in parameters.values.items():
        if isinstance(value, dict):
            raise parameters.refusal(
                key, "rotary settings for each type of layer are not supported"
            )
    for settings in (config, parameters, added):
        settings.only("partial_rotary_factor", 1)
    config.only("rope_interleaved", False)

    scaling: float | Llama3Scaling | YarnScaling | None = None
    original = config.size(_ORIGINAL, rope.size(_ORIGINAL, positions))
    if kind == "linear":
        scaling = rope.number("factor")
        positions = max(positions, int(positions * scaling))
    elif kind == "llama3":
        scaling = _llama3(rope, original)
    elif kind == "yarn":
        if base == 1:
            raise rope.refusal("rope_theta", "YaRN is not defined for a base of 1")
        scaling = _yarn(rope, original, rope.number("factor", positions / original))
        positions = max(positions, int(original * scaling.factor))
    return Rotary(base, scaling=scaling), min(positions, LARGEST_SIZE)


def _llama3(rope: Settings, original: int) -> Llama3Scaling:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.refusal("high_freq_factor", "it must not be less than `low_freq_factor`")
    return Llama3Scaling(
        factor=rope.number("factor"),
        original_length=original,
        low_frequency_factor=low,
        high_frequency_factor=high,
    )


def _yarn(rope: Settings, original: int, factor: float) -> YarnScaling:
    attention_factor = None
    if rope.values.get("attention_factor") is not None:
        attention_factor = rope.number("attention_factor")
    elif rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        # DeepSeek's form. Either of the two alone changes nothing in transformers.
        growth = 0.1 * math.log(max(factor, 1))
        above, below = (1 + growth * rope.number(name) for name in ("mscale", "mscale_all_dim"))
        attention_factor = above / below
    return YarnScaling(
        factor=factor,
        original_length=original,
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        attention_factor=attention_factor,
        # Transformers reads a null here as false, and not as the default.
        truncate=rope.flag("truncate", "truncate" not in rope.values),
    )

"""Reads the rotary settings of a config, as transformers 4 or 5 wrote them."""

from flax_cached_attn.layers.rotary import Llama3Scaling, Rotary, YarnScaling
from flax_cached_attn.models.settings import Settings

_ALWAYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _ORIGINAL, "beta_fast", "beta_slow", "attention_factor", "truncate"},
}


def read_rope(config: Settings, positions: int) -> tuple[Rotary, int]:
    """The embedding, and how many positions it serves."""
    name = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    if not isinstance(values := config.values.get(name) or {}, dict):
        raise config.refusal(name, "it must be an object")
    rope = Settings(values, config.owner)
    kind = rope.choice("rope_type" if "rope_type" in values else "type", "default", _KEYS)
    for key in values.keys() - _ALWAYS - _KEYS[kind]:
        rope.only(key, None, f"{kind} rotary scaling with it is not supported")
    for settings in (config, rope):
        settings.only("partial_rotary_factor", 1)
    config.only("rope_interleaved", False)
    rope.only("truncate", True)

    scaling: float | Llama3Scaling | YarnScaling | None = None
    original = config.size(_ORIGINAL, rope.size(_ORIGINAL, positions))
    if kind == "linear":
        scaling = rope.number("factor")
        positions = max(positions, int(positions * scaling))
    elif kind == "llama3":
        scaling = Llama3Scaling(
            factor=rope.number("factor"),
            original_length=original,
            low_frequency_factor=rope.number("low_freq_factor"),
            high_frequency_factor=rope.number("high_freq_factor"),
        )
    elif kind == "yarn":
        scaling = YarnScaling(
            factor=rope.number("factor", positions / original),
            original_length=original,
            beta_fast=rope.number("beta_fast", 32),
            beta_slow=rope.number("beta_slow", 1),
            attention_factor=values.get("attention_factor") and rope.number("attention_factor"),
        )
        positions = max(positions, int(original * scaling.factor))
    base = rope.number("rope_theta", config.number("rope_theta", 10_000))
    return Rotary(base, scaling=scaling), positions

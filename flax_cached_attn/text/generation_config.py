"""A checkpoint's settings for generation: those that transformers applies when it is greedy."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from flax_cached_attn.core.checks import is_list
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import Source

FILE = "generation_config.json"
_NUMBERS = ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")
_BIASES = ("sequence_bias", "bad_words_ids", "suppress_tokens")
# The settings that change a greedy answer, each with the values at which it has no effect.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys((*_BIASES, "begin_suppress_tokens", "stop_strings"), ([],)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
    **dict.fromkeys(("min_length", "num_beams"), (0, 1)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), ()),
    **dict.fromkeys(("constraints", "dola_layers"), ()),
}


def read(source: Source, config: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """`config.json` overlaid by `generation_config.json`, and the settings that have an effect."""
    source.require_known(FILE)
    given = {k: v for k, v in source.json(FILE, optional=True).items() if v is not None}
    values = given if source.has(FILE) else config
    found = {
        name: values[name]
        for name, neutral in _SETTINGS.items()
        if values.get(name) not in (None, *neutral)
    }
    for name in _overruled(values):
        found.pop(name, None)
    return Settings({**config, **given}, source.name), found


def _overruled(values: Mapping[str, Any]) -> Iterator[str]:
    """The settings that transformers ignores because of the others."""

    def is_given(*names: str) -> bool:
        return any(values.get(name) is not None for name in names)

    if is_given("min_new_tokens"):
        yield "min_length"
    # One way of searching is chosen: by beams, or else contrastive search, or else DoLa.
    has_beams = values.get("num_beams") not in (None, 0, 1)
    has_beams |= is_given("constraints", "force_words_ids")
    is_contrastive = values.get("do_sample") is not True and values.get("top_k") not in (0, 1)
    if has_beams or not is_contrastive:
        yield "penalty_alpha"
    has_drafts = is_given("prompt_lookup_num_tokens", "assistant_early_exit")
    if has_beams or has_drafts or (is_contrastive and values.get("penalty_alpha")):
        yield "dola_layers"


def token_ids(settings: Settings, name: str) -> list[int]:
    given = settings.values.get(name)
    ids = [i for i in (given if isinstance(given, list) else [given]) if i is not None]
    if not all(type(i) is int for i in ids):
        raise settings.refusal(name, "it must be a token id or a list of them")
    return ids


def applied(settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's options, with the checkpoint's settings for those that it leaves out.

    `stop_strings` is not among them, since it holds only for an answer that has no grammar.
    """
    merged, bias = dict(options), dict[int, float]()
    passed_over = {"stop_strings"}
    if options.get("min_new_tokens") is not None:
        passed_over.add("min_length")
    if (eos := options["eos_id"]) is None or (is_list(eos) and not eos):
        passed_over |= {"min_length", "exponential_decay_length_penalty"}  # they act on the EOS
    for name, value in settings.items():
        if name in _NUMBERS:
            merged[name] = value if options.get(name) is None else options[name]
        elif name in _BIASES and (found := _bias(name, value, options["eos_id"])) is not None:
            bias |= found
        elif name not in passed_over:
            raise CheckpointError(
                f"The checkpoint sets `{name}` to {value!r:.60} for generation, which the text "
                f"methods cannot apply. {how_to_drop(name)}"
            )
    if bias:
        own: Any = options.get("logit_bias") or {}
        merged["logit_bias"] = [bias | (x or {}) for x in own] if is_list(own) else {**bias, **own}
    return merged


def how_to_drop(name: str) -> str:
    return (
        f"To go without it, `del text.generation_config[{name!r}]`, or give the command "
        "--ignore-generation-config."
    )


def banned_ids(settings: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each setting that `applied` merges into `logit_bias`, the ids that it rules out."""
    biases = {name: _bias(name, settings.get(name), None) or {} for name in _BIASES}
    return {name: [i for i in bias if bias[i] == -math.inf] for name, bias in biases.items()}


def _bias(name: str, value: Any, eos_ids: Any) -> dict[int, float] | None:
    """The setting as a `logit_bias`, if it speaks only of single tokens."""
    bias = {}
    for item in value if is_list(value) else [None]:
        match name, item:
            case "sequence_bias", [[int(token)], int(number) | float(number)]:
                bias[token] = float(number)
            case "bad_words_ids", [int(token)] if is_list(eos_ids) and token in eos_ids:
                pass  # as in transformers
            case ("bad_words_ids", [int(token)]) | ("suppress_tokens", int(token)):
                bias[token] = -math.inf
            case _:
                return None
    return bias

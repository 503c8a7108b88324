"""Reads the token ids that begin and end a text from a checkpoint's configs."""

from collections.abc import Mapping
from typing import Any

from flax_cached_attn.core.checks import warn
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.source import Source

_FILE = "generation_config.json"
# Unlike the sampling defaults, these say which texts the model may give at all.
_CONSTRAINTS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)


def read_token_ids(source: Source, config: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The BOS and EOS ids of `generation_config.json`, or else of `config.json`."""
    source.require_known(_FILE)
    given = {k: v for k, v in source.json(_FILE, optional=True).items() if v is not None}
    if ignored := [f"`{name}`" for name in _CONSTRAINTS if given.get(name) not in (None, 0, [])]:
        warn(
            f"The {_FILE} of '{source.name}' sets {', '.join(ignored)}, which is not applied. "
            "For the same effect, pass options such as `logit_bias`, `min_new_tokens` or `stop`."
        )
    settings = Settings({**config, **given}, source.name)
    return _ids(settings, "bos_token_id"), _ids(settings, "eos_token_id")


def _ids(settings: Settings, name: str) -> list[int]:
    given = settings.values.get(name)
    ids = [i for i in (given if isinstance(given, list) else [given]) if i is not None]
    if not all(type(i) is int for i in ids):
        raise settings.refusal(name, "it must be a token id or a list of them")
    return ids

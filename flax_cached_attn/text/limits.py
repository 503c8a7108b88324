"""How long a prompt and its answer may be. A huge prompt is refused before it is tokenized."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from flax_cached_attn.errors import CacheOverflowError
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.options import GenerateOptions
from flax_cached_attn.generation.prefiller import Prefiller
from flax_cached_attn.models.decoder import Decoder
from flax_cached_attn.models.encoder_decoder import EncoderDecoder

DEFAULT_NEW_TOKENS = 200
# About twice the text that a million tokens hold.
MAX_PROMPT_CHARACTERS = 8_000_000
MAX_MESSAGES = 50_000
# An encoder has no table of positions to end it, and its time grows with the square.
MAX_SOURCE_TOKENS = 32_768

_CHUNK = 100_000
# More than the tokens that cutting a text in two can add.
_TOKENS_PER_CUT = 100


def check_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ValueError(
            f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it, "
            "or split it into several prompts."
        )


def check_messages(messages: int) -> None:
    if messages > MAX_MESSAGES:
        raise ValueError(
            f"The conversation has {messages:,} messages, and the limit is {MAX_MESSAGES:,}. "
            "Leave out the oldest."
        )


def check_source(tokens: int) -> None:
    if tokens > MAX_SOURCE_TOKENS:
        raise ValueError(
            f"The prompt has {tokens:,} tokens, and the limit for an encoder is "
            f"{MAX_SOURCE_TOKENS:,}. Split it into several prompts."
        )


def check_may_fit(text: str, encode: Callable[[str], list[int]], positions: int) -> None:
    """Counts a long text's tokens a chunk at a time, and stops once they are surely too many."""
    tokens = 0
    for start in range(0, len(text) - _CHUNK, _CHUNK):
        tokens += len(encode(text[start : start + _CHUNK])) - _TOKENS_PER_CUT
        if tokens > positions:
            estimate = tokens * len(text) // (start + _CHUNK)
            raise CacheOverflowError(
                f"The prompt has {len(text):,} characters, or about {estimate:,} tokens, but the "
                f"model's limit is {positions:,} positions. Use a shorter input.",
                needed=estimate,
            )


def context_length(model: Any, variables: Any, options: Mapping[str, Any]) -> int | None:
    """The most tokens in a row of a model, if its position table or its layers set a limit."""
    if isinstance(model, Decoder):
        return model.config.positions
    if isinstance(model, EncoderDecoder):
        return options.get("max_length")

    def limit(batch: Batch) -> int | None:
        found = Prefiller(batch)
        # A continued cache may outgrow the layers' `max_length`.
        return found.limit if options.get("cache") is None else found.info.limit(resizable=False)

    one_token: dict[str, Any] = {
        "method": options.get("method"),
        "model_kwargs": options.get("model_kwargs"),
        "row_kwargs": jax.tree.map(lambda x: x[:1], options.get("row_kwargs")),
        "prompt_kwargs": jax.tree.map(lambda x: x[:1, :1], options.get("prompt_kwargs")),
    }
    own = GenerateOptions(**one_token, max_length=options.get("max_length"), check_model=False)
    return with_batch(limit, model, variables, [[0]], 1, own)


def new_tokens(asked: int | None, prompt: int, positions: int | None) -> int:
    """The limit of the answer to a prompt of so many tokens. Raises if `asked` cannot fit."""
    if positions is None:
        return DEFAULT_NEW_TOKENS if asked is None else asked
    room = positions - prompt
    new = max(1, min(room, DEFAULT_NEW_TOKENS)) if asked is None else asked
    if new > room:
        remedy = f"Ask for at most {room} new tokens, or use" if room > 0 else "Use"
        raise CacheOverflowError(
            f"{prompt} tokens of input and {new} new ones need {prompt + new} positions, but the "
            f"model's context has {positions}. {remedy} a shorter input.",
            needed=prompt + new,
        )
    return new

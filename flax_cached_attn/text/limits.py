"""Refuses a prompt that is too long before tokenizing it has used up the memory."""

from collections.abc import Callable

from flax_cached_attn.errors import CacheOverflowError

# About twice the text that a million tokens hold.
MAX_PROMPT_CHARACTERS = 8_000_000
MAX_MESSAGES = 50_000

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

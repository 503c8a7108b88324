"""Scores pairs of texts, which are split into tokens as in lm-evaluation-harness."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from flax_cached_attn.core.checks import to_host
from flax_cached_attn.core.columns import with_width
from flax_cached_attn.decoding.result import Scores
from flax_cached_attn.decoding.sizes import on_accelerator
from flax_cached_attn.generation.checked_model import check_length
from flax_cached_attn.generation.scoring import score
from flax_cached_attn.models.encoder_decoder import EncoderDecoder
from flax_cached_attn.prefix.index import common_length
from flax_cached_attn.text import limits
from flax_cached_attn.text.answers import naming_prompt

if TYPE_CHECKING:
    from flax_cached_attn.text.model import TextModel

# The tokens that one call of `score` computes. Progress is reported between the calls, and each
# call computes anew what its contexts have in common.
_GROUP_ON_CPU, _GROUP_ON_ACCELERATOR = 2**14, 2**18


class Pair(NamedTuple):
    """The ids of a context, which is not empty, and of the continuation to score after it."""

    context: list[int]
    continuation: list[int]


def start_id(text: "TextModel") -> int:
    """What stands for an empty context: the tokenizer's BOS, or else its EOS."""
    tokenizer = text._tokenizer
    named = [tokenizer.id_of(tokenizer.named.get(role, "")) for role in ("bos_token", "eos_token")]
    for token in (*named, *text._bos_ids, *text.eos_ids):
        if token is not None:
            return token
    raise ValueError(
        "Text with no context is scored after the BOS or the EOS, and this tokenizer names "
        "neither. Assign `eos_ids`, as in `text.eos_ids = [0]`."
    )


def encode(text: "TextModel", string: str) -> list[int]:
    """The ids of a text, with any BOS and EOS that the tokenizer adds, but never a second BOS."""
    named = text._tokenizer.named
    start = named.get("bos_token") or named.get("eos_token")
    return text._tokenizer.encode(string, framed=not (start and string.startswith(start)))


def encoded_pairs(
    text: "TextModel", contexts: str | Sequence[str], continuations: str | Sequence[str]
) -> list[Pair]:
    """A pair for each text in the lists. A single string goes with every text of a list."""
    firsts, seconds = _texts("contexts", contexts), _texts("continuations", continuations)
    if isinstance(contexts, str):
        firsts *= len(seconds)
    elif isinstance(continuations, str):
        seconds *= len(firsts)
    if len(firsts) != len(seconds):
        raise ValueError(
            f"There are {len(firsts)} contexts and {len(seconds)} continuations. Give as many of "
            "each, or one string that goes with all the others."
        )
    pairs = []
    for number, (context, continuation) in enumerate(zip(firsts, seconds, strict=True)):
        with naming_prompt(number, len(firsts)):
            pairs.append(_encoded_pair(text, context, continuation))
    return pairs


def score_pairs(
    text: "TextModel",
    pairs: Sequence[Pair],
    options: Mapping[str, Any],
    advance: Callable[[int], object],
) -> Scores:
    """The scores of all pairs, in their order. `advance` is told how many more are done."""
    limit = limits.context_length(text.model, text.variables, options)
    for number, pair in enumerate(pairs):
        with naming_prompt(number, len(pairs)):
            _check_length(text, pair, limit)
    order, parts = list[int](), list[Scores]()
    for numbers, scores in scored_in_groups(text, pairs, options):
        order += numbers
        parts.append(scores)
        advance(len(numbers))
    width, places = max(part.logprobs.shape[1] for part in parts), np.argsort(order)

    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate([with_width(x, width) if x.ndim > 1 else x for x in arrays])[places]

    return jax.tree.map(joined, *parts)


def scored_in_groups(
    text: "TextModel", pairs: Sequence[Pair], options: Mapping[str, Any]
) -> Iterator[tuple[list[int], Scores]]:
    """Yields the numbers of some pairs and their scores, until all pairs have had their turn."""
    has_encoder = isinstance(text.model, EncoderDecoder)
    for numbers in _groups(pairs, shares_contexts=not has_encoder):
        prompts, arguments = [pairs[number].context for number in numbers], {}
        if has_encoder:
            prompts, arguments["row_kwargs"] = text.model.prepare(text.variables, prompts)
        continuations = [pairs[number].continuation for number in numbers]
        scores = score(text.model, text.variables, prompts, continuations, **arguments, **options)
        yield numbers, jax.tree.map(to_host, scores)


def _groups(pairs: Sequence[Pair], shares_contexts: bool) -> Iterator[list[int]]:
    """Divides the pairs into groups of about equal work. Similar contexts stay together."""
    budget = _GROUP_ON_ACCELERATOR if on_accelerator() else _GROUP_ON_CPU
    group, tokens, previous = list[int](), 0, np.zeros(0, int)
    for number in sorted(range(len(pairs)), key=lambda number: pairs[number].context):
        if tokens >= budget:
            yield group
            group, tokens = [], 0
        context = np.array(pairs[number].context)
        shared = common_length(context, previous) if shares_contexts else 0
        tokens += len(context) - shared + len(pairs[number].continuation)
        group.append(number)
        previous = context
    if group:
        yield group


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not texts or not all(isinstance(x, str) for x in texts):
        raise TypeError(
            f"`{name}` must be a string or a non-empty list of strings, got {given!r:.80}. To "
            "score ids, call `fca.score`; `encode` gives the ids of a conversation."
        )
    return list(texts)


def _encoded_pair(text: "TextModel", context: str, continuation: str) -> Pair:
    limits.check_size(len(context) + len(continuation))
    kept = context.rstrip()
    rest = context[len(kept) :] + continuation
    first = encode(text, kept) if context else []
    if not first:
        ids, start = text._tokenizer.encode(rest, framed=False), start_id(text)
        return Pair([start], ids[1:] if ids[:1] == [start] else ids)
    if isinstance(text.model, EncoderDecoder):
        return Pair(first, text._tokenizer.encode(rest, framed=False))
    return checked_split(Pair(first, encode(text, kept + rest)[len(first) :]), kept, rest)


def checked_split(pair: Pair, context: str, continuation: str) -> Pair:
    """Raises if a continuation has no token, which would give it a probability of 1."""
    if continuation and not pair.continuation:
        raise ValueError(
            f"The continuation {continuation!r:.40} adds no token to a context that ends in "
            f"{context[-20:]!r}, so it has no score of its own. Split the text between two "
            "tokens, such as before a space."
        )
    return pair


def _check_length(text: "TextModel", pair: Pair, limit: int | None) -> None:
    if isinstance(text.model, EncoderDecoder):
        limits.check_source(len(pair.context))
    else:
        before, new = len(pair.context), len(pair.continuation)
        check_length(before, new, limit, "positions", "the model", is_scored=True)

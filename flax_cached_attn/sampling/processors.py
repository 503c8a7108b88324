"""Calls a user's logits processor with the arguments that its signature asks for."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Processor = Callable[..., Array]

_ORDER = "A processor takes `(logits, tokens, lengths)`, in that order, or the first one or two."
_NAMES_OF_TOKENS = ("input_ids", "token_ids", "ids", "tokens", "lengths")
_NAMES_OF_LOGITS = ("scores", "logits")


def arguments_of(processor: Processor) -> tuple[list[str], list[str]]:
    """Which of `logits`, `tokens` and `lengths` to pass by position, and which by name."""
    parameters = list(inspect.signature(processor).parameters.values())
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    required = [p.name for p in positional if p.default is p.empty]
    swapped = bool(required) and (
        required[0] in _NAMES_OF_TOKENS
        or (required[0] not in _NAMES_OF_LOGITS and any(n in _NAMES_OF_LOGITS for n in required))
    )
    if swapped or len(required) > 3:
        raise TypeError(
            f"The processor {processor!r} takes ({', '.join(required)}). {_ORDER} Wrap one that is "
            "written for transformers as `lambda logits, tokens: processor(tokens, logits)`."
        )
    order = ["logits", "tokens", "lengths"]
    if required[1:2] == ["lengths"]:
        order = ["logits", "lengths", "tokens"]
    takes_all = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    count = 3 if takes_all else max(len(required), 1)
    by_name = [
        p.name
        for p in parameters
        if p.name in ("tokens", "lengths")
        and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        and p not in positional[:count]
        # Any other default is a value that the author has bound.
        and (p.default is None or p.default is p.empty)
    ]
    return order[:count], by_name


def call(
    processor: Processor,
    logits: Float[Array, "batch vocab"],
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
) -> Float[Array, "batch vocab"]:
    values = {"logits": logits, "tokens": tokens, "lengths": lengths}
    by_position, by_name = arguments_of(processor)
    result = processor(*map(values.get, by_position), **{name: values[name] for name in by_name})
    if getattr(result, "shape", None) != logits.shape:
        raise ValueError(
            f"The processor {processor!r} must return logits of the shape it was given, "
            f"{logits.shape}; it returned {jax.tree.map(jnp.shape, result)}. {_ORDER}"
        )
    return result.astype(jnp.float32)

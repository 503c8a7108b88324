"""The options that decide which token comes next, as the caller gave them.

Wherever one is "for each prompt", a single value serves all of them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from jaxtyping import ArrayLike, Int, PRNGKeyArray

Integers: TypeAlias = int | Sequence[int] | Int[ArrayLike, "..."]
Numbers: TypeAlias = float | Sequence[float] | ArrayLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class PenaltyOptions:
    """What changes the logits, and what ends a row. Each is for each prompt."""

    eos_id: Annotated[
        Integers | Sequence[Sequence[int]] | None,
        "One id or several, which end a row. A list of lists gives each prompt its own.",
    ] = None
    min_new_tokens: Annotated[
        Integers | None, "No EOS is drawn before a row has this many new tokens."
    ] = None
    logit_bias: Annotated[
        Mapping[int, float] | Sequence[Mapping[int, float] | None] | None,
        "Numbers to add to the logits of these ids; `-inf` bans one.",
    ] = None
    repetition_penalty: Annotated[
        Numbers | None, "Divides positive and multiplies negative logits of the row's tokens."
    ] = None
    presence_penalty: Annotated[
        Numbers | None, "Is subtracted from the logit of each token that the answer holds."
    ] = None
    frequency_penalty: Annotated[
        Numbers | None, "Is subtracted from a token's logit each time that the answer holds it."
    ] = None
    no_repeat_ngram_size: Annotated[
        Integers | None, "No run of this many tokens occurs twice in a row; 0 allows all."
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions(PenaltyOptions):
    """How a token is chosen. It is the likeliest unless a temperature or a filter is given."""

    temperature: Annotated[Numbers | None, "Divides the logits; 0 is greedy."] = None
    top_k: Annotated[Integers | None, "Keeps the `k` likeliest tokens; 0 keeps all."] = None
    top_p: Annotated[Numbers | None, "Keeps the likeliest tokens up to this mass."] = None
    min_p: Annotated[
        Numbers | None, "Keeps tokens at least this fraction as likely as the likeliest."
    ] = None
    key: Annotated[
        PRNGKeyArray | Sequence[PRNGKeyArray] | None,
        "A JAX key, which sampling needs: one for the call, or one for each prompt.",
    ] = None
    top_logprobs: Annotated[int | None, "How many of the likeliest tokens to report."] = None
    logprobs_mode: Annotated[
        Literal["raw", "processed"],
        "Whether log-probabilities are the model's own, or those that were sampled from.",
    ] = "raw"

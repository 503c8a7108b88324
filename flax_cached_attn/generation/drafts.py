"""The two ways to ask for speculative decoding: a smaller model, or the row's own text."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from flax_cached_attn.core.checks import count
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.speculative import check_width
from flax_cached_attn.model.protocol import Method, Variables, framework_of

MAX_DRAFT_TOKENS = 1024
# Embedding tables are padded to a round size. Two that differ by more have other tokenizers.
_MOST_PADDING = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """A smaller model with the same tokenizer, which proposes up to `num_tokens` at a time.

    Pass an NNX model without `variables`, as in `Draft(small)` or `Draft(small, 6)`.

    Attributes:
        min_confidence: It stops proposing after a token to which it gave less probability than
            this. The result stays exact.
        method: As for `generate`. Like `model_kwargs` and `row_kwargs`, it is this model's own.
    """

    model: Any
    variables: Variables | int | None = dataclasses.field(default=None, repr=False)
    num_tokens: int = 4
    _: dataclasses.KW_ONLY
    min_confidence: float = 0.0
    method: Method = None
    model_kwargs: Mapping[str, Any] | None = None
    row_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if framework_of(self.model) == "nnx" and not isinstance(self.variables, Mapping | None):
            object.__setattr__(self, "num_tokens", self.variables)
            object.__setattr__(self, "variables", None)
        count("num_tokens", self.num_tokens, maximum=MAX_DRAFT_TOKENS)
        if not 0 <= self.min_confidence <= 1:
            raise ValueError(f"`min_confidence` must be from 0 to 1, got {self.min_confidence}.")


@dataclasses.dataclass(frozen=True)
class PromptLookup:
    """Proposes the `num_tokens` that followed the row's last few tokens when they came before."""

    num_tokens: int = 4

    def __post_init__(self) -> None:
        count("num_tokens", self.num_tokens, maximum=MAX_DRAFT_TOKENS)


def checked_draft_length(
    draft: Draft | PromptLookup | None, infos: Sequence[ModelInfo], limit: int | None
) -> int:
    """How many tokens to draft, for the target and any draft model, whose `infos` these are."""
    if draft is None:
        return 0
    # The check is one call, which must fit the model's block size.
    most = MAX_DRAFT_TOKENS if limit is None else (limit - 1) // (1 + infos[0].is_recurrent)
    num_tokens = min(int(draft.num_tokens), most)
    if abs(infos[-1].vocabulary - infos[0].vocabulary) > _MOST_PADDING:
        raise ValueError(
            f"The draft model has a vocabulary of {infos[-1].vocabulary} and the target one of "
            f"{infos[0].vocabulary}, so their ids differ. Use a draft with the same tokenizer."
        )
    for name, info in zip(("target", "draft"), infos, strict=False):
        refeeds = info.is_recurrent and name == "target"
        back = check_width(num_tokens, True) if refeeds else num_tokens
        for path, entry in info.entries.items():
            if entry.holds_keys and entry.rewind_limit is not None and entry.rewind_limit < back:
                raise ValueError(
                    f"Rejecting {num_tokens} drafts rewinds the cache by {back}, but the {name}'s "
                    f"ring at '{path}' has `rewind_slack={entry.rewind_limit}`. Raise that, or "
                    "lower `num_tokens`."
                )
    return num_tokens

"""The keyword options of `TextModel`'s methods, and the checks of those that are its own."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Protocol, TypeAlias

import numpy as np
from jaxtyping import Int

from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.core.checks import to_host
from flax_cached_attn.errors import CacheError
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.generation.options import GenerateOptions, Keywords, ModelOptions
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.sampling import row_options
from flax_cached_attn.sampling.options import Integers, SamplingOptions
from flax_cached_attn.text import grammars

Schema: TypeAlias = Mapping[str, Any] | str | type


class TextDraft(Protocol):
    """A `TextModel` that drafts for another."""

    model: Any
    variables: Any

    def encode(self, prompt: str) -> list[int]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(GenerateOptions):
    """The options of `generate`, `chat` and `stream`: those of `fca.generate`, and more.

    A grammar serves all prompts, or is a list with a grammar or `None` for each.
    """

    max_new_tokens: Annotated[
        Integers | None, "For all prompts or for each. By default 200, or as many as fit."
    ] = None
    stop: Annotated[
        str | Sequence[str] | None, "The text ends before the first of these that appears."
    ] = None
    skip_special_tokens: Annotated[
        bool, "`False` keeps special tokens in the text, but for the final EOS."
    ] = True
    json_schema: Annotated[
        Schema | Sequence[Schema | None] | None,
        "The answer is JSON that fits this schema: a mapping, JSON text or a pydantic class.",
    ] = None
    regex: Annotated[
        str | Sequence[str | None] | None, "The whole answer matches this regular expression."
    ] = None
    choices: Annotated[
        Sequence[str] | Sequence[Sequence[str] | None] | None, "The answer is one of these strings."
    ] = None
    grammar: Annotated[
        str | Sequence[str | None] | None,
        "The answer follows this grammar, in llguidance's Lark syntax or in GBNF.",
    ] = None
    tools: Annotated[
        Sequence[Mapping[str, Any]] | None, "The JSON schemas of what the assistant may call."
    ] = None
    continue_final_message: Annotated[
        bool | str, "`True` goes on with the last message; a string names its field."
    ] = False
    template_variables: Annotated[
        Keywords, 'More for the chat template, such as `{"enable_thinking": False}`.'
    ] = None
    draft: Annotated[
        Draft | PromptLookup | TextDraft | None,
        "Decodes speculatively. The distribution does not change.",
    ] = None  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextScoreOptions(ModelOptions):
    """The options of `TextModel.score`: those of `fca.score` that hold for all pairs alike."""

    temperature: Annotated[float, "Divides the logits."] = 1.0
    entropy: Annotated[bool, "Whether to give the entropy at each token too."] = False
    prefix_cache: Annotated[PrefixCache | None, "Keeps contexts from call to call."] = None


def check_only_text(options: Mapping[str, Any]) -> None:
    for name in filter(options.get, ("return_cache", "has_aux")):
        raise ValueError(
            f"The text methods return only text, so they take no `{name}`. To reuse earlier "
            "work, pass a `prefix_cache`; for more, call `generate(text.model, text.variables, "
            "[text.encode(prompt)], ...)`."
        )


def stop_strings(stop: Any) -> list[str]:
    if stop is None or (isinstance(stop, str) and not stop):
        return []
    is_several = isinstance(stop, Iterable) and not isinstance(stop, str | Mapping)
    stops = list(stop) if is_several else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"`stop` must be a non-empty string or a list of them, got {stop!r:.80}.")
    return stops


def template_variables(options: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
    """The options that are meant for the chat template."""
    variables = dict(options.get("template_variables") or {})
    for name in ("tools", "continue_final_message"):
        if (value := options.get(name)) is not None:
            if value and not is_chat:
                raise TypeError(f"`{name}` is for the chat template. Pass messages, not a text.")
            variables[name] = value
    return variables


def grammars_of_each(options: Mapping[str, Any], prompts: int) -> list[dict[str, Any]]:
    """For each prompt, its value of each option that gives a grammar."""
    chosen: list[dict[str, Any]] = [{} for _ in range(prompts)]
    for kind in grammars.KINDS:
        value = options.get(kind)
        values: Any = value if grammars.is_one_for_each(kind, value) else [value] * prompts
        if len(values) != prompts:
            raise ValueError(
                f"`{kind}` is a list of {len(values)}, but the prompts number {prompts}. Give one "
                "for all, or one for each; `None` leaves an answer free."
            )
        for own, value in zip(chosen, values, strict=True):
            own[kind] = value
    return chosen


def ends_of_rows(
    options: Mapping[str, Any], prompts: int, samples: int
) -> list[tuple[int | None, list[int]]]:
    """For each sample of each prompt, the `max_new_tokens` that was asked for and the EOS ids."""
    asked, eos = (
        options.get("max_new_tokens"),
        SamplingOptions(eos_id=options["eos_id"], temperature=0),
    )
    rows, _ = row_options.parse(eos, 0 if asked is None else asked, prompts, samples)
    return [
        (None if asked is None else new, [i for i in ids if i != row_options.NO_ID])
        for new, ids in zip(rows.max_new_tokens.tolist(), rows.eos_ids.tolist(), strict=True)
    ]


def held_tokens(cache: Any, prompts: int, is_chat: bool) -> Int[np.ndarray, " prompts"]:
    """How many tokens come before each prompt, in the `cache` that it continues."""
    if cache is None:
        return np.zeros(prompts, int)
    held = to_host(cache_lengths(cache))
    if held.shape != (prompts,):
        raise CacheError(
            f"`cache` has batch shape {held.shape}, but there are {prompts} prompts. "
            "Choose or repeat its rows with `select_rows`."
        )
    if is_chat and held.any():
        raise ValueError(
            "A conversation is encoded from its start, so it cannot continue a `cache` that "
            "already holds tokens. Leave `cache` out: `prefix_cache` reuses the earlier turns."
        )
    return held

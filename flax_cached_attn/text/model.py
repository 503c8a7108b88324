"""`TextModel`: a checkpoint with its tokenizer."""

import functools
import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from jaxtyping import Int

from flax_cached_attn._checks import count, to_host
from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.errors import CacheError
from flax_cached_attn.generation.drafts import Draft
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.models.decoder import Decoder
from flax_cached_attn.models.formats import read_config
from flax_cached_attn.models.loading import load_from
from flax_cached_attn.models.source import Source
from flax_cached_attn.text import limits
from flax_cached_attn.text.answers import Answers, Row
from flax_cached_attn.text.chat import TEMPLATE_FILE, Messages, find_templates, render_chat
from flax_cached_attn.text.generation_config import read_token_ids
from flax_cached_attn.text.pieces import Pieces
from flax_cached_attn.text.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 200
Stop = str | Sequence[str]


class TextModel:
    """Text in and text out. Make one with `TextModel.load`.

    Its methods take the options of `generate`, except `return_cache`, and these:

    - `max_new_tokens`: by default 200, or as many as the model has positions for after a prompt.
    - `stop`: a string or several. The text ends before the first that appears.
    - `skip_special_tokens`: `False` keeps special tokens in the text, but for the final EOS.
    - `draft`: may also be another `TextModel`.
    - `tools`: the JSON schemas of the functions that the assistant may call.
    - `continue_final_message`: `True` goes on with the last message instead of answering it.
    - `template_variables`: for the chat template, such as `{"enable_thinking": False}`.

    Attributes:
        model: The linen module.
        variables: Its variables.
        eos_ids: What ends a text.
        chat_template: Its Jinja source, or `None`.
        prefix_cache: Keeps earlier turns for `chat`, in up to 1 GiB. Replace it, or set `None`.
    """

    def __init__(self, source: Source, dtype: Any, **options: Any) -> None:
        config = read_config(source)
        self._source = source
        self._tokenizer = Tokenizer(source, str(config.get("model_type")))
        self._templates = find_templates(source, self._tokenizer)
        self.chat_template = self._templates.get("default")
        bos_ids, eos_ids = read_token_ids(source, config)
        self.model, self.variables = load_from(source, dtype, **options)
        self.prefix_cache: PrefixCache | None = PrefixCache(max_bytes=2**30)

        self._bos_ids = self._usable_ids("bos_token", bos_ids)[:1]
        self.eos_ids = tuple(sorted(set(self._usable_ids("eos_token", eos_ids))))
        if self.chat_template is None and source.is_unknown(TEMPLATE_FILE):
            warnings.warn(
                f"The hub cannot be reached, and its cache does not say whether '{source.name}' "
                f"has a {TEMPLATE_FILE}. Until it is loaded with a connection, it cannot chat.",
                stacklevel=3,
            )

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        *,
        revision: str | None = None,
        mesh: Any = None,
        cache_dtype: Any = None,
        backend: str = "auto",
    ) -> "TextModel":
        """Takes the arguments of `models.load`."""
        source = Source(name_or_folder, revision)
        return cls(source, dtype, mesh=mesh, cache_dtype=cache_dtype, backend=backend)

    def encode(
        self, prompt: str | Messages, template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of a text, or of a conversation.

        `tools` and `continue_final_message` go among the `template_variables`.
        """
        return self._encode(prompt, template_variables or {})

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of some ids."""
        return self._tokenizer.decode(ids, skip_special_tokens)

    @overload
    def generate(self, text_or_texts: str, **options: Any) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, text_or_texts: Sequence[str], **options: Any) -> list[str]: ...
    def generate(self, text_or_texts: str | Sequence[str], **options: Any) -> str | list[str]:
        """Continues a text, or each of a list. With `num_samples` the result is always a list."""
        single = isinstance(text_or_texts, str)
        texts: Any = [text_or_texts] if single else text_or_texts
        if (
            not isinstance(texts, Sequence)
            or not texts
            or not all(isinstance(t, str) for t in texts)
        ):
            raise TypeError(f"Expected a string or a list of them, got {text_or_texts!r:.80}.")
        answers = self._texts(texts, options)
        return answers[0] if single and len(answers) == 1 else answers

    def chat(self, messages: Messages, **options: Any) -> Any:
        """The assistant's next message; with `num_samples`, a list of them."""
        if isinstance(messages, str):
            raise TypeError("`chat` takes messages, such as [{'role': 'user', 'content': 'Hi'}].")
        answers = self._texts([messages], options)
        return answers[0] if len(answers) == 1 else answers

    def stream(self, prompt: str | Messages, **options: Any) -> Generator[str, None, None]:
        """Yields, in pieces, what `generate` returns for a text or `chat` for messages."""
        if options.get("num_samples", 1) != 1:
            raise ValueError("`stream` yields one text, so it takes no `num_samples`.")
        return (pieces[0] for pieces in self._answers([prompt], options) if pieces[0])

    def _usable_ids(self, role: str, configured: list[int]) -> list[int]:
        """The tokenizer's id for a role and then the config's, as far as the model has them."""
        own = self._tokenizer.id_of(self._tokenizer.named.get(role, ""))
        return [
            i for i in (own, *configured) if i is not None and 0 <= i < self.model.config.vocabulary
        ]

    def _encode(
        self,
        prompt: str | Messages,
        variables: Mapping[str, Any],
        positions: int | None = None,
        framed: bool = True,
    ) -> list[int]:
        """With `positions`, a text that is far longer is refused before it is tokenized whole."""
        tokenizer, chat = self._tokenizer, None
        if isinstance(prompt, str):
            limits.check_size(len(text := prompt))
        else:
            chat = render_chat(self._template(variables), tokenizer, prompt, variables)
            text = chat.mask.undo(chat.text)
        if positions is not None:
            limits.check_may_fit(text, tokenizer.encode, positions)
        if chat is None:
            return tokenizer.encode(text, framed=framed)
        # The template writes the BOS itself, if the model wants one.
        return tokenizer.encode_masked(chat.text, chat.controls, chat.mask.undo)

    def _template(self, variables: Mapping[str, Any]) -> str:
        replaced = self.chat_template != self._templates.get("default")
        if variables.get("tools") is not None and "tool_use" in self._templates and not replaced:
            return self._templates["tool_use"]
        if self.chat_template is not None:
            return self.chat_template
        if self._templates and not replaced:
            raise ValueError(
                f"This model's chat templates are named {', '.join(self._templates)}, and none is "
                "the default. Assign the source of one to `chat_template`."
            )
        self._source.require_known(TEMPLATE_FILE)
        raise ValueError("This model has no chat template. Give it plain text to continue.")

    def _positions(self, draft: Any = None) -> int:
        """How many tokens a prompt and its answer may have together."""
        positions = self.model.config.positions
        if isinstance(draft, Draft) and isinstance(draft.model, Decoder):
            return min(positions, draft.model.config.positions)
        return positions

    def _texts(self, prompts: Sequence[str | Messages], options: dict[str, Any]) -> list[str]:
        steps = self._answers(prompts, options, streamed=bool(options.get("stop")))
        return ["".join(row) for row in zip(*steps, strict=True)]

    def _answers(
        self, prompts: Sequence[str | Messages], options: dict[str, Any], streamed: bool = True
    ) -> Answers:
        """Takes the text layer's own options out, and leaves the rest for `generate`."""
        options, is_chat = dict(options), not isinstance(prompts[0], str)
        stops = _stop_strings(options.pop("stop", None))
        skip = options.pop("skip_special_tokens", True)
        variables = _template_variables(options, is_chat)
        held = _held_tokens(options, len(prompts), is_chat)
        if is_chat and options.get("cache") is None:
            options.setdefault("prefix_cache", self.prefix_cache)
        if isinstance(options.get("draft"), TextModel):
            options["draft"] = self._as_draft(options["draft"])

        positions = self._positions(options.get("draft"))
        ids = [
            self._encode(prompt, variables, positions, framed=not before)
            or ([] if before else self._bos_ids)
            for prompt, before in zip(prompts, held, strict=True)
        ]
        if (new := options.pop("max_new_tokens", None)) is None:
            room = positions - held - [len(row) for row in ids]
            most = np.clip(room, 1, DEFAULT_NEW_TOKENS).tolist()
        else:
            most = [count("max_new_tokens", new, minimum=0)] * len(ids)

        eos_ids = options.setdefault("eos_id", self.eos_ids)
        if isinstance(eos_ids, Iterable) and not hasattr(eos_ids, "shape"):
            eos_ids = options["eos_id"] = list(eos_ids)
        decode = functools.partial(self.decode, skip_special_tokens=skip)
        skipped = self._tokenizer.special if skip else {}
        # A new message does not begin with the space that joins it to the prompt.
        new_message = is_chat and not variables.get("continue_final_message")
        samples = count("num_samples", options.get("num_samples", 1))

        def row(number: int) -> Row:
            pieces = Pieces(decode, () if new_message else ids[number], stops, skipped)
            return Row(number, pieces, _eos_ids_of(number, eos_ids))

        rows = (row(number) for number in range(len(ids)) for _ in range(samples))
        return Answers(self.model, self.variables, ids, most, rows, options, streamed)

    def _as_draft(self, other: "TextModel", num_tokens: int = 4) -> Draft:
        ours, theirs = self._tokenizer.vocabulary(), other._tokenizer.vocabulary()
        if any(ours.get(token, number) != number for token, number in theirs.items()):
            raise ValueError(
                "The draft model's tokenizer gives other ids than the target's, so its guesses "
                "would mean nothing. Use a draft from the same family, or prompt lookup."
            )
        return Draft(other.model, other.variables, num_tokens)


def _stop_strings(stop: Stop | None) -> list[str]:
    stops: list[Any] = (
        list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    )
    if stop and not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"`stop` must be a non-empty string or a list of them, got {stop!r}.")
    return [text for text in stops if text]


def _template_variables(options: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """Takes what is meant for the chat template out of `options`."""
    variables = dict(options.pop("template_variables", None) or {})
    for name in ("tools", "continue_final_message"):
        if (value := options.pop(name, None)) is not None:
            if value and not is_chat:
                raise TypeError(f"`{name}` is for the chat template. Pass messages, not a text.")
            variables[name] = value
    return variables


def _held_tokens(
    options: Mapping[str, Any], batch: int, is_chat: bool
) -> Int[np.ndarray, " batch"]:
    """How many tokens come before each prompt, in the `cache` that it continues."""
    if options.get("return_cache"):
        raise ValueError(
            "The text methods return only text, so they take no `return_cache`. To reuse earlier "
            "work, pass a `prefix_cache`; for the cache itself, call `generate(text.model, "
            "text.variables, [text.encode(prompt)], ...)`."
        )
    if options.get("cache") is None:
        return np.zeros(batch, int)
    held = to_host(cache_lengths(options["cache"]))
    if held.shape != (batch,):
        raise CacheError(
            f"`cache` has batch shape {held.shape}, but there are {batch} prompts. "
            "Choose or repeat its rows with `select_rows`."
        )
    if is_chat and held.any():
        raise ValueError(
            "A conversation is encoded from its start, so it cannot continue a `cache` that "
            "already holds tokens. Leave `cache` out: `prefix_cache` reuses the earlier turns."
        )
    return held


def _eos_ids_of(prompt: int, eos_id: Any) -> list[int]:
    """A prompt's EOS ids, from any form that `generate` has accepted."""
    given = to_host(eos_id).tolist() if hasattr(eos_id, "shape") else eos_id
    if not isinstance(given, list):
        return [] if given is None else [given]
    if given and np.ndim(given[0]):
        given = given[prompt % len(given)]
    return [int(i) for i in given]

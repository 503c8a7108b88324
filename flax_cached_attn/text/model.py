"""`TextModel`: a checkpoint with its tokenizer."""

import contextlib
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from flax_cached_attn._checks import to_host
from flax_cached_attn.generation.drafts import Draft
from flax_cached_attn.generation.generate import generate, stream
from flax_cached_attn.generation.prefix import PrefixCache
from flax_cached_attn.generation.result import FinishReason
from flax_cached_attn.models.loading import load_from
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.chat import Messages, encode_chat, find_template
from flax_cached_attn.text.pieces import Pieces
from flax_cached_attn.text.tokenizer import Tokenizer

DEFAULT_NEW_TOKENS = 200
Stop = str | Sequence[str]


class TextModel:
    """Text in and text out. Make one with `TextModel.load`.

    Its methods take the options of `generate`, and these:

    - `max_new_tokens`: by default 200, or as many as the model has positions for.
    - `stop`: a string or several. The text ends before the first that appears.
    - `draft`: may also be another `TextModel`.
    - `template_variables`: for the chat template, such as `{"enable_thinking": False}`.

    Attributes:
        model: The linen module.
        variables: Its variables.
        eos_ids: What ends a text.
        chat_template: Its Jinja source, or `None`.
        prefix_cache: Keeps earlier turns for `chat`, in up to 1 GiB. Replace it, or set `None`.
    """

    def __init__(self, source: Source, dtype: Any, **options: Any) -> None:
        config = source.json("config.json")
        self._tokenizer = Tokenizer(source, str(config.get("model_type")))
        self.chat_template = find_template(source, self._tokenizer)
        self.model, self.variables = load_from(source, dtype, **options)
        self.prefix_cache: PrefixCache | None = PrefixCache(max_bytes=2**30)

        given = source.json("generation_config.json", optional=True).get("eos_token_id")
        given = config.get("eos_token_id") if given is None else given
        ids = given if isinstance(given, list) else [given]
        ids.append(self._tokenizer.id_of(self._tokenizer.named.get("eos_token", "")))
        vocabulary = range(self.model.config.vocabulary)
        self.eos_ids = tuple(sorted({i for i in ids if type(i) is int and i in vocabulary}))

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
        """The ids that the model is given for a text, or for a conversation."""
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        if self.chat_template is None:
            raise ValueError("This model has no chat template. Give it plain text to continue.")
        return encode_chat(self.chat_template, self._tokenizer, prompt, template_variables or {})

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without control tokens."""
        return self._tokenizer.decode(ids)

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
        answers = self._answers(texts, options)
        return answers[0] if single and len(answers) == 1 else answers

    def chat(self, messages: Messages, **options: Any) -> Any:
        """The assistant's next message; with `num_samples`, a list of them."""
        if isinstance(messages, str):
            raise TypeError("`chat` takes messages, such as [{'role': 'user', 'content': 'Hi'}].")
        answers = self._answers([messages], options)
        return answers[0] if len(answers) == 1 else answers

    def stream(self, prompt: str | Messages, **options: Any) -> Generator[str, None, None]:
        """Yields, in pieces, what `generate` returns for a text or `chat` for messages."""
        if options.get("num_samples", 1) != 1:
            raise ValueError("`stream` yields one text, so it takes no `num_samples`.")
        return (pieces[0] for pieces in self._steps([prompt], options) if pieces[0])

    def _answers(self, prompts: Sequence[str | Messages], options: dict[str, Any]) -> list[str]:
        if options.get("stop"):
            return ["".join(row) for row in zip(*self._steps(prompts, options), strict=True)]
        ids, rows, options = self._prepare(prompts, options)
        result = generate(self.model, self.variables, ids, **options)
        if (to_host(result.finish_reason) == FinishReason.NON_FINITE).any():
            raise FloatingPointError("The model's logits were not finite. Try `dtype='float32'`.")
        ends = options["eos_id"]
        return [
            "".join(row.add(token) for token in tokens[:length] if token not in ends) + row.finish()
            for row, tokens, length in zip(
                rows, to_host(result.tokens).tolist(), to_host(result.lengths), strict=True
            )
        ]

    def _steps(
        self, prompts: Sequence[str | Messages], options: dict[str, Any]
    ) -> Generator[list[str], None, None]:
        """For each token, every row's new text; and at the end, whatever was held back."""
        ids, rows, options = self._prepare(prompts, options)
        columns = stream(self.model, self.variables, ids, **options)

        def produce() -> Generator[list[str], None, None]:
            ended = np.zeros(len(rows), bool)
            with contextlib.closing(columns):
                for column in columns:
                    ended |= np.isin(column, options["eos_id"]) | (column < 0)
                    tokens = zip(rows, column.tolist(), ended, strict=True)
                    yield ["" if over else row.add(token) for row, token, over in tokens]
                    if (ended | [row.stopped for row in rows]).all():
                        break
            yield [row.finish() for row in rows]

        return produce()

    def _prepare(
        self, prompts: Sequence[str | Messages], options: dict[str, Any]
    ) -> tuple[list[list[int]], list[Pieces], dict[str, Any]]:
        options = options | {"pad_id": -1}
        stop = options.pop("stop", None) or ()
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"`stop` must be a non-empty string or a list of them, got {stop!r}.")
        variables = options.pop("template_variables", None)
        ids = [self.encode(prompt, variables) for prompt in prompts]
        is_chat = not isinstance(prompts[0], str)

        ends = options.get("eos_id", self.eos_ids)
        options["eos_id"] = (
            [] if ends is None else list(ends) if isinstance(ends, Iterable) else [ends]
        )
        if is_chat and "cache" not in options:
            options.setdefault("prefix_cache", self.prefix_cache)
        positions = self.model.config.positions
        if isinstance(draft := options.get("draft"), TextModel):
            options["draft"] = self._as_draft(draft)
            positions = min(positions, draft.model.config.positions)
        if options.get("max_new_tokens") is None:
            options["max_new_tokens"] = max(
                1, min(DEFAULT_NEW_TOKENS, positions - max(map(len, ids)))
            )
        rows = [
            Pieces(self.decode, () if is_chat else prompt, stops)
            for prompt in ids
            for _ in range(options.get("num_samples", 1))
        ]
        return ids, rows, options

    def _as_draft(self, other: "TextModel", num_tokens: int = 4) -> Draft:
        ours, theirs = self._tokenizer.vocabulary(), other._tokenizer.vocabulary()
        if any(ours.get(token, number) != number for token, number in theirs.items()):
            raise ValueError(
                "The draft model's tokenizer gives other ids than the target's, so its guesses "
                "would mean nothing. Use a draft from the same family, or prompt lookup."
            )
        return Draft(other.model, other.variables, num_tokens)

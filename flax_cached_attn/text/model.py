"""`TextModel`: a model with its tokenizer."""

import contextlib
import functools
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from flax_cached_attn.core.checks import is_list
from flax_cached_attn.decoding.result import Scores
from flax_cached_attn.decoding.sizes import copies_of_each
from flax_cached_attn.generation.drafts import Draft
from flax_cached_attn.generation.options import with_options
from flax_cached_attn.model.protocol import Variables, adapt
from flax_cached_attn.models.adapter import open_model
from flax_cached_attn.models.encoder_decoder import EncoderDecoder
from flax_cached_attn.models.formats import read_config
from flax_cached_attn.models.loading import load_from
from flax_cached_attn.models.source import Source
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.text import generation_config, grammars, limits, scheduling, scoring
from flax_cached_attn.text import options as text_options
from flax_cached_attn.text.answers import Answer, Completion, finished, naming_prompt
from flax_cached_attn.text.chat import TEMPLATE_FILE, Messages, find_templates, render_chat
from flax_cached_attn.text.grammars.vocabulary import Vocabulary
from flax_cached_attn.text.options import TextOptions, TextScoreOptions
from flax_cached_attn.text.pieces import Pieces
from flax_cached_attn.text.tokenizer import Encoded, Tokenizer
from flax_cached_attn.text.tokenizer_files import has_tokenizer, source_of

if TYPE_CHECKING:
    import tokenizers


class TextModel:
    """Text in and text out. Make one with `TextModel.load` or `TextModel.wrap`.

    Attributes:
        model: The linen or NNX module.
        variables: Its variables; `None` for an NNX module.
        eos_ids: What ends a text.
        chat_template: Its Jinja source, or `None`.
        generation_config: The checkpoint's settings that change a greedy answer, under
            transformers' names. Each is applied or refused; delete one to go without it.
        prefix_cache: Keeps earlier turns for `chat`, in up to 1 GiB. Replace it, or set `None`.
    """

    model: Any
    variables: Any

    def __init__(
        self, source: Source, config: Mapping[str, Any], adapter: Source | None = None
    ) -> None:
        """Reads all but the model, so that a fault here shows before any weights are loaded.

        An adapter's tokenizer, templates and settings for generation replace those of its base.
        """
        if adapter:
            adapter.require_known("tokenizer_config.json", TEMPLATE_FILE, generation_config.FILE)
        self._source = adapter if adapter and has_tokenizer(adapter) else source
        self._tokenizer = Tokenizer(self._source, str(config.get("model_type")))
        of_adapter = adapter and find_templates(adapter, None)
        self._templates = of_adapter or find_templates(self._source, self._tokenizer)
        self.chat_template = self._templates.get("default")
        self.prefix_cache: PrefixCache | None = PrefixCache(max_bytes=2**30)
        of_settings = adapter if adapter and adapter.has(generation_config.FILE) else source
        self._settings, self.generation_config = generation_config.read(of_settings, config)
        self._bos_ids = self._ids_of("bos_token")
        self.eos_ids = tuple(sorted(set(self._ids_of("eos_token"))))

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str] | None = None,
        dtype: Any = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        mesh: Any = None,
        cache_dtype: Any = None,
        backend: str = "auto",
        weights: str | None = None,
    ) -> "TextModel":
        """Takes the arguments of `models.load`."""
        source, lora = open_model(name_or_folder, adapter, revision)
        of_adapter = lora.source if lora else None
        text = cls(source, read_config(source, of_adapter), of_adapter)
        fields: dict[str, Any] = {"cache_dtype": cache_dtype, "backend": backend}
        text.model, text.variables = load_from(
            source, lora, dtype, mesh=mesh, weights=weights, **fields
        )
        size = text.model.config.vocabulary
        text._bos_ids = [i for i in text._bos_ids if i < size]
        text.eos_ids = tuple(i for i in text.eos_ids if i < size)
        return text

    @classmethod
    def wrap(
        cls,
        model: Any,
        variables: "Variables | str | os.PathLike[str] | tokenizers.Tokenizer | None" = None,
        tokenizer: "str | os.PathLike[str] | tokenizers.Tokenizer | None" = None,
    ) -> "TextModel":
        """Gives your own model the text methods.

        Args:
            model: A linen or NNX module, as for `fca.generate`.
            variables: A linen module's variables. Leave it out for an NNX module.
            tokenizer: A hub name or a folder, which also gives the EOS ids and the chat template;
                or a `tokenizers.Tokenizer`, after which you assign `eos_ids` and `chat_template`.
        """
        given: Any = variables
        if tokenizer is None and not isinstance(variables, Mapping):
            given, tokenizer = None, variables
        adapt(model, given)
        source = source_of(tokenizer)
        text = cls(source, source.json("config.json", optional=True))
        text.model, text.variables, text.generation_config = model, given, {}
        return text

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
    def generate(self, text_or_texts: str, **options: Any) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, text_or_texts: Sequence[str], **options: Any) -> list[Answer]: ...
    @with_options(TextOptions)  # type: ignore[misc]
    def generate(self, text_or_texts: str | Sequence[str], **options: Any) -> Answer | list[Answer]:
        """Continues a text, or each of a list. With `num_samples` the result is always a list.

        Args:
            text_or_texts: The prompt, or several.
        """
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

    @overload
    def chat(self, messages: Messages, **options: Any) -> Answer: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[Answer]: ...
    @with_options(TextOptions)  # type: ignore[misc]
    def chat(
        self, messages: Messages | Sequence[Messages], **options: Any
    ) -> Answer | list[Answer]:
        """The assistant's next message, or that of each of a list of conversations.

        Args:
            messages: A conversation, or several. With `num_samples` the result is always a list.
        """
        single = not (is_list(messages) and messages and is_list(messages[0]))
        conversations: Any = [messages] if single else messages
        if any(isinstance(conversation, str) for conversation in conversations):
            raise TypeError("`chat` takes messages, such as [{'role': 'user', 'content': 'Hi'}].")
        answers = self._answers(conversations, options)
        return answers[0] if single and len(answers) == 1 else answers

    @with_options(TextOptions)
    def stream(self, prompt: str | Messages, **options: Any) -> Generator[str, None, Answer]:
        """Yields, in pieces, what `generate` returns for a text or `chat` for messages.

        The generator returns the whole answer, as in `answer = yield from text.stream(prompt)`.

        Args:
            prompt: A text, or a conversation.
        """
        if options.get("num_samples", 1) != 1:
            raise ValueError("`stream` yields one text, so it takes no `num_samples`.")
        completions, steps = self._start([prompt], options)

        def pieces() -> Generator[str, None, Answer]:
            with contextlib.closing(steps):
                yield from (piece for _, piece in steps if piece)
            return finished(completions)[0]

        return pieces()

    @with_options(TextScoreOptions)
    def score(
        self, contexts: str | Sequence[str], continuations: str | Sequence[str], **options: Any
    ) -> Scores:
        """How likely the model finds each continuation after its context.

        Each pair is joined and then split into tokens, as lm-evaluation-harness does. So a space
        at the end of a context is scored with the continuation.

        Args:
            contexts: A text for each continuation, or one for all. An empty one stands for the BOS.
            continuations: A text for each context, or one for all.
        """
        pairs = scoring.encoded_pairs(self, contexts, continuations)
        with scheduling.progress_bar(len(pairs), len(pairs) > 1, unit="text") as bar:
            return scoring.score_pairs(self, pairs, options, bar.update)

    def _answers(
        self, prompts: Sequence[str | Messages], options: Mapping[str, Any]
    ) -> list[Answer]:
        completions, steps = self._start(prompts, options, streamed=False)
        bar = scheduling.progress_bar(len(completions), shown=len(prompts) > 1)
        with bar, contextlib.closing(steps):
            for completion, _ in steps:
                if completion.error:
                    break
                if completion.finish_reason is not None:
                    bar.update()
        return finished(completions)

    def _start(
        self, prompts: Sequence[str | Messages], options: Mapping[str, Any], streamed: bool = True
    ) -> tuple[list[Completion], scheduling.Steps]:
        """Checks everything. The work is done as the steps are taken."""
        options = self._with_defaults(options)
        if not isinstance(prompts[0], str) and options.get("cache") is None:
            options.setdefault("prefix_cache", self.prefix_cache)
        if isinstance(options.get("draft"), TextModel):
            options["draft"] = self._as_draft(options["draft"])

        completions = self._completions(prompts, options)
        if not scheduling.needs_engine(completions, options):
            model = self.model, self.variables
            return completions, scheduling.run_as_batch(*model, completions, options, streamed)
        engine = self._engine(options)
        engine.resize(len(completions), max(completion.length for completion in completions))
        engine.add(completions, options)
        return completions, engine.run(streamed)

    def _with_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        text_options.check_only_text(options)
        options = {"eos_id": self.eos_ids, **options}
        if isinstance(ids := options["eos_id"], Iterable) and not hasattr(ids, "shape"):
            options["eos_id"] = list(ids)
        return generation_config.applied(self.generation_config, options)

    def _engine(self, options: Mapping[str, Any]) -> scheduling.TextEngine:
        length = self._context_length(options)
        return scheduling.TextEngine(self.model, self.variables, options, length)

    def _completions(
        self, prompts: Sequence[str | Messages], options: Mapping[str, Any]
    ) -> list[Completion]:
        """One for each sample of each prompt. The prompts are all texts or all conversations."""
        if has_encoder := isinstance(self.model, EncoderDecoder):
            _check_encoder_options(options)
        is_chat, context_length = not isinstance(prompts[0], str), self._context_length(options)
        variables = text_options.template_variables(options, is_chat)
        held = text_options.held_tokens(options.get("cache"), len(prompts), is_chat).tolist()
        stops = text_options.stop_strings(options.get("stop"))
        own_stops = text_options.stop_strings(self.generation_config.get("stop_strings"))
        grammar_options = text_options.grammars_of_each(options, len(prompts))
        skip = options.get("skip_special_tokens", True)
        skipped = self._tokenizer.special if skip else {}
        decode = functools.partial(self.decode, skip_special_tokens=skip)
        # A new message does not begin with the space that joins it to the prompt.
        new_message = is_chat and not variables.get("continue_final_message")
        samples = copies_of_each("num_samples", options.get("num_samples", 1), len(prompts))
        ends = text_options.ends_of_rows(options, len(prompts), samples)

        completions = []
        for number, (prompt, before) in enumerate(zip(prompts, held, strict=True)):
            with naming_prompt(number, len(prompts)):
                most = limits.MAX_SOURCE_TOKENS if has_encoder else context_length
                ids = self._encode(prompt, variables, most, framed=not before)
                if not (ids := ids or ([] if before else self._bos_ids[:1])):
                    raise ValueError(f"Prompt {number} is empty. Give it some text.")
                source = ids if has_encoder else []
                if has_encoder:
                    limits.check_source(len(source))
                    start = generation_config.token_ids(self._settings, "decoder_start_token_id")
                    ids = start or [self.model.config.start_id]
                grammar = grammars.definition(grammar_options[number] | {"stop": stops})
                context = () if new_message or source else ids
                for asked, eos_ids in ends[number * samples : (number + 1) * samples]:
                    matcher, pieces = None, Pieces(decode, context, stops or own_stops, skipped)
                    if grammar:
                        opens = not self.decode(context)
                        matcher = self._grammars.matcher(grammar, eos_ids, opens)
                        pieces = Pieces(matcher.decode, (), (), skipped)
                    completion = Completion(
                        prompt=ids,
                        source=source,
                        max_new_tokens=limits.new_tokens(asked, before + len(ids), context_length),
                        eos_ids=eos_ids,
                        pieces=pieces,
                        matcher=matcher,
                        settings=self.generation_config,
                    )
                    completions.append(completion)
        return completions

    @functools.cached_property
    def _grammars(self) -> grammars.Compiler:
        return grammars.Compiler(Vocabulary(self._tokenizer))

    def _ids_of(self, role: str) -> list[int]:
        """The tokenizer's id for a role such as `eos_token`, and then the config's."""
        own = self._tokenizer.id_of(self._tokenizer.named.get(role, ""))
        configured = generation_config.token_ids(self._settings, f"{role}_id")
        return [i for i in (own, *configured) if i is not None and i >= 0]

    def _encode(
        self,
        prompt: str | Messages,
        variables: Mapping[str, Any],
        positions: int | None = None,
        framed: bool = True,
    ) -> list[int]:
        """With `positions`, a text that is far longer is refused before it is tokenized whole."""
        tokenizer, chat = self._tokenizer, None
        if isinstance(prompt, Encoded):
            return prompt.ids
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
        raise ValueError(
            "This model has no chat template. Give it plain text to continue, or "
            "assign a template to `chat_template`."
        )

    def _context_length(self, options: Mapping[str, Any]) -> int | None:
        """How many tokens a prompt and its answer may have together, if there is a limit."""
        found = [limits.context_length(self.model, self.variables, options)]
        if isinstance(draft := options.get("draft"), Draft):
            found.append(limits.context_length(draft.model, draft.variables, vars(draft)))
        return min(filter(None, found), default=None)

    def _as_draft(self, other: "TextModel", num_tokens: int = 4) -> Draft:
        ours, theirs = self._tokenizer.vocabulary(), other._tokenizer.vocabulary()
        if any(ours.get(token, number) != number for token, number in theirs.items()):
            raise ValueError(
                "The draft model's tokenizer gives other ids than the target's, so its guesses "
                "would mean nothing. Use a draft from the same family, or prompt lookup."
            )
        return Draft(other.model, other.variables, num_tokens)


def _check_encoder_options(options: Mapping[str, Any]) -> None:
    given = [name for name in ("cache", "row_kwargs") if options.get(name) is not None]
    if isinstance(options.get("draft"), Draft):
        given.append("draft")
    if given:
        raise ValueError(
            f"The text methods encode the source of an encoder-decoder themselves, so they take no "
            f"such `{given[0]}`. Use `model.prepare` and `fca.generate`."
        )

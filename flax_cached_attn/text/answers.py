"""`Answer`, the string that the text methods return, and `Completion`, an answer as it grows."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.errors import UnfinishedAnswerError
from flax_cached_attn.sampling.sampler import Sampler
from flax_cached_attn.text.dead_ends import DeadEnd
from flax_cached_attn.text.grammars.matcher import Matcher
from flax_cached_attn.text.pieces import Pieces


class Answer(str):
    """A string that also says how it was generated. What is made from it is a plain `str`.

    Attributes:
        finish_reason: `EOS`; `STOP`, at a stop string or the end of a grammar; or `LENGTH`, if
            its limit cut it short.
        tokens: The generated ids, including an EOS and those that spell a stop string.
        logprobs: Of each token, under the model's raw distribution.
        top_tokens: With `top_logprobs=k`, the `k` likeliest ids at each token; otherwise `None`.
        top_logprobs: Their log-probabilities.
    """

    finish_reason: FinishReason
    tokens: list[int]
    logprobs: list[float]
    top_tokens: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class Completion:
    """One answer to one prompt, from before its first token until it has ended.

    Attributes:
        prompt: The prompt's ids or, for an encoder-decoder, its start token.
        source: The prompt's ids, for an encoder-decoder.
        max_new_tokens: The most tokens that it may have.
        eos_ids: What ends it.
        pieces: Turns its tokens into text, and looks for stop strings.
        matcher: Its grammar, until it has ended.
        settings: The checkpoint's `generation_config`.
        sampler: The options of its row. With `vocabulary`, it is set by what runs the row, and
            read to explain a failure.
        vocabulary: How many logits the model gives.
        finish_reason: `None` until it has ended.
        error: Why it failed, if it did.
        unfinished_grammar: The option, such as `"regex"`, whose grammar its limit cut short.
    """

    prompt: Sequence[int]
    source: Sequence[int] = ()
    max_new_tokens: int
    eos_ids: Collection[int]
    pieces: Pieces
    matcher: Matcher | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sampler: Sampler | None = None
    vocabulary: int = 0
    text: str = ""
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    unfinished_grammar: str | None = None

    @property
    def length(self) -> int:
        """The most tokens that its row may come to hold."""
        return len(self.prompt) + self.max_new_tokens

    def add(self, tokens: Sequence[int], finish_reason: FinishReason | None = None) -> str:
        """Takes the next tokens, up to a stop string, and returns the text that is now certain."""
        piece = ""
        for token in tokens:
            self.tokens.append(token)
            if token in self.eos_ids:
                piece, finish_reason = piece + self.pieces.add_eos(token), FinishReason.EOS
                break
            piece += self.pieces.add(token)
            if self.pieces.stopped:
                break
        if finish_reason is None and len(self.tokens) >= self.max_new_tokens:
            finish_reason = FinishReason.LENGTH
        if finish_reason is not None or self.pieces.stopped:
            piece += self.pieces.finish()
            finish_reason = FinishReason.STOP if self.pieces.stopped else finish_reason
        self.text += piece
        if finish_reason is not None:
            self._end(finish_reason)
        return piece

    def add_scores(self, logprobs: Any, top_tokens: Any = None, top_logprobs: Any = None) -> None:
        """Takes what is reported beside the tokens that `add` has been given since the last."""
        kept = len(self.tokens) - len(self.logprobs)
        self.logprobs += map(float, logprobs[:kept])
        if top_tokens is not None and len(top_tokens) and len(top_tokens[0]):
            self.top_tokens, self.top_logprobs = self.top_tokens or [], self.top_logprobs or []
            self.top_tokens += [list(map(int, ids)) for ids in top_tokens[:kept]]
            self.top_logprobs += [list(map(float, scores)) for scores in top_logprobs[:kept]]

    def answer(self) -> Answer:
        answer = Answer(self.text)
        for name in Answer.__annotations__:
            setattr(answer, name, getattr(self, name))
        return answer

    def _end(self, reason: FinishReason) -> None:
        matcher, self.matcher = self.matcher, None
        if matcher and matcher.is_complete:
            # A pass over forced tokens draws one more, which is an EOS or, with none, a failure.
            if reason == FinishReason.EOS:
                self.tokens.pop()
            reason = FinishReason.STOP
        failed = reason == FinishReason.NON_FINITE
        if matcher and reason == FinishReason.LENGTH and not matcher.is_satisfied:
            self.unfinished_grammar = matcher.kind
        elif matcher and (fault := matcher.error if failed else matcher.fault(self.text)):
            self.error = ValueError(
                f"The answer cannot follow its `{matcher.kind}` after {len(self.tokens)} tokens: "
                f"{fault}. Simplify it, or allow other text there."
            )
        elif failed:
            assert self.sampler is not None
            self.error = DeadEnd(
                sampler=self.sampler,
                vocabulary=self.vocabulary,
                prompt=self.prompt,
                answer=self.tokens,
                matcher=matcher,
                settings=self.settings,
            ).error()
        self.finish_reason = reason


def finished(completions: Sequence[Completion]) -> list[Answer]:
    """Their answers. Raises if one has failed, or falls short of its grammar."""
    for number, completion in enumerate(completions):
        if completion.error:
            if len(completions) > 1:
                completion.error.add_note(f"This is answer {number} of the list, counting from 0.")
            raise completion.error
    answers = [completion.answer() for completion in completions]
    if cut := [i for i, completion in enumerate(completions) if completion.unfinished_grammar]:
        first, which = completions[cut[0]], "The answer"
        if len(answers) > 1:
            which = f"Answer {cut[0]} of the list, counting from 0,"
        raise UnfinishedAnswerError(
            f"{which} reached the limit of {first.max_new_tokens} tokens before satisfying "
            f"`{first.unfinished_grammar}`. Raise `max_new_tokens`, shorten a prompt that fills "
            "the model's context, or bound the length in the grammar. This error's `answers` holds "
            "every answer, and its `unfinished` holds the index of each that was cut short.",
            answers,
            cut,
        )
    return answers


@contextlib.contextmanager
def naming_prompt(number: int, prompts: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if prompts > 1:
            error.add_note(f"This is prompt {number} of the list, counting from 0.")
        raise

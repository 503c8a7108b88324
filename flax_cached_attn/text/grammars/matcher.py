"""Adapts llguidance's matcher to the protocol of `generation/constraints.py`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt32

from flax_cached_attn.text.grammars.vocabulary import Vocabulary


class Start(NamedTuple):
    """llguidance's matcher before any token, which answers share, and the tokens that it allows."""

    state: Any
    mask: UInt32[np.ndarray, " words"]


class Matcher:
    """How far one answer has come in its grammar.

    Args:
        kind: The option that gave the grammar.
        vocabulary: llguidance's EOS is the id after its last.
        eos_ids: The answer's own, which are allowed exactly where the grammar may end.
        plain: The grammar.
        spaced: The grammar after a space, if the tokenizer drops one at the start of this answer.
            It takes the first tokens that `plain` does not.
        judge: Says what is wrong with a whole text, without llguidance.
    """

    def __init__(
        self,
        kind: str,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        plain: Start,
        spaced: Start | None,
        judge: Callable[[str], str | None],
    ) -> None:
        self.kind, self._vocabulary, self._eos_ids = kind, vocabulary, frozenset(eos_ids)
        self._plain, self._spaced, self._judge = plain, spaced, judge
        # Copied only with the first token, so that a long queue of requests costs no memory.
        self._state = plain.state
        self._next: np.ndarray | None = None

    @property
    def is_satisfied(self) -> bool:
        """Whether the text so far is a whole text of the grammar."""
        self._next_tokens()  # llguidance meets its limits only when it is asked for these
        return _is_whole(self._state)

    @property
    def is_complete(self) -> bool:
        return self.is_satisfied and not self._next_tokens().any()

    @property
    def error(self) -> str | None:
        """Why the answer cannot go on, if it cannot."""
        if self.is_satisfied or self._next_tokens().any():
            return None
        if self._state.is_error():
            return cause(self._state.get_error())
        return "the only token that it allows next is an EOS id"

    def fault(self, text: str) -> str | None:
        """Why the answer is not valid if it ends here, with this text."""
        return self._judge(text) if self.is_satisfied else self.error or "it is not whole"

    def decode(self, ids: Sequence[int]) -> str:
        """Their text. The tokenizer's own decoder may strip a space that the grammar needs."""
        text = self._vocabulary.decode(ids)
        return text.removeprefix(" ") if ids and self._begins_spaced(ids[0]) else text

    def forced(self) -> list[int]:
        at_start = self._state is self._plain.state
        if self._state.is_error() or (at_start and self._spaced):
            return []
        state = self._state.deep_copy() if at_start else self._state
        return self._before_eos(state.compute_ff_tokens())

    def masks(self, proposed: Sequence[int]) -> UInt32[np.ndarray, "positions words"]:
        masks, state = [self._with_eos(self._next_tokens(), self.is_satisfied)], self._state
        for token in map(int, proposed):
            if not _allows(masks[-1], token):
                break
            if token in self._eos_ids:
                masks.append(self._with_eos(np.zeros_like(masks[0]), True))
                break
            if state is self._state:
                state = self._fork(token)
            state.consume_token(token)
            masks.append(self._with_eos(self._without_eos(mask_of(state)), _is_whole(state)))
        return np.stack(masks)

    def advance(self, tokens: Sequence[int]) -> None:
        if text := self._before_eos(tokens):
            if self._state is self._plain.state:
                self._state = self._fork(text[0])
            self._state.consume_tokens(text)
            self._next = None

    def _fork(self, token: int) -> Any:
        """A copy of the state that is to take this token."""
        if self._state is self._plain.state and self._spaced and self._begins_spaced(token):
            return self._spaced.state.deep_copy()
        return self._state.deep_copy()

    def _begins_spaced(self, token: int) -> bool:
        return self._spaced is not None and not _allows(self._plain.mask, token)

    def _before_eos(self, tokens: Sequence[int]) -> list[int]:
        ids = [int(token) for token in tokens]
        return ids[: next((i for i, token in enumerate(ids) if token in self._eos_ids), None)]

    def _next_tokens(self) -> UInt32[np.ndarray, " words"]:
        """The tokens that may come next, other than an EOS."""
        if self._next is None:
            if self._state is not self._plain.state:
                allowed = mask_of(self._state)
            else:
                allowed = self._plain.mask | (self._spaced or self._plain).mask
            self._next = self._without_eos(allowed)
        return self._next

    def _without_eos(self, allowed: np.ndarray) -> UInt32[np.ndarray, " words"]:
        ends = (len(self._vocabulary.tokens), *self._eos_ids)
        mask = np.zeros(max(ends) // 32 + 1, np.uint32)
        mask[: len(allowed)] = allowed[: len(mask)]
        for token in ends:
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask

    def _with_eos(self, mask: np.ndarray, may_end: bool) -> UInt32[np.ndarray, " words"]:
        if may_end:
            mask = mask.copy()
            for token in self._eos_ids:
                mask[token // 32] |= np.uint32(1 << token % 32)
        return mask


def mask_of(state: Any) -> UInt32[np.ndarray, " words"]:
    """The tokens that llguidance's matcher allows next: none, once it has failed."""
    allowed = np.frombuffer(state.compute_bitmask(), np.uint32)
    return np.zeros_like(allowed) if state.is_error() else allowed


def cause(message: str) -> str:
    """llguidance's message, without its dump of the parser's state."""
    message = message.partition("<state>")[0].strip()
    return "no tokens of this vocabulary can go on" if "NoExtension" in message else message


def _is_whole(state: Any) -> bool:
    return state.is_accepting() and not state.is_error()


def _allows(mask: UInt32[np.ndarray, " words"], token: int) -> bool:
    word, bit = divmod(token, 32)
    return 0 <= word < len(mask) and bool(mask[word] >> bit & 1)

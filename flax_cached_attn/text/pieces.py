"""Turns a row's tokens into pieces of text that never have to be taken back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Pieces:
    """Holds back half a character, and whatever may turn out to begin a stop string.

    Attributes:
        stopped: Whether a stop string has come. Neither it nor anything after it is given out.
    """

    def __init__(
        self, decode: Callable[[Sequence[int]], str], context: Sequence[int], stops: Sequence[str]
    ) -> None:
        self.stopped = False
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before it, by a leading space above all.
        self._before, self._pending = list(context), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._before, self._pending = self._pending, []
        return self._release(text, final=False)

    def finish(self) -> str:
        text, self._pending = self._pending_text(), []
        return self._release(text, final=True)

    def _pending_text(self) -> str:
        known, both = self._decode(self._before), self._decode(self._before + self._pending)
        return both[len(known) :] if both.startswith(known) else self._decode(self._pending)

    def _release(self, new: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        safe = len(text) if final else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

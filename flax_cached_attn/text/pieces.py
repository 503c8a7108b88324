"""Turns a row's tokens into pieces of text that never have to be taken back."""

from collections.abc import Callable, Mapping, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# How many bytes may follow the first of a character.
_MOST_LATER_BYTES = 3


class Pieces:
    """Holds back half a character, and whatever may turn out to begin a stop string.

    Args:
        decode: Gives the text of some ids.
        context: The ids that come before the first token.
        stops: The stop strings.
        skipped: The text of the tokens that `decode` leaves out, by their ids. A stop string that
            contains one of them is looked for in the text as it would be with them.

    Attributes:
        stopped: Whether a stop string has come. Neither it nor anything after it is given out.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        context: Sequence[int],
        stops: Sequence[str],
        skipped: Mapping[int, str] | None = None,
    ) -> None:
        self.stopped = False
        self._decode, self._stops, self._skipped = decode, stops, skipped or {}
        self._control_stops = [
            stop for stop in stops if any(token in stop for token in self._skipped.values())
        ]
        # A token's text can depend on the one before it, by a leading space above all.
        self._before, self._pending = list(context), list[int]()
        # Each character that is held back, and whether it is one to give out.
        self._held: list[tuple[str, bool]] = []

    def add(self, token: int) -> str:
        if token in self._skipped:
            if not self._control_stops:
                return ""
            self._take_pending()
            self._held += [(character, False) for character in self._skipped[token]]
            return self._release(final=False)
        self._pending.append(token)
        text = self._pending_text()
        if text and not text.endswith(_INCOMPLETE):
            self._take_pending()
        elif self._is_settled(text):
            later = self._pending[-_MOST_LATER_BYTES:]
            del self._pending[-_MOST_LATER_BYTES:]
            self._take_pending()
            self._pending = later
        elif not self._decode([token, token]):  # an id that only pads the vocabulary
            self._pending.pop()
        return self._release(final=False)

    def add_eos(self, token: int) -> str:
        """An EOS gives no text of its own, but it can complete a stop string."""
        return self.add(token) if token in self._skipped else ""

    def finish(self) -> str:
        self._take_pending()
        return self._release(final=True)

    def _is_settled(self, text: str) -> bool:
        """Whether the last tokens only add to the text before them, whose U+FFFD is then final."""
        if (count := len(self._pending) - _MOST_LATER_BYTES) < 1:
            return False
        earlier, *later = (self._pending_text(count + n) for n in range(_MOST_LATER_BYTES))
        return all(x.startswith(earlier) and x != earlier for x in (*later, text))

    def _pending_text(self, count: int | None = None) -> str:
        pending = self._pending[:count]
        known, both = self._decode(self._before), self._decode(self._before + pending)
        return both[len(known) :] if both.startswith(known) else self._decode(pending)

    def _take_pending(self) -> None:
        if self._pending:
            self._held += [(character, True) for character in self._pending_text()]
            self._before, self._pending = self._pending, []

    def _release(self, final: bool) -> str:
        if self.stopped:
            return ""
        held = self._held
        shown = [place for place, (_, is_shown) in enumerate(held) if is_shown]
        matches, beginnings = [], []
        for places, stops in ((shown, self._stops), (range(len(held)), self._control_stops)):
            text = "".join(held[place][0] for place in places)
            matches += [places[text.index(stop)] for stop in stops if stop in text]
            beginnings += [
                place
                for start, place in enumerate(places)
                if any(stop.startswith(text[start:]) for stop in stops)
            ]
        self.stopped = bool(matches)
        end = min(matches or (() if final else beginnings), default=len(held))
        self._held = held[end:]
        return "".join(character for character, is_shown in held[:end] if is_shown)

"""Keeps a control token that a message spells out from being taken for the real one."""

import json
import re
from collections.abc import Collection, Iterable

from flax_cached_attn.text.tokenizer import Tokenizer

_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Rare ideographs: printable and without case, so `repr`, `tojson` and `upper` leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)


def control_tokens(tokenizer: Tokenizer, template: str) -> frozenset[str]:
    """The special tokens, and the other added tokens that are markers, such as `</think>`.

    An added word or run of spaces is ordinary vocabulary, and so is a single character.
    """
    listed = tokenizer.settings.get("chat_control_tokens") or ()

    def is_marker(text: str) -> bool:
        written_by_template = text in template and re.search(r"[^\w\s]", text) is not None
        return written_by_template or text in listed or _MARKUP.fullmatch(text) is not None

    return frozenset(
        text
        for text, token in tokenizer.added.items()
        if len(text) > 1 and (token["special"] or is_marker(text))
    )


class Mask:
    """Swaps the first character of a control token for a stand-in, and later swaps it back.

    The text keeps its length and the rest of its characters, so a template can cut or trim it.
    """

    def __init__(self, controls: Collection[str], texts: Iterable[str]) -> None:
        """No stand-in is a character of `texts`, which are all that the template can write."""
        used = set().union(*texts)
        free = (chr(code) for code in _STAND_INS if chr(code) not in used)
        initials = sorted({token[0] for token in controls})
        self._stand_ins = dict(zip(initials, free, strict=False))
        if len(self._stand_ins) < len(initials):
            raise ValueError("The messages use every rare ideograph. Leave some of them out.")
        self._patterns: dict[frozenset[str], re.Pattern[str]] = {}

    def hide(self, text: str, controls: frozenset[str]) -> str:
        if controls not in self._patterns:
            # Only the first character is consumed, so that tokens which overlap are all found.
            tails: dict[str, list[str]] = {}
            for token in controls:
                tails.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
            choices = (f"{first}(?={'|'.join(rest)})" for first, rest in tails.items())
            self._patterns[controls] = re.compile("|".join(choices) or "(?!)")
        return self._patterns[controls].sub(lambda found: self._stand_ins[found[0]], text)

    def hide_unfinished(self, text: str, controls: Collection[str]) -> str:
        """Hides a control token's beginning at the end of a text, which the next may complete."""
        end = len(text.rstrip())
        for start in range(max(0, end - max(map(len, controls), default=0)), end):
            first, ending = text[start], text[start:end]
            if first in self._stand_ins and any(token.startswith(ending) for token in controls):
                text = text[:start] + self._stand_ins[first] + text[start + 1 :]
        return text

    def undo(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def redo_escapes(self, text: str) -> str:
        """Repairs the stand-ins that `tojson(ensure_ascii=true)` wrote as escapes."""
        for character, stand_in in self._stand_ins.items():
            escaped = json.dumps(character)[1:-1]
            text = text.replace(
                json.dumps(stand_in)[1:-1], stand_in if escaped == character else escaped
            )
        return text

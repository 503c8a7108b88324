"""A tokenizer's tokens as bytes, which is how a grammar sees them."""

import re
from collections.abc import Callable, Collection, Sequence

from flax_cached_attn.text.tokenizer import Tokenizer
from flax_cached_attn.text.tokenizer_files import Spec

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)).difference(_PRINTABLE)), start=256)
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Converts between ids and bytes exactly: no space is added and nothing is normalized.

    Attributes:
        tokens: The bytes of each id; empty for an id that has no token.
        special: The ids that stand for no text.
        markers: The ids of the other added tokens that look like `<think>`, by their text.
        strips_space: Whether the tokenizer's decoder drops a space at the start of a text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special = tokenizer.special.keys() | tokenizer.unknown_ids
        to_bytes, ids = _token_decoder(tokenizer.decoder), tokenizer.vocabulary()
        self.tokens = [b""] * (max(ids.values()) + 1)
        for text, number in ids.items():
            self.tokens[number] = text.encode() if text in tokenizer.added else to_bytes(text)
        self._ids = {token: i for i, token in enumerate(self.tokens) if i not in self.special}
        self.markers = {
            text: ids[text]
            for text, token in tokenizer.added.items()
            if text in ids and not token["special"] and re.fullmatch("<.+>", text)
        }
        space = next((i for token, i in self._ids.items() if token.startswith(b" ")), None)
        self.strips_space = space is not None and not tokenizer.decode([space]).startswith(" ")
        self._longest = max(map(len, self.tokens))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.tokens[i] for i in ids).decode(errors="replace")

    def encode(self, data: bytes, avoided: Collection[int] = ()) -> list[int]:
        """Ids that spell these bytes: the tokenizer's own choice, wherever that spells them."""
        text = data.decode(errors="replace")
        # Some tokenizers put a space before a text, which a line end before it takes instead.
        for before in ("", "\n"):
            ids, size = self._tokenizer.encode_literally(before + text), 0
            start = len(ids)
            while start and size < len(data):
                start -= 1
                size += len(self.tokens[ids[start]])
            ids = ids[start:]
            is_text = not any(i in self.special or i in avoided for i in ids)
            if is_text and b"".join(self.tokens[i] for i in ids) == data:
                return ids
        return self._longest_matches(data, avoided)

    def _longest_matches(self, data: bytes, avoided: Collection[int]) -> list[int]:
        """Stops at a byte that no token begins with."""
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            found = (self._ids.get(data[start:end]) for end in ends)
            if (token := next((i for i in found if i is not None and i not in avoided), -1)) < 0:
                break
            ids.append(token)
            start += len(self.tokens[token])
        return ids


def _token_decoder(decoder: Spec | None) -> Callable[[str], bytes]:
    """The function from a token's name to its bytes, for the `decoder` of `tokenizer.json`."""
    steps = [] if decoder is None else decoder.get("decoders", [decoder])
    kinds = [step["type"] for step in steps]
    replacements = [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    replacements += [
        (step["pattern"].get("String"), step["content"])
        for step in steps
        if step["type"] == "Replace"
    ]
    known = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
    if not steps or not known.issuperset(kinds) or not all(old for old, _ in replacements):
        raise ValueError(
            "A grammar needs to know the bytes of each token, and this tokenizer's decoder "
            f"({', '.join(kinds) or 'none'}) does not say. Use a byte-level or SentencePiece "
            "tokenizer, or for tokens that are simply joined, set `decoders.Fuse()`."
        )

    def to_bytes(token: str) -> bytes:
        if "ByteLevel" in kinds and all(ord(character) in _BYTE_OF for character in token):
            return token.translate(_BYTE_OF).encode("latin-1")
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            token = token.replace(old, new)
        return token.encode()

    return to_bytes

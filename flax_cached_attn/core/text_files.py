"""Reads text as any editor may have saved it."""

import codecs
import io
from collections.abc import Iterator

# Stands for bytes that cannot be decoded. No valid text holds a lone surrogate.
_UNDECODABLE = "\udc80"
_MARK_UNDECODABLE = "flax_cached_attn.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark; every line end becomes `\\n`."""
    text = data.decode(_encoding(data))
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def lines(file: io.BufferedIOBase, most_characters: int) -> Iterator[str | ValueError]:
    """Each line of what `decode` reads, as soon as it has come, or else what is wrong with it."""
    data = file.read(4)
    decoder = codecs.getincrementaldecoder(_encoding(data))(_MARK_UNDECODABLE)
    newlines, line = io.IncrementalNewlineDecoder(decoder, translate=True), ""
    while True:
        *ended, rest = newlines.decode(data, final=not data).split("\n")
        for ending in ended:
            yield _checked(line + ending, most_characters)
            line = ""
        if len(line) <= most_characters:
            line += rest
        if not data:
            break
        data = file.read1(1 << 16)
    if line:
        yield _checked(line, most_characters)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _checked(line: str, most_characters: int) -> str | ValueError:
    if len(line) > most_characters:
        return ValueError(f"It is over the limit of {most_characters:,} characters. Shorten it.")
    if _UNDECODABLE in line or "\0" in line:
        return ValueError("It is not UTF-8 text, or UTF-16 with a byte order mark. Save it so.")
    # Files that were joined have a byte order mark at each seam.
    return line.removeprefix("\N{BYTE ORDER MARK}")

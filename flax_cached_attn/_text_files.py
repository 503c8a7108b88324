"""Reads text as any editor may have saved it."""

import codecs


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark; every line end becomes `\\n`."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = "utf-8-sig"
    text = data.decode(encoding)
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return text.replace("\r\n", "\n").replace("\r", "\n")

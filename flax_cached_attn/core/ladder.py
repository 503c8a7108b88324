"""Rounds sizes up to a few values, so that few programs are compiled."""


def bucket(size: int, least: int = 256) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())

"""Replaces a file in one step, and clears away what a killed writer left behind.

A writer holds a lock on its partial file, which the system releases however the process ends. A
partial file that can be locked has therefore been abandoned.
"""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME_BYTES = 8
_PARTIAL = "." + "[0-9a-f]" * (2 * _NAME_BYTES) + ".partial"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a file to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    for abandoned in target.parent.glob(_PARTIAL):
        with contextlib.suppress(OSError):
            _remove_unless_in_use(abandoned)
    partial, file = _new_partial(target.parent)
    try:
        with file:
            if target.is_file():
                os.chmod(partial, target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Windows renames no open file.
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _new_partial(folder: Path) -> tuple[Path, BinaryIO]:
    while True:
        partial = folder / f".{secrets.token_hex(_NAME_BYTES)}.partial"
        file = partial.open("xb")
        if sys.platform != "win32":
            # On a file system without locks, nobody else can lock the file and remove it either.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():
            return partial, file
        file.close()  # Another writer removed it just before it was locked.


def _remove_unless_in_use(partial: Path) -> None:
    if sys.platform == "win32":
        partial.unlink()  # which fails while it is open
    elif partial.is_file():
        with partial.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()

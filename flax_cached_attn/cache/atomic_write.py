"""Puts a file or a folder in place in one step, so that nobody sees half of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to create, which takes the place of `path` if the block ends without an error.

    The system lets a folder replace only an empty one.
    """
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent) as scratch:
        yield (new := Path(scratch) / "new")
        for written in filter(Path.is_file, Path(scratch).rglob("*")):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, new)
        os.replace(new, target)

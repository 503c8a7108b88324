"""Puts a file or a folder in place once it is whole, so that nobody reads half of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to create, which takes the place of `path` if the block ends without an error.

    For a folder that exists, use `filling`.
    """
    target = Path(os.path.realpath(path))
    with _scratch_in(target.parent) as scratch:
        yield (new := Path(scratch) / "new")
        _flush(Path(scratch))
        if target.exists():
            shutil.copymode(target, new)
        os.replace(new, target)


@contextlib.contextmanager
def filling(folder: Path, last: str) -> Iterator[Path]:
    """Gives a folder to create, whose entries move into `folder` if the block ends with no error.

    `folder` is not replaced, since it may be a mount point or a process's working directory. The
    entry named `last` arrives after all the others, so its presence shows that they are there.
    """
    with _scratch_in(folder) as scratch, contextlib.ExitStack() as undo:
        yield (new := Path(scratch) / "new")
        _flush(new)
        for name in sorted(os.listdir(new), key=lambda name: name == last):
            if os.path.lexists(folder / name):
                raise FileExistsError(f"Something else wrote '{folder / name}'. Name a new folder.")
            os.rename(new / name, folder / name)
            undo.callback(os.rename, folder / name, new / name)
        undo.pop_all()


def _scratch_in(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder)


def _flush(folder: Path) -> None:
    for written in filter(Path.is_file, folder.rglob("*")):
        with written.open("r+b") as file:
            os.fsync(file.fileno())

"""The command's input, its notices and Ctrl-C. It imports nothing that is slow to import."""

import contextlib
import io
import json
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn, TextIO


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_interrupted(*_: object) -> NoReturn:
    # A `KeyboardInterrupt` is lost if it lands in one of JAX's garbage collection callbacks.
    os.write(2, b"\n")
    os._exit(130)


class Interruption:
    """A handler that notes the first Ctrl-C and exits at the second."""

    def __init__(self) -> None:
        self.happened = False

    def __call__(self, *_: object) -> None:
        if self.happened:
            exit_interrupted()
        self.happened = True


@contextlib.contextmanager
def on_interrupt(handler: Callable[..., object]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def open_bytes(path: os.PathLike[str] | str) -> io.BufferedReader:
    """A file, or stdin for `-`."""
    # Not `sys.stdin` itself: Python aborts as it exits if a thread is still reading that.
    return open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else open(path, "rb")


def stdin_has_input(seconds: float, *named: object) -> bool:
    """Whether stdin may hold input that the command is not about to read.

    Args:
        seconds: How long to wait for a pipe to end. What it holds is taken out of it.
        named: The paths that the command is to read, of which one may be stdin.
    """
    status = os.fstat(descriptor := sys.stdin.fileno())
    for path in map(str, filter(None, named)):
        if path == "-" or (os.path.exists(path) and os.path.samestat(os.stat(path), status)):
            return False
    if sys.stdin.seekable():
        return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    # Windows cannot wait for a pipe in this way, so there the read itself waits.
    if sys.platform != "win32" and not select.select([descriptor], [], [], seconds)[0]:
        return True
    return bool(os.read(descriptor, 1 << 16))


def as_text(file: io.BufferedReader) -> TextIO:
    """Decodes as the byte order mark says, or else as UTF-8. `checked` finds what is neither."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")


def checked(text: str, what: object) -> str:
    if re.search("[\0\udc80-\udcff]", text):
        raise ValueError(f"{what} is not UTF-8 text, or UTF-16 with a byte order mark. Save it so.")
    return text.removeprefix("\N{BYTE ORDER MARK}")  # joined files have one at each seam


def lines() -> Iterator[str]:
    """The lines of stdin. On a terminal they are asked for, with line editing and a history."""
    if not sys.stdin.isatty():
        with as_text(open_bytes("-")) as file:
            yield from (checked(line, "stdin") for line in file)
        return
    while True:
        try:
            yield _edited_line()
        except EOFError:
            say("")
            return


def _edited_line() -> str:
    # `input` edits only if stdout is the terminal, and writes its prompt there.
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        # Only an exception lets readline put the terminal back as it found it.
        with on_interrupt(signal.default_int_handler):
            return input("> ")
    except KeyboardInterrupt:
        exit_interrupted()
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)

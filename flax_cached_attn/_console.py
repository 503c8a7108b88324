"""The command's input, its notices and Ctrl-C. It imports nothing that is slow to import."""

import contextlib
import os
import select
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from flax_cached_attn.core import text_files

# How long a pipe may stay silent before a prompt is answered without it.
_PIPE_SECONDS = 1.0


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


def read_text(file: os.PathLike[str] | None, most_characters: int) -> str:
    """The text of a file, or of stdin for `None`. An endless one is refused, not read."""
    most_bytes = 4 * (most_characters + 1)
    with open(file, "rb") if file else contextlib.nullcontext(sys.stdin.buffer) as opened:
        data = opened.read(most_bytes + 1)
    try:
        if len(data) <= most_bytes and len(text := text_files.decode(data)) <= most_characters:
            return text
    except UnicodeError as error:
        raise ValueError(f"{file or 'stdin'} is not UTF-8 text: {error}.") from None
    raise _too_long(file or "stdin", most_characters)


def stdin_is_offered() -> bool:
    """Whether stdin looks meant for this command, and can be read without waiting for ever."""
    if not _stdin_is_redirected():
        return False
    if (status := _stdin_status()) is None:
        return True
    if stat.S_ISREG(status.st_mode):
        # A file that has been read in part belongs to a shell's `while read` loop.
        return os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR) == 0
    try:
        return bool(select.select([sys.stdin], [], [], _PIPE_SECONDS)[0])
    except OSError:  # Windows can wait only for sockets
        return False


def stdin_may_hold_text() -> bool:
    """False for a terminal, and for a device such as /dev/null."""
    if not _stdin_is_redirected():
        return False
    return (status := _stdin_status()) is None or not stat.S_ISCHR(status.st_mode)


def lines(most_characters: int) -> Iterator[str]:
    """The lines of stdin. On a terminal they are asked for, with line editing and a history."""
    if not sys.stdin.isatty():
        while line := sys.stdin.readline(most_characters + 1):
            if len(line) > most_characters:
                raise _too_long("A line of stdin", most_characters)
            yield line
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


def _stdin_is_redirected() -> bool:
    stdin = sys.stdin
    return stdin is not None and not stdin.closed and stdin.readable() and not stdin.isatty()


def _stdin_status() -> os.stat_result | None:
    """`None` if a program has put a stream of its own in stdin's place."""
    try:
        return os.fstat(sys.stdin.fileno())
    except OSError:
        return None


def _too_long(what: object, most_characters: int) -> ValueError:
    return ValueError(
        f"{what} is over the limit of {most_characters:,} characters for a prompt. Shorten it."
    )

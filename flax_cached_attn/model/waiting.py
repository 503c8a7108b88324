"""The wait for the compiler: keeps it short, and announces it at a terminal or in a notebook."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 2.0
# Compilations with less than this many seconds between them are one wait.
_PAUSE = 1.0


class _Wait:
    def __init__(self) -> None:
        self.began = self.last_seen = time.monotonic()
        self.is_explained = False

    def explain(self) -> None:
        if not self.is_explained:
            self.is_explained = True
            print("Compiling; later calls of this size will not wait.", file=sys.stderr, flush=True)


_latest: list[_Wait] = []


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Around whatever traces or compiles a model.

    Tracing makes many objects that stay alive, so Python's collector of cycles would search the
    whole heap again and again. That is a tenth of a first call, and it is put off until the end.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with _announced():
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    if not (is_terminal or type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))):
        yield
        return
    if not _latest or time.monotonic() - _latest[0].last_seen > _PAUSE:
        _latest[:] = [_Wait()]
    wait = _latest[0]
    timer = threading.Timer(wait.began + PATIENCE - time.monotonic(), wait.explain)
    timer.daemon, wait.last_seen = True, float("inf")
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        wait.last_seen = time.monotonic()

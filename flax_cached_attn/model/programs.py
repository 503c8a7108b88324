"""`jax.jit` for generation: it keeps a bounded number of programs, and never a stale one.

JAX keeps thousands of programs for a function. Each holds megabytes and, on a CPU, hundreds of
memory maps, of which a process may have only so many. So each program here is a jitted function
of its own, and JAX frees it when it is dropped.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src import config

from flax_cached_attn.core.checks import at_top_level
from flax_cached_attn.core.trees import statics_in, with_changes_detached
from flax_cached_attn.model import waiting

# How many different models, methods and processors a function keeps programs for.
MAX_VARIANTS = 16


class _Changed(Exception):
    """A static argument no longer holds what it did when the generation began."""


class Program:
    """A jitted function that drops its least recently used compilations. It takes no keywords."""

    def __init__(
        self, function: Callable[..., Any], static: tuple[int, ...], limit: int, **options: Any
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._static, self._limit = function, static, limit
        self._options = options
        self._kept: collections.OrderedDict[Hashable, tuple[Hashable, Any]]
        self._kept = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        try:
            jitted, is_new = self._jitted(args)
            with waiting.compiling() if is_new else contextlib.nullcontext():
                return jitted(*args)
        except _Changed:
            # A stream outlives the state of its arguments. It goes on with programs of its own.
            args = with_changes_detached(args)
        return self(*args)

    def trace(self, *args: Any) -> Any:
        return self._jitted(args)[0].trace(*args)

    def lower(self, *args: Any) -> Any:
        return self.trace(*args).lower()

    def compile_ahead(self, *args: Any) -> None:
        """Traces now, and compiles in another thread. A call with such arguments waits for it."""
        try:
            with waiting.compiling():
                lowered, settings = self.lower(*args), config.trace_context()
        except _Changed:
            return

        def compile_it() -> None:
            # Under a `with` of the caller's, JAX would not find the result. A call raises errors.
            if config.trace_context() == settings:
                with contextlib.suppress(Exception):
                    lowered.compile()

        threading.Thread(target=compile_it).start()

    def _jitted(self, args: tuple[Any, ...]) -> tuple[Any, bool]:
        """The function for these arguments, and whether it is new."""
        traced = tuple([arg for number, arg in enumerate(args) if number not in self._static])
        leaves, structure = jax.tree.flatten(traced)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        # Under `grad`, the backward pass may read an argument. Under `vmap`, a result may have an
        # axis that the array it would replace lacks.
        donates = "donate_argnums" in self._options and at_top_level()
        key = structure, shapes, tuple([args[number] for number in self._static]), donates
        with self._lock:
            kept = self._kept.pop(key, None)
            self._kept[key] = entry = kept or (tuple(statics_in(traced)), self._new(donates))
            if kept is None:
                self._evict()
        return entry[1], kept is None

    def _new(self, donates: bool) -> Any:
        @functools.wraps(self._function)
        def guarded(*args: Any) -> Any:
            statics = statics_in(args)
            if changed := [static for static in statics if static.has_changed()]:
                changed[0].detached()  # which it then stays, even if it changes back
                raise _Changed
            result = self._function(*args)
            for static in statics:
                static.absorb_changes()
            return result

        options = self._options if donates else self._options | {"donate_argnums": None}
        return jax.jit(guarded, static_argnums=self._static, **options)

    def _evict(self) -> None:
        newest_first = dict.fromkeys(variant for variant, _ in reversed(self._kept.values()))
        dropped = list(newest_first)[MAX_VARIANTS:]
        for key in [key for key, (variant, _) in self._kept.items() if variant in dropped]:
            del self._kept[key]
        while len(self._kept) > self._limit:
            self._kept.popitem(last=False)


def program(
    static: tuple[int, ...] = (), limit: int = 128, **options: Any
) -> Callable[[Callable[..., Any]], Program]:
    """A decorator.

    Args:
        static: The numbers of the static arguments.
        limit: The most programs to keep.
        **options: For `jax.jit`.
    """
    return lambda function: Program(function, static, limit, **options)

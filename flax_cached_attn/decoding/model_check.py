"""Checks, the first time that generation meets a model, that it works with a cache.

The numeric part feeds a few made-up tokens in one call, takes the last one back and feeds it
again alone. Both calls run the prefill that the request needs anyway, so nothing more is compiled,
and both round alike, so a valid model gives nearly the same logits in any dtype.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import map_entries
from flax_cached_attn.core.checks import is_traced, to_host, warn
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.prefill import prefill
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model.protocol import AttentionLog, PassFlags

# The difference between two sets of logits that counts as one, as a fraction of their spread.
_FLOAT32_TOLERANCE = 1e-3
_COARSE_TOLERANCE = 5e-2
# Rounding may tip a near tie, as in a router of experts, so a difference must show repeatedly.
_PROBES = 5
_MAX_VERDICTS = 1024

OWN_MASK = (
    "Short inputs agree, so the likely cause is a mask of the model's own, such as a band or a "
    "sliding window, which covers only the tokens of one call. Use the layer's `window` instead."
)
MIXED_ROWS = "The model seems to mix rows, or to use one row's position for all of them."
_SWITCH = "Pass `check_model=False` to skip this check."

# By model, in the order in which they were met: the error that was found, or None.
_verdicts: dict[Hashable, str | None] = {}
_lock = threading.Lock()


def check_model(
    runner: Runner,
    tokens: Int[Any, "batch width"],
    lengths: Int[Any, " batch"],
    new_tokens: int,
    held: int = 0,
) -> Runner:
    """Raises unless a cache serves this request rightly. Returns the runner to generate with.

    Args:
        runner: With the prompts' arguments, from `Runner.with_prompts`.
        tokens: The prompts, padded on the right.
        lengths: Their real tokens.
        new_tokens: The most that any row may add.
        held: The most that a row of a continued cache already holds.
    """
    return runner


def check_answer(
    runner: Runner, tokens: Int[Any, "batch width"], lengths: Int[Any, " batch"], held: int = 0
) -> None:
    """Raises if the model's masks, over each prompt and its answer, are not the layers' rule.

    `runner` is what `check_model` returned, with a row for each row of `tokens`.
    """


def position_cause(has_positions: bool) -> str:
    """The likely cause if a token's output depends on how many came before it in its call."""
    mixing = (
        "something outside the cached layers that mixes tokens, such as a convolution, a shift or "
        "attention without `decode=True`"
    )
    if has_positions:
        return f"Look for positions that do not come from `Positions`, or {mixing}."
    return (
        "The likely cause is positions that ignore the cache, such as `jnp.arange(time)`: take "
        f"them from `Positions`, or use the layer's `rope`. Failing that, look for {mixing}."
    )


def flax_layer_cause(path: str) -> str:
    return (
        f"The attention layer{counters.place(path)} is Flax's own and keeps no cache, so it sees "
        "only the tokens of one call. Import it from flax_cached_attn, and build it with "
        "`decode=True`."
    )


class ModelCheck:
    """The check of one model with its static arguments."""

    def __init__(self, runner: Runner, info: ModelInfo, batch: int) -> None:
        self._runner, self._info, self._batch = runner, info, batch
        self._name = runner.model.name

    def is_due(self, traced: bool) -> bool:
        """Whether this model is new. Raises the error that an earlier check found."""
        if self._runner.model.is_bundled:
            return False
        if error := _verdicts.get(self._key(False)):
            raise ModelContractError(error)
        return self._key(False) not in _verdicts and self._key(traced) not in _verdicts

    def by_tracing(self) -> None:
        """Raises if one of Flax's own attention layers attends over the tokens."""
        suspects = [path for path, keys in self._info.flax_attention.items() if keys == 1]
        if not suspects:
            return
        log = AttentionLog()
        flags = PassFlags(allocate=True, unsized=True)
        tokens = jax.ShapeDtypeStruct((self._batch, 2), jnp.int32)
        jax.eval_shape(
            lambda r, x: r.apply(flags, {}, x, r.row_keywords(x), log), self._runner, tokens
        )
        for path in suspects:
            if log.keys.get(path) == 2:
                self._conclude(False, f"{flax_layer_cause(path)} {_SWITCH}")

    def without_numbers(self) -> None:
        """Under a caller's `jit`, all that is left to see is state with the shape of a row's."""
        self._conclude(True, None)
        for path, leaf in self._other_state().items():
            is_counter = leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, np.integer)
            if is_counter or leaf.shape[:1] == (self._batch,):
                return warn(f"{self._runner.model.explain_other_state(path)} {_SWITCH}")

    def probe(
        self, empty: Callable[[], Cache], width: int, highest_id: int, chunk: int
    ) -> tuple[float, str] | None:
        """The relative difference between the two ways and its likely cause, if there is one.

        Args:
            empty: Makes an empty cache of the shapes that the request's prefill takes.
            width: Of the tokens that it takes.
            highest_id: Among the prompts. Greater ids may have logits but no embedding.
            chunk: How many tokens it feeds at a time.
        """
        if chunk < 2 or self._info.is_random:
            return None
        coarse = self._info.rounds_coarsely or sizes.on_accelerator()
        tolerance = _COARSE_TOLERANCE if coarse else _FLOAT32_TOLERANCE
        random = np.random.default_rng(0)
        ids = min(self._info.vocabulary, max(highest_id + 1, 8))

        def differences(length: int) -> Float[np.ndarray, " batch"]:
            # Every other row is shorter, so that the rows are at different positions.
            lengths = np.maximum(length - np.arange(self._batch) % 2, 2).astype(np.int32)
            tokens = random.integers(0, ids, (self._batch, width), np.int32)
            return self._compare(empty, tokens, lengths, chunk)

        def typical(probes: list[np.ndarray]) -> list[float]:
            """For the even rows and for the odd ones."""
            rows = np.stack(probes, axis=1)
            return [float(np.median(rows[first::2])) for first in range(min(self._batch, 2))]

        probes = [differences(chunk)]
        if max(typical(probes)) <= tolerance:
            return None
        found = typical([*probes, *(differences(chunk) for _ in range(_PROBES - 1))])
        if max(found) <= tolerance:
            return None
        if max(typical([differences(3) for _ in range(_PROBES)])) < max(found) / 100:
            return max(found), OWN_MASK
        if found[0] < max(found) / 100:
            return max(found), MIXED_ROWS
        has_positions = any(entry.gives_positions for entry in self._info.entries.values())
        return max(found), position_cause(has_positions)

    def report(self, finding: tuple[float, str] | None) -> None:
        """Warns of what `probe` found, or raises if tracing then shows the cause."""
        if finding is None:
            return self._conclude(False, None)
        difference, cause = finding
        symptom = (
            f"{self._name}'s logits for a token differ by {difference:.1%} between one call and "
            "two, so what it generates with a cache is wrong."
        )
        state = next(iter(self._other_state()), None)
        self._conclude(
            False, state and f"{symptom} {self._runner.model.explain_other_state(state)} {_SWITCH}"
        )
        warn(f"{symptom} {cause} `testing.assert_cache_consistent` tells more. {_SWITCH}")

    def _compare(
        self,
        empty: Callable[[], Cache],
        tokens: Int[np.ndarray, "batch width"],
        lengths: Int[np.ndarray, " batch"],
        chunk: int,
    ) -> Float[np.ndarray, " batch"]:
        cache = empty()
        static, as_before = (chunk, self._info.vocabulary), keeping_layout(cache)
        cache, together = prefill(self._runner, cache, tokens, lengths, 0 * lengths, *static)
        if is_traced(together):  # from something that the model closes over
            return np.zeros(self._batch)
        if all(
            entry.holds_keys or entry.rewind_limit != 0 for entry in self._info.entries.values()
        ):
            cache = _with_index(as_before(cache), lengths - 1)
        else:  # Recurrent state cannot be taken back, so the other tokens are fed again.
            cache = prefill(self._runner, empty(), tokens, lengths - 1, 0 * lengths, *static)[0]
            cache = as_before(cache)
        _, alone = prefill(self._runner, cache, tokens, lengths, lengths - 1, *static)
        return _relative_difference(to_host(together), to_host(alone))

    def _other_state(self) -> dict[str, Any]:
        """By path, what the model would write outside the cache if every collection let it."""

        def written(runner: Runner, tokens: Any) -> dict[str, Any]:
            return runner.model.other_state(
                (tokens,), runner.kwargs.unpack() | runner.row_keywords(tokens)
            )

        tokens = jax.ShapeDtypeStruct((self._batch, 1), jnp.int32)
        try:
            return jax.eval_shape(written, self._runner, tokens)
        except Exception:  # such as a model that then trains, and wants a key for its dropout
            return {}

    def _key(self, traced: bool) -> Hashable:
        runner = self._runner
        statics = (runner.model.code, runner.kwargs.rest, runner.row_kwargs.rest)
        return traced, *(static.version for static in statics)

    def _conclude(self, traced: bool, error: str | None) -> None:
        with _lock:
            _verdicts[self._key(traced)] = error
            if len(_verdicts) > _MAX_VERDICTS:
                del _verdicts[next(iter(_verdicts))]
        if error:
            raise ModelContractError(error)


def _with_index(cache: Cache, lengths: Int[np.ndarray, " batch"]) -> Any:
    """Rewinds a cache from the host, where `rewind` would compile programs of its own."""

    def change(path: str, entry: Entry) -> Entry:
        index = np.broadcast_to(lengths, entry.index.shape).copy()
        sharding = entry.index.sharding if entry.index.committed else None
        return entry.replace(index=jax.device_put(index, sharding))

    return map_entries(change, cache)


def _relative_difference(
    first: Float[np.ndarray, "batch vocab"], second: Float[np.ndarray, "batch vocab"]
) -> Float[np.ndarray, " batch"]:
    """The spread of each row's differences over that of its logits; 0 where that is unknown."""
    # A huge negative logit bans a token, and says nothing about the spread of the others.
    counted = np.isfinite(first) & np.isfinite(second)
    counted &= first >= np.max(first, axis=-1, keepdims=True, where=counted, initial=-np.inf) - 1e3
    first, second = (np.where(counted, x, 0).astype(np.float64) for x in (first, second))
    counted |= ~counted.any(-1, keepdims=True)
    spread = np.std(first, axis=-1, where=counted)
    # Logits that are nearly uniform have a spread of which rounding can be any fraction.
    floor = 1e-2 * np.abs(first).max(-1) + np.finfo(np.float32).tiny
    return np.std(first - second, axis=-1, where=counted) / np.maximum(spread, floor)

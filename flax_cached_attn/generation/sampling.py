"""From logits to a token, with the meanings and order of transformers. Nothing is sorted."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from flax_cached_attn._checks import as_array, integers, is_traced
from flax_cached_attn._trees import Mixed
from flax_cached_attn.generation import filters
from flax_cached_attn.generation.processors import Processor, arguments_of, call

Logits = Float[Array, "batch vocab"]

_RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (lambda x: (x >= 0) & (x < np.inf), "0 or more"),
    "top_k": (lambda x: x >= 0, "0 (no limit) or more"),
    "top_p": (lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "min_p": (lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "repetition_penalty": (lambda x: (x > 0) & (x < np.inf), "above 0"),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Each number is an array, `[batch, 1]`, so that a new value compiles nothing.

    With no `key` it is greedy.
    """

    processors: Mixed
    pad_id: Int[Array, ""]
    key: PRNGKeyArray | None = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    repetition_penalty: Any = None

    @classmethod
    def of(
        cls,
        batch: int,
        copies: int,
        *,
        processors: Sequence[Processor],
        pad_id: Any,
        key: Any = None,
        num_samples: int = 1,
        **numbers: Any,
    ) -> "Sampler":
        if not isinstance(processors, Sequence) or not all(map(callable, processors)):
            raise TypeError(f"`processors` must be a list of functions, got {processors!r:.80}.")
        for processor in processors:
            arguments_of(processor)
        given = {n: _column(n, v, batch, copies) for n, v in numbers.items() if v is not None}
        if num_samples > 1 or given.keys() & {"top_k", "top_p", "min_p"}:
            given.setdefault("temperature", _column("temperature", 1.0, batch, copies))
        temperature = given.get("temperature")
        if (
            key is None
            and temperature is not None
            and (is_traced(temperature) or temperature.any())
        ):
            raise ValueError(
                "Sampling needs a `key`, such as `key=jax.random.key(0)`. For greedy decoding, "
                "leave the sampling options out or pass `temperature=0`."
            )
        if key is None or temperature is None:
            key, given = None, {n: v for n, v in given.items() if n == "repetition_penalty"}
        return cls(
            processors=Mixed.pack(tuple(processors)),
            pad_id=integers("pad_id", pad_id).reshape(()),
            key=None if key is None else _typed_key(key),
            **given,
        )

    def process(
        self, logits: Logits, tokens: Int[Array, "batch width"], lengths: Int[Array, " batch"]
    ) -> Logits:
        """The logits to draw from, given each row's tokens so far."""
        real = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
        if self.repetition_penalty is not None:
            seen = jnp.where(real, tokens, logits.shape[1])
            rows = jnp.arange(len(logits))[:, None]
            old, penalty = logits[rows, seen], self.repetition_penalty
            new = jnp.where(old < 0, old * penalty, old / penalty)
            logits = logits.at[rows, seen].set(new, mode="drop")
        for processor in self.processors.unpack():
            logits = call(processor, logits, jnp.where(real, tokens, self.pad_id), lengths)
        if self.key is None:
            return logits

        best = greedy(logits)[:, None]
        ids = jnp.arange(logits.shape[1])[None]
        usable = jnp.isfinite(jax.nn.logsumexp(logits, axis=-1, keepdims=True))
        # Measured from the peak, so that a tiny temperature cannot overflow.
        logits = logits - logits.max(-1, keepdims=True)
        cold = self.temperature < np.finfo(np.float32).tiny
        logits = logits / jnp.where(cold, 1, self.temperature)
        logits = jnp.where(cold & (ids != best), -jnp.inf, logits)
        if self.top_k is not None:
            logits = filters.top_k(logits, self.top_k)
        if self.top_p is not None:
            logits = filters.top_p(logits, self.top_p)
        if self.min_p is not None:
            logits = jnp.where(logits < jnp.log(self.min_p), -jnp.inf, logits)
        # A filter must not hide a NaN by dropping it.
        return jnp.where(usable, logits, jnp.nan)

    def choose(self, logits: Logits, *salts: Any) -> Int[Array, " batch"]:
        """A token for each row, from processed logits."""
        return greedy(logits) if self.key is None else draw(self.key_for(*salts), logits)

    def key_for(self, step: Any, purpose: Any = 0) -> PRNGKeyArray:
        assert self.key is not None
        return jax.random.fold_in(jax.random.fold_in(self.key, step), purpose)


def greedy(logits: Float[Array, "*batch vocab"]) -> Int[Array, "*batch"]:
    """`argmax`, as two plain reductions, which XLA runs much faster on a CPU."""
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    last = logits.shape[-1] - 1
    return jnp.where(logits == logits.max(-1, keepdims=True), ids, last).min(-1)


def draw(key: PRNGKeyArray, logits: Logits) -> Int[Array, " batch"]:
    """Draws a block of ids and then an id in it, which takes far fewer random numbers."""
    batch, vocabulary = logits.shape
    size = min(vocabulary, 256)
    padded = jnp.pad(logits, ((0, 0), (0, -vocabulary % size)), constant_values=-jnp.inf)
    blocks = padded.reshape(batch, -1, size)
    masses = jnp.exp(blocks - logits.max(-1)[:, None, None]).sum(-1)
    outer, inner = jax.random.split(key)
    block = jax.random.categorical(outer, jnp.log(masses))
    within = jax.random.categorical(inner, blocks[jnp.arange(batch), block])
    return (block * size + within).astype(jnp.int32)


def _column(name: str, value: Any, batch: int, copies: int) -> Any:
    array = integers(name, value) if name == "top_k" else as_array(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be a number, or one for each row; got {value!r}.")
    if array.shape not in ((), (batch,), (batch * copies,)):
        raise ValueError(f"`{name}` has shape {array.shape}; expected a scalar or ({batch},).")
    valid, meaning = _RANGES[name]
    if not is_traced(array) and not valid(array).all():
        raise ValueError(f"`{name}` must be {meaning}, got {array.tolist()}.")
    array = array.astype(np.int32 if name == "top_k" else np.float32).reshape(-1, 1)
    return array.repeat(batch * copies // len(array), axis=0)


def _typed_key(key: Any) -> PRNGKeyArray:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(jnp.array(key))
    if not (hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)) or key.ndim:
        raise TypeError(f"`key` must be one JAX key, such as `jax.random.key(0)`; got {key!r}.")
    return key

"""From logits to a token, with the meanings and order of transformers. Nothing is sorted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from flax_cached_attn.core.checks import count, integers
from flax_cached_attn.core.trees import Mixed
from flax_cached_attn.sampling import filters, penalties, processors, row_options
from flax_cached_attn.sampling.draws import Keys, draw, greedy
from flax_cached_attn.sampling.row_options import NUMBERS, RowOptions

Logits = Float[Array, "batch vocab"]
Result = TypeVar("Result")

ALL_ALLOWED = np.uint32(2**32 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Chooses each row's tokens.

    Attributes:
        key: The key of the whole batch, unless each row has its own or all are greedy.
        top_logprobs: How many of the likeliest tokens to record.
        skips_unused: Whether to branch around an option that no row is using. An engine, whose
            program holds every option, does; a GPU pays a little for each branch.
    """

    rows: RowOptions
    processors: Mixed
    pad_id: Int[Array, ""]
    key: PRNGKeyArray | None = None
    top_logprobs: int = dataclasses.field(default=0, metadata={"static": True})
    skips_unused: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(
        cls, options: Mapping[str, Any], max_new_tokens: Any = 0, prompts: int = 1, copies: int = 1
    ) -> "Sampler":
        """Checks a caller's options for `copies` rows of each prompt."""
        functions, reported = options.get("processors", ()), options.get("top_logprobs")
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            raise TypeError(f"`processors` must be a list of functions, got {functions!r:.80}.")
        for function in functions:
            processors.arguments_of(function)
        rows, key = row_options.parse(options, max_new_tokens, prompts, copies)
        return cls(
            rows=rows,
            processors=Mixed.pack(tuple(functions)),
            pad_id=integers("pad_id", options.get("pad_id", 0)).reshape(()),
            key=key,
            top_logprobs=0 if reported is None else count("top_logprobs", reported, minimum=0),
        )

    def check_ids(self, vocabulary: int) -> None:
        self.rows.check_ids(vocabulary)
        count("top_logprobs", self.top_logprobs, minimum=0, maximum=vocabulary)

    def process(
        self,
        logits: Logits,
        tokens: Int[Array, "batch width"],
        lengths: Int[Array, " batch"],
        generated: Int[Array, " batch"],
        allowed: UInt32[Array, "batch words"] | None = None,
    ) -> Logits:
        """The logits to draw from, given each row's `lengths` tokens, of which some are new."""
        rows = self.rows
        if rows.bias_ids is not None and rows.bias_values is not None:
            biased = rows.bias_ids, rows.bias_values
            logits = self._if(biased[0] >= 0, lambda x: penalties.add_bias(x, *biased), logits)
        logits = self._apply(
            "repetition_penalty", penalties.penalize_repeats, logits, tokens, lengths
        )
        logits = self._apply(
            "no_repeat_ngram_size", penalties.ban_repeated_ngrams, logits, tokens, lengths
        )
        logits = self._apply(
            "min_new_tokens",
            lambda x, least: penalties.ban(x, rows.eos_ids, generated[:, None] < least),
            logits,
        )
        real = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
        for function in self.processors.unpack():
            logits = processors.call(
                function, logits, jnp.where(real, tokens, self.pad_id), lengths
            )
        if (mask := rows.allowed if allowed is None else allowed) is not None:
            logits = self._if(
                mask != ALL_ALLOWED, lambda x: penalties.keep_allowed(x, mask), logits
            )
        return self._apply("temperature", self._filter, logits)

    def choose(self, logits: Logits, steps: Int[Array, " batch"], purpose: Any = 0) -> Array:
        """A token for each row, from processed logits."""
        return self.either(lambda: draw(self.keys(steps, purpose), logits), lambda: greedy(logits))

    def either(self, sampled: Callable[[], Result], greedy: Callable[[], Result]) -> Result:
        """`sampled()` if any row samples, and `greedy()` if none does."""
        if (temperature := self.rows.numbers.get("temperature")) is None:
            return greedy()
        return lax.cond(temperature.any(), sampled, greedy) if self.skips_unused else sampled()

    def keys(self, steps: Int[Array, " batch"], purpose: Any = 0) -> Keys:
        """The keys for one use, after each row has made so many steps."""

        def derive(key: PRNGKeyArray, step: Array) -> PRNGKeyArray:
            return jax.random.fold_in(jax.random.fold_in(key, step), purpose)

        if self.key is not None:  # Rows that share a key began together.
            return Keys(derive(self.key, steps.max()))
        assert self.rows.key_data is not None
        keys = jax.random.wrap_key_data(self.rows.key_data, impl="threefry2x32")
        return Keys(jax.vmap(derive)(keys, steps), self.rows.key_row)

    def _filter(self, logits: Logits, temperature: Float[Array, "batch 1"]) -> Logits:
        best = greedy(logits)[:, None]
        ids = jnp.arange(logits.shape[1])[None]
        usable = jnp.isfinite(jax.nn.logsumexp(logits, axis=-1, keepdims=True))
        # Measured from the peak, so that a tiny temperature cannot overflow.
        logits = logits - logits.max(-1, keepdims=True)
        cold = temperature < np.finfo(np.float32).tiny
        logits = logits / jnp.where(cold, 1, temperature)
        logits = jnp.where(cold & (ids != best), -jnp.inf, logits)
        logits = self._apply("top_k", filters.top_k, logits)
        logits = self._apply("top_p", filters.top_p, logits)
        logits = self._apply("min_p", lambda x, p: jnp.where(x < jnp.log(p), -jnp.inf, x), logits)
        # A filter must not hide a NaN by dropping it.
        return jnp.where(usable, logits, jnp.nan)

    def _apply(
        self, name: str, change: Callable[..., Logits], logits: Logits, *args: Any
    ) -> Logits:
        """`change(logits, *args, number)`, if the option of that name is in use."""
        if (number := self.rows.numbers.get(name)) is None:
            return logits
        return self._if(number != NUMBERS[name][0], lambda x: change(x, *args, number), logits)

    def _if(self, used: Array, change: Callable[[Logits], Logits], logits: Logits) -> Logits:
        if not self.skips_unused:
            return change(logits)
        return lax.cond(used.any(), change, lambda unchanged: unchanged, logits)

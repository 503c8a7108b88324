"""From logits to a token, with the meanings and order of transformers. Nothing is sorted."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from flax_cached_attn.core.checks import count, integers
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.sampling import filters, penalties, processors, row_options
from flax_cached_attn.sampling.draws import Keys, draw
from flax_cached_attn.sampling.options import SamplingOptions
from flax_cached_attn.sampling.peaks import Peak
from flax_cached_attn.sampling.processors import Processor
from flax_cached_attn.sampling.row_options import ALL_ALLOWED, NUMBERS, RowOptions

Logits = Float[Array, "batch vocab"]
Result = TypeVar("Result")

_PENALTIES = [name for name in NUMBERS if name not in ("temperature", "top_k", "top_p", "min_p")]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Chooses each row's tokens.

    Attributes:
        key: The key of the whole batch, unless each row has its own or all are greedy.
        top_logprobs: How many of the likeliest tokens to record.
        skips_unused: Whether to branch around an option that no row is using, as a program
            that holds every option does. A GPU pays a little for each branch.
        backend: The backend of the model's attention, which may rule out the native kernels.
    """

    rows: RowOptions
    processors: PackedTree
    pad_id: Int[Array, ""]
    key: PRNGKeyArray | None = None
    top_logprobs: int = dataclasses.field(default=0, metadata={"static": True})
    skips_unused: bool = dataclasses.field(default=False, metadata={"static": True})
    backend: str = dataclasses.field(default="auto", metadata={"static": True})

    @classmethod
    def of(
        cls,
        options: SamplingOptions,
        max_new_tokens: Any = 0,
        prompts: int = 1,
        copies: int = 1,
        functions: Sequence[Processor] = (),
        pad_id: int = 0,
    ) -> "Sampler":
        """Checks a caller's options for `copies` rows of each prompt."""
        if not isinstance(functions, Sequence) or not all(map(callable, functions)):
            raise TypeError(f"`processors` must be a list of functions, got {functions!r:.80}.")
        for function in functions:
            processors.arguments_of(function)
        rows, key = row_options.parse(options, max_new_tokens, prompts, copies)
        reported = 0 if options.top_logprobs is None else options.top_logprobs
        return cls(
            rows=rows,
            processors=PackedTree.pack(tuple(functions)),
            pad_id=integers("pad_id", pad_id).reshape(()),
            key=key,
            top_logprobs=count("top_logprobs", reported, minimum=0),
        )

    def replace(self, **changes: Any) -> "Sampler":
        return dataclasses.replace(self, **changes)

    def select(self, rows: Int[np.ndarray, " n"]) -> "Sampler":
        return self.replace(rows=jax.tree.map(lambda leaf: leaf[rows], self.rows))

    @property
    def has_default_key(self) -> bool:
        """Whether `with_row_keys` leaves every row's draws as they are."""
        return self.key is None or (
            jax.random.key_impl(self.key) == "threefry2x32" and jax.threefry_partitionable.value
        )

    def with_row_keys(self) -> "Sampler":
        """On the host: each row carries its own key, so that it can run beside any others."""
        if self.key is None:
            return self
        places = np.arange(len(self.rows.max_new_tokens), dtype=np.int32)
        data = np.tile(row_options.key_data(self.key), (len(places), 1))
        rows = dataclasses.replace(self.rows, key_data=data, key_row=places)  # type: ignore[arg-type]
        return self.replace(rows=rows, key=None)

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
        used = [
            rows.numbers[name] != NUMBERS[name][0] for name in _PENALTIES if name in rows.numbers
        ]
        used += [] if rows.bias_ids is None else [rows.bias_ids >= 0]
        if used:
            penalize = functools.partial(self._penalize, tokens, lengths, generated)
            logits = self._if(jnp.concatenate(used, axis=1), penalize, logits)
        real = jnp.arange(tokens.shape[1])[None] < lengths[:, None]
        for function in self.processors.unpack():
            logits = processors.call(
                function, logits, jnp.where(real, tokens, self.pad_id), lengths
            )
        if (mask := rows.allowed if allowed is None else allowed) is not None:
            logits = self._if(
                mask != ALL_ALLOWED, lambda x: penalties.keep_allowed(x, mask), logits
            )
        logits = self._apply("temperature", self._filter, logits)
        return logits if rows.is_valid is None else jnp.where(rows.is_valid, logits, jnp.nan)

    def choose(self, logits: Logits, steps: Int[Array, " batch"], purpose: Any = 0) -> Array:
        """A token for each row, from processed logits."""
        return self.either(
            lambda: draw(self.keys(steps, purpose), logits, self.backend),
            lambda: self.peak(logits).token,
        )

    def peak(self, logits: Float[Array, "*batch vocab"]) -> Peak:
        return Peak(logits, self.backend)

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

    def reported(
        self, raw: Float[Array, "batch n vocab"], processed: Float[Array, "batch n vocab"]
    ) -> Float[Array, "batch n vocab"]:
        """The logits whose log-probabilities each row reports."""
        if (wanted := self.rows.reports_processed) is None:
            return raw

        def chosen(raw: Array) -> Array:
            ids = lax.broadcasted_iota(jnp.int32, raw.shape, 2)
            is_greedy = self.rows.numbers.get("temperature", np.zeros((1, 1)))[..., None] == 0
            never = is_greedy & (ids != self.peak(processed).token[..., None])
            return jnp.where(wanted[..., None], jnp.where(never, -jnp.inf, processed), raw)

        return self._if(wanted, chosen, raw)

    def _penalize(
        self,
        tokens: Int[Array, "batch width"],
        lengths: Int[Array, " batch"],
        generated: Int[Array, " batch"],
        logits: Logits,
    ) -> Logits:
        rows, numbers = self.rows, self.rows.numbers
        if rows.bias_ids is not None and rows.bias_values is not None:
            logits = penalties.add_bias(logits, rows.bias_ids, rows.bias_values)
        if (penalty := numbers.get("repetition_penalty")) is not None:
            logits = penalties.penalize_repeats(logits, tokens, lengths, penalty)
        if numbers.keys() & (names := ("presence_penalty", "frequency_penalty")):
            age = lengths[:, None] - jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
            in_answer = (age > 0) & (age <= generated[:, None])
            amounts = (numbers.get(name, np.float32(0)) for name in names)
            logits = penalties.penalize_answer(logits, tokens, in_answer, *amounts)
        if (size := numbers.get("no_repeat_ngram_size")) is not None:
            logits = penalties.ban_repeated_ngrams(logits, tokens, lengths, size)
        if (least := numbers.get("min_new_tokens")) is not None:
            logits = penalties.ban(logits, rows.eos_ids, generated[:, None] < least)
        return logits

    def _filter(self, logits: Logits, temperature: Float[Array, "batch 1"]) -> Logits:
        peak = self.peak(logits)
        ids = jnp.arange(logits.shape[1])[None]
        # Measured from the peak, so that a tiny temperature cannot overflow.
        logits = logits - peak.logit[:, None]
        cold = temperature < np.finfo(np.float32).tiny
        logits = logits / jnp.where(cold, 1, temperature)
        logits = jnp.where(cold & (ids != peak.token[:, None]), -jnp.inf, logits)
        for name, keep in (("top_k", filters.top_k), ("top_p", filters.top_p)):
            logits = self._apply(name, functools.partial(keep, backend=self.backend), logits)
        if (min_p := self.rows.numbers.get("min_p")) is not None:
            logits = jnp.where(logits < jnp.log(min_p), -jnp.inf, logits)
        # A filter must not hide a NaN by dropping it.
        return jnp.where(peak.is_usable[:, None], logits, jnp.nan)

    def _apply(
        self, name: str, change: Callable[[Logits, Array], Logits], logits: Logits
    ) -> Logits:
        """`change(logits, number)`, if the option of that name is in use."""
        if (number := self.rows.numbers.get(name)) is None:
            return logits
        return self._if(number != NUMBERS[name][0], lambda x: change(x, number), logits)

    def _if(self, used: Array, change: Callable[[Logits], Logits], logits: Logits) -> Logits:
        if not self.skips_unused:
            return change(logits)
        return lax.cond(used.any(), change, lambda unchanged: unchanged, logits)

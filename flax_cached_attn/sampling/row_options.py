"""What belongs to a row, as arrays: its limit, EOS ids, key and sampling numbers."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from flax_cached_attn.core.checks import as_array, count, integers, is_key, is_traced, to_host
from flax_cached_attn.core.ladder import bucket
from flax_cached_attn.sampling.options import SamplingOptions

MAX_NEW_TOKENS = 2**28
# Pads lists of ids.
NO_ID = -1
ALL_ALLOWED = np.uint32(2**32 - 1)
# The room for them in a compiled program, until a row needs more.
_EOS_IDS, _BIASED_IDS = 16, 512

# For each number: the value that has no effect, which values are valid, and that in words.
NUMBERS: dict[str, tuple[Any, Callable[[Any], Any], str]] = {
    "temperature": (np.float32(0), lambda x: (x >= 0) & (x < np.inf), "0 or more"),
    "top_k": (np.int32(0), lambda x: x >= 0, "0 (no limit) or more"),
    "top_p": (np.float32(1), lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "min_p": (np.float32(0), lambda x: (x >= 0) & (x <= 1), "between 0 and 1"),
    "repetition_penalty": (np.float32(1), lambda x: (x > 0) & (x < np.inf), "above 0"),
    "presence_penalty": (np.float32(0), lambda x: abs(x) < np.inf, "finite"),
    "frequency_penalty": (np.float32(0), lambda x: abs(x) < np.inf, "finite"),
    "min_new_tokens": (np.int32(0), lambda x: x >= 0, "0 or more"),
    "no_repeat_ngram_size": (np.int32(0), lambda x: x >= 0, "0 (no limit) or more"),
}
_FILTERS = ("top_k", "top_p", "min_p")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOptions:
    """A new value compiles nothing. An option that is `None` is left out of the program.

    Attributes:
        numbers: Those of `NUMBERS` that are in use. Without a temperature, decoding is greedy.
        key_data: A threefry key for each row, unless the batch draws from one key.
        key_row: Which row of a batch's draw from that key this row takes.
        reports_processed: Whether its `logprobs_mode` is `"processed"`.
        allowed: A bit for each token that a constraint allows next.
        is_valid: Whether its traced numbers are in range. Traced code cannot raise, so if they are
            not, the row's logits become NaN, which ends the row.
    """

    max_new_tokens: Int[Array, " batch"]
    eos_ids: Int[Array, "batch ids"]
    numbers: dict[str, Array]
    bias_ids: Int[Array, "batch biased"] | None = None
    bias_values: Float[Array, "batch biased"] | None = None
    key_data: UInt32[Array, "batch 2"] | None = None
    key_row: Int[Array, " batch"] | None = None
    reports_processed: Bool[Array, "batch 1"] | None = None
    allowed: UInt32[Array, "batch words"] | None = None
    is_valid: Bool[Array, "batch 1"] | None = None

    def check_ids(self, vocabulary: int) -> None:
        for name, ids in (("eos_id", self.eos_ids), ("logit_bias", self.bias_ids)):
            if ids is not None and not is_traced(ids) and (ids >= vocabulary).any():
                raise _outside(name, ids.max(), f"0 to {vocabulary - 1}")

    def check_reads_no_prompt(self) -> None:
        """For rows that continue a cache, which holds the keys of their tokens but not the ids."""
        for name in sorted(self.numbers.keys() & {"repetition_penalty", "no_repeat_ngram_size"}):
            if is_traced(values := self.numbers[name]) or (values != NUMBERS[name][0]).any():
                raise ValueError(
                    f"`{name}` needs every earlier token, and `cache` does not hold their ids. "
                    "Pass the whole text as the prompt, with a `prefix_cache` to reuse its keys; "
                    f"or pass `{name}={NUMBERS[name][0]:g}`."
                )

    @property
    def is_plain(self) -> bool:
        """Whether every row is greedy, with no option but its EOS ids."""
        return not self.numbers and self.bias_ids is None and self.reports_processed is None

    def padded(self, *like: "RowOptions", every_option: bool = True) -> "RowOptions":
        """On the host: in shapes that hardly depend on the options, so that one program serves all.

        Lists of ids are padded generously, and to at least the widths of `like`.
        """
        batch = len(self.max_new_tokens)
        widths = np.max([rows._widths for rows in (self, *like)], axis=0).tolist()
        eos, biased = map(bucket, widths, (_EOS_IDS, _BIASED_IDS))

        def padded(array: Any, width: int, value: Any) -> Any:
            full = np.full((batch, width), value)
            if array is not None:
                full[:, : array.shape[1]] = array
            return full

        plain = dataclasses.replace(
            self,
            max_new_tokens=self.max_new_tokens.astype(np.int32),
            eos_ids=padded(self.eos_ids, eos, np.int32(NO_ID)),
        )
        if not every_option:
            return plain
        return dataclasses.replace(
            plain,
            numbers={n: padded(self.numbers.get(n), 1, NUMBERS[n][0]) for n in NUMBERS},
            bias_ids=padded(self.bias_ids, biased, np.int32(NO_ID)),
            bias_values=padded(self.bias_values, biased, np.float32(0)),
            key_data=padded(self.key_data, 2, np.uint32(0)),
            key_row=np.zeros(batch, np.int32) if self.key_row is None else self.key_row.copy(),  # type: ignore[arg-type]
            reports_processed=padded(self.reports_processed, 1, np.False_),
            allowed=None if self.allowed is None else self.allowed.copy(),
        )

    def with_rows(self, rows: Int[np.ndarray, " n"], new: "RowOptions") -> "RowOptions":
        """On the host: with row `rows[i]` from row `i` of `new`, unless that is past the last."""
        copy, exists = self.padded(new), rows < len(self.max_new_tokens)
        for whole, part in zip(jax.tree.leaves(copy), jax.tree.leaves(new), strict=True):
            whole[rows[exists]] = part[exists]
        return copy

    @property
    def _widths(self) -> tuple[int, int]:
        return self.eos_ids.shape[1], 0 if self.bias_ids is None else self.bias_ids.shape[1]


def parse(
    options: SamplingOptions, max_new_tokens: Any, prompts: int, copies: int = 1
) -> tuple[RowOptions, PRNGKeyArray | None]:
    """Checks a caller's options for `copies` rows of each prompt.

    Returns:
        The rows' options, and the key of the whole batch if there is one.
    """

    def spread(name: str, array: Any, rank: int = 0) -> Any:
        leading, rest = array.shape[: array.ndim - rank], array.shape[array.ndim - rank :]
        if leading not in ((), (prompts,), (prompts * copies,)):
            raise ValueError(
                f"`{name}` has shape {array.shape}; expected a scalar or ({prompts},): one value, "
                "or one for each prompt."
            )
        array = array.reshape(*(leading or (1,)), *rest)
        return array.repeat(prompts * copies // len(array), axis=0)

    given = {name: value for name in NUMBERS if (value := getattr(options, name)) is not None}
    if copies > 1 or given.keys() & _FILTERS:
        given.setdefault("temperature", 1.0)
    values = {
        name: spread(name, checked_number(name, value))[:, None] for name, value in given.items()
    }
    temperature, key = values.get("temperature"), options.key
    if key is None and temperature is not None and (is_traced(temperature) or temperature.any()):
        raise ValueError(
            "Sampling needs a `key`, such as `key=jax.random.key(0)`. For greedy decoding, "
            "leave the sampling options out or pass `temperature=0`."
        )
    fields: dict[str, Any] = {}
    if unchecked := [NUMBERS[name][1](value) for name, value in values.items() if is_traced(value)]:
        fields["is_valid"] = jnp.stack(unchecked).all(0)
    if key is None or temperature is None:
        key = None
        values = {n: v for n, v in values.items() if n not in ("temperature", *_FILTERS)}

    if options.logprobs_mode not in ("raw", "processed"):
        raise ValueError(
            f'`logprobs_mode` must be "raw" or "processed", got {options.logprobs_mode!r}.'
        )
    if options.logprobs_mode == "processed":
        fields["reports_processed"] = np.ones((prompts * copies, 1), bool)
    if options.logit_bias is not None:
        ids, biases = (spread("logit_bias", x, rank=1) for x in _biases(options.logit_bias))
        fields |= {"bias_ids": ids, "bias_values": biases}
    if key is not None and (key := _typed(key)).ndim:
        data, rows = spread("key", key_data(key), rank=1), np.arange(prompts * copies)
        key, fields["key_data"] = None, data
        fields["key_row"] = (rows % (len(data) // len(_typed(options.key)))).astype(np.int32)
    return RowOptions(
        max_new_tokens=spread("max_new_tokens", _limits(max_new_tokens)),
        eos_ids=spread("eos_id", _eos_ids(options.eos_id), rank=1),
        numbers=values,
        **fields,
    ), key


def key_data(key: PRNGKeyArray) -> UInt32[Array, "*keys 2"]:
    """The data of a threefry key. A key of another kind seeds one."""
    if jax.random.key_impl(key) == "threefry2x32":
        return as_array(jax.random.key_data(key))
    seeds = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(key.reshape(-1))
    return as_array(seeds).reshape(*key.shape, 2)


def _limits(value: Any) -> Int[np.ndarray, "*prompts"]:
    is_list = not is_traced(value) and np.ndim(value) == 1
    limits = [count("max_new_tokens", n, 0) for n in (to_host(value) if is_list else [value])]
    # A model's own limit makes a better error than ours, and is checked first.
    return np.array([min(n, 2**62) for n in limits]).reshape(-1 if is_list else ())


def checked_number(name: str, value: Any) -> Any:
    neutral, valid, meaning = NUMBERS[name]
    array = integers(name, value) if neutral.dtype == np.int32 else as_array(value)
    if not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(f"`{name}` must be a number, or one for each row; got {value!r}.")
    if not is_traced(array) and not valid(array).all():
        raise ValueError(f"`{name}` must be {meaning}, got {array.tolist()}.")
    return array.astype(neutral.dtype)


def _eos_ids(value: Any) -> Int[Array, "*prompts ids"]:
    def flat(ids: Any) -> Any:
        listed = sorted(ids) if isinstance(ids, set | frozenset) else [] if ids is None else ids
        ids = integers("eos_id", listed).reshape(-1)
        if not is_traced(ids) and (ids < 0).any():
            raise _outside("eos_id", ids.min(), "0 or more")
        return ids

    is_nested = isinstance(value, Sequence) and any(
        row is None or isinstance(row, set | frozenset) or np.ndim(row) for row in value
    )
    if not (is_nested or getattr(value, "ndim", 0) > 1):
        return flat(value)
    rows = [flat(row) for row in (value if is_nested else as_array(value))]
    ids = stack_padded(rows, NO_ID)
    return ids[0] if len(ids) == 1 or (not is_traced(ids) and (ids == ids[:1]).all()) else ids


def _biases(value: Any) -> tuple[Int[Array, "*prompts n"], Float[Array, "*prompts n"]]:
    if isinstance(value, Sequence) and value and not isinstance(value, str):
        ids, biases = zip(*(_biases(row or {}) for row in value), strict=True)
        return stack_padded(ids, NO_ID), stack_padded(biases, 0)
    if not isinstance(value, Mapping) or not all(isinstance(i, numbers.Integral) for i in value):
        raise TypeError(f"`logit_bias` must map token ids, as ints, to numbers; got {value!r:.80}.")
    ids, biases = integers("logit_bias", list(value)), as_array(list(value.values()))
    if (ids < 0).any():
        raise _outside("logit_bias", ids.min(), "0 or more")
    is_number = biases.shape == ids.shape and jnp.issubdtype(biases.dtype, jnp.number)
    if not is_number or not (is_traced(biases) or (biases < np.inf).all()):
        raise ValueError(f"`logit_bias` must hold finite numbers or `-inf`; got {value!r:.80}.")
    return ids, biases.astype(np.float32)


def stack_padded(rows: Sequence[Any], padding: Any) -> Any:
    """Rows of any lengths as one array, which is NumPy unless a row is traced."""
    xp, width = jnp if is_traced(rows) else np, max(map(len, rows))
    return xp.stack([xp.pad(row, (0, width - len(row)), constant_values=padding) for row in rows])


def _typed(key: Any) -> PRNGKeyArray:
    if isinstance(key, list | tuple) and key and all(hasattr(one, "dtype") for one in key):
        key = jax.random.wrap_key_data(as_array([key_data(_typed(one)) for one in key]))
    if getattr(key, "dtype", None) == np.uint32 and key.ndim in (1, 2):
        return jax.random.wrap_key_data(jnp.array(key))
    if not is_key(key):
        raise TypeError(
            "`key` must be a JAX key, such as `jax.random.key(0)`, or one for each prompt; "
            f"got {key!r:.80}."
        )
    return key


def _outside(name: str, token: Any, valid: str) -> ValueError:
    return ValueError(
        f"`{name}` holds the id {token}, but the model's ids are {valid}. For none, pass None."
    )

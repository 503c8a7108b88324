"""Rotary position embedding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.core.checks import count, is_traced


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Slows the low frequencies by `factor` and keeps the high ones, as Llama 3.1 does."""

    factor: float
    original_length: int
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def _kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        rotations = self.original_length * frequencies / (2 * math.pi)
        low, high = self.low_frequency_factor, self.high_frequency_factor
        return np.clip((rotations - low) / (high - low), 0, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """YaRN.

    Attributes:
        attention_factor: Multiplies queries and keys; `None` is `0.1 ln(factor) + 1`.
        truncate: Whether the ramp between kept and slowed frequencies begins and ends at whole
            dimensions.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def _kept(self, frequencies: np.ndarray, base: float) -> np.ndarray:
        pairs = len(frequencies)

        def pair_with(rotations: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * rotations), base)

        first, last = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary embedding, for a layer's `rope` field. Angles are computed in float32.

    Attributes:
        base: The base of the wavelengths.
        pairing: `"halves"` rotates dimension `i` with `i + dims / 2`, as Llama does in
            transformers; `"adjacent"` rotates `2i` with `2i + 1`, as GPT-J does.
        dims: How many leading dimensions of a head are rotated. `None`: all.
        scaling: A number that positions are divided by, a `Llama3Scaling` or a `YarnScaling`.
        frequencies: In place of `base` and `scaling`, one for each pair, in radians a position.
            0 leaves a pair alone.
    """

    base: float = 10_000.0
    _: dataclasses.KW_ONLY
    pairing: Literal["halves", "adjacent"] = "halves"
    dims: int | None = None
    scaling: float | Llama3Scaling | YarnScaling | None = None
    frequencies: Sequence[float] | Float[np.ndarray, " pairs"] | None = None

    def __post_init__(self) -> None:
        if self.pairing not in ("halves", "adjacent"):
            raise ValueError(f"`pairing` must be 'halves' or 'adjacent', got {self.pairing!r}.")
        if not (self.base > 0 and self._factor > 0):
            raise ValueError(f"`base` and the scaling factor must be positive: {self}.")
        if self.dims is not None:
            count("dims", self.dims, minimum=2)
        if self.frequencies is None:
            return
        if is_traced(self.frequencies):
            raise TypeError("`frequencies` are fixed when compiling; compute them with NumPy.")
        given = np.asarray(self.frequencies, np.float32)
        if given.ndim != 1 or not np.isfinite(given).all() or self.scaling is not None:
            raise ValueError(
                f"`frequencies` must be one finite number for each pair, with no `scaling`: {self}."
            )
        object.__setattr__(self, "frequencies", tuple(given.tolist()))  # to be hashable

    def __call__(
        self, x: Float[Array, "*batch time heads head_dim"], positions: Int[Array, "*batch time"]
    ) -> Float[Array, "*batch time heads head_dim"]:
        """Rotates each head of `x` by its token's position."""
        dims = x.shape[-1] if self.dims is None else self.dims
        if dims % 2 or dims > x.shape[-1]:
            raise ValueError(
                f"Rotary rotates pairs, so `dims` must be even and at most the head size, "
                f"{x.shape[-1]}; it is {dims}."
            )
        frequencies = self._frequencies(dims).reshape((1,) * (positions.ndim + 1) + (-1,))
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        cos, sin = (self._gain * function(angles) for function in (jnp.cos, jnp.sin))
        if self.pairing == "halves":
            a, b = x[..., : dims // 2], x[..., dims // 2 : dims]
        else:
            a, b = x[..., 0:dims:2], x[..., 1:dims:2]
        # Pairing cos and sin, and not the results, keeps XLA from computing them for every head.
        cos, sin = self._paired(cos, cos), self._paired(-sin, sin)
        rotated = (x[..., :dims] * cos + self._paired(b, a) * sin).astype(x.dtype)
        return rotated if dims == x.shape[-1] else jnp.concatenate([rotated, x[..., dims:]], -1)

    def turns(self, head_dim: int) -> Bool[np.ndarray, " head_dim"]:
        """Which dimensions of a head it changes."""
        dims = self.dims or head_dim
        pairs = self._frequencies(dims) != 0
        turned = np.tile(pairs, 2) if self.pairing == "halves" else pairs.repeat(2)
        return np.pad(turned, (0, max(head_dim - dims, 0)))

    def _paired(
        self, first: Float[Array, "*shape pairs"], second: Float[Array, "*shape pairs"]
    ) -> Float[Array, "*shape dims"]:
        if self.pairing == "halves":
            return jnp.concatenate([first, second], -1)
        return jnp.stack([first, second], -1).reshape(*first.shape[:-1], 2 * first.shape[-1])

    @property
    def _factor(self) -> float:
        if isinstance(self.scaling, Llama3Scaling | YarnScaling):
            return self.scaling.factor
        return 1.0 if self.scaling is None else self.scaling

    @property
    def _gain(self) -> float:
        if not isinstance(self.scaling, YarnScaling):
            return 1.0
        return self.scaling.attention_factor or 0.1 * math.log(max(self._factor, 1)) + 1

    def _frequencies(self, dims: int) -> np.ndarray:
        if self.frequencies is not None:
            if 2 * len(self.frequencies) != dims:
                raise ValueError(
                    f"Rotary has {len(self.frequencies)} `frequencies` for {dims // 2} pairs. Give "
                    "0 for a pair that is not rotated, or set `dims`."
                )
            return np.array(self.frequencies, np.float32)
        # Rounded at each step as checkpoints were trained: a last bit shows at long range.
        exponents = np.arange(0, dims, 2, dtype=np.float32) / np.float32(dims)
        frequencies = 1 / (float(self.base) ** exponents.astype(np.float64)).astype(np.float32)
        kept: np.ndarray | float = 0.0
        if isinstance(self.scaling, Llama3Scaling | YarnScaling):
            kept = self.scaling._kept(frequencies, self.base)
        return (frequencies * kept + frequencies / self._factor * (1 - kept)).astype(np.float32)

"""The inputs of a caller's own loop, which need not be token ids."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from flax_cached_attn.core.checks import as_array, is_traced, numpy_for
from flax_cached_attn.core.columns import with_width
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.prompts import FEATURES, Prompts


class Inputs(NamedTuple):
    """Inputs in the form that generation takes prompts.

    Attributes:
        tokens: The ids; or zeros in their shape, if there are `features`.
        features: A pytree of `[batch, time, ...]` arrays, or `None` for ids.
    """

    tokens: Any
    features: Any = None

    @classmethod
    def of_prompts(cls, given: Any) -> "Inputs":
        """From a pytree of `[batch, time, ...]` arrays, or from a list of rows of any lengths."""
        if isinstance(given, str) or (_is_list(given) and all(map(_is_row_of_ids, given))):
            return cls(given)
        if not _is_list(given):
            shape = _leading_shape(given, 2, "[batch, time, ...]")
            if _are_ids(given, 2):
                return cls(given)
            return cls(np.zeros(shape, np.int32), jax.tree.map(_as_feature, given))
        rows = [as_array(row) if _is_list(row) else jax.tree.map(as_array, row) for row in given]
        lengths = [_leading_shape(row, 1, "[time, ...] in each row")[0] for row in rows]

        def stacked(*parts: Any) -> Any:
            return numpy_for(parts).concatenate(
                [with_width(_as_feature(x)[None], max(lengths)) for x in parts]
            )

        return cls([np.zeros(n, np.int32) for n in lengths], jax.tree.map(stacked, *rows))

    @classmethod
    def of_position(cls, given: Any) -> "Inputs":
        """From a pytree of `[batch, ...]` arrays, to which it adds the axis of time."""
        with_time = jax.tree.map(lambda leaf: leaf[:, None], given)
        if _are_ids(with_time, 2):
            return cls(with_time.astype(jnp.int32))
        return cls(jnp.zeros((len(jax.tree.leaves(given)[0]), 1), jnp.int32), with_time)

    def among(self, prompt_kwargs: Any) -> dict[str, Any]:
        """The model's arguments for each token, with any features."""
        own = {} if self.features is None else {FEATURES: self.features}
        return dict(prompt_kwargs or {}) | own


def checked_position(given: Any) -> Any:
    """A step's inputs as a pytree of `[batch, ...]` arrays."""
    given = as_array(given) if _is_list(given) else given
    _leading_shape(given, 1, "[batch, ...], one position of each row")
    return given


def padded_with_last(prompts: Prompts) -> Prompts:
    """With each row's last features in its padding.

    A model may give NaN for zeros, as one that divides by their norm does, and that would reach
    the gradients.
    """
    if FEATURES not in prompts.kwargs:
        return prompts
    xp, width = numpy_for(prompts), jax.tree.leaves(prompts.kwargs[FEATURES])[0].shape[1]
    # An empty row takes those of the longest.
    rows = xp.where(prompts.lengths > 0, np.arange(len(prompts)), prompts.lengths.argmax())[:, None]
    columns = xp.minimum(np.arange(width)[None], (xp.asarray(prompts.lengths)[rows] - 1).clip(0))
    features = jax.tree.map(lambda x: xp.asarray(x)[rows, columns], prompts.kwargs[FEATURES])
    return prompts.replace(kwargs={**prompts.kwargs, FEATURES: features})


def ids_in(prompts: Prompts, info: ModelInfo) -> Int[Any, "batch time *codebooks"]:
    """The ids among the inputs: one array of integers, in the shape that `sample` would give.

    Other integers, such as an observation's, may well be negative.
    """
    features = prompts.kwargs.get(FEATURES)
    rank = 1 + max(jax.tree.leaves(info.outputs)[0].ndim, 1)
    return features if _are_ids(features, rank) else prompts.tokens


def has_negative_id(prompts: Prompts, info: ModelInfo) -> Bool[Array, " batch"]:
    """For each row. `sample` gives -1 where it cannot raise."""
    ids = ids_in(prompts, info)
    return (ids < 0).reshape(len(ids), -1).any(1)


def _as_feature(value: Any) -> Any:
    """`as_array`, in the type that JAX would give it."""
    array = as_array(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _are_ids(value: Any, rank: int) -> bool:
    return getattr(value, "ndim", None) == rank and jnp.issubdtype(value.dtype, jnp.integer)


def _is_list(value: Any) -> bool:
    """Whether it lists rows or numbers. A tuple that holds arrays is a pytree."""
    if type(value) is tuple:
        return not any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value))
    return isinstance(value, list | range)


def _is_row_of_ids(row: Any) -> bool:
    """Also true of a mistake such as text or a bare id, for which `Prompts` has the error."""
    if isinstance(row, str | int | np.integer):
        return True
    array = as_array(row) if _is_list(row) else row
    return _are_ids(array, 1) or (not is_traced(array) and getattr(array, "shape", None) == (0,))


def _leading_shape(tree: Any, rank: int, form: str) -> tuple[int, ...]:
    shapes = {getattr(leaf, "shape", ())[:rank] for leaf in jax.tree.leaves(tree)}
    if len(shapes) != 1 or len(shape := shapes.pop()) != rank or 0 in shape:
        raise ValueError(
            f"`inputs` must be an array of {form}, or a pytree of such arrays that agree in those "
            f"axes, none of which is empty; got the shapes {jax.tree.map(np.shape, tree)!s:.200}."
        )
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise TypeError("`prefill` and `step` need fixed shapes. For symbolic ones, call `apply`.")
    return shape

"""Refuses `prompt_kwargs` that cannot go on with zeros, which is what generated tokens are given.

Nothing in a model says how such an argument goes on. So this goes by the usual names of positions
and of padding masks and, where the values can be seen, by what they look like.
"""

import re
from typing import Any

import jax
import numpy as np

from flax_cached_attn.core.checks import is_traced, to_host
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.errors import ModelContractError

_OF_TOKENS = "((decoder|inputs?|tokens?|cache)_)?"
_POSITIONS = re.compile(_OF_TOKENS + "pos(itions?)?(_ids?)?")
_MASK = re.compile(_OF_TOKENS + "((attention|attn|padding)_)?mask")


def check_zeros_continue(prompts: Prompts) -> None:
    """Raises for an argument that seems to hold positions or to mark the real tokens."""
    # Beside features, such as an image's patches, flags and indices may well select among those.
    has_features = any(leaf.ndim > 2 for leaf in jax.tree.leaves(dict(prompts.kwargs)))
    for name, values in prompts.kwargs.items():
        if name == "positions" or values is None:
            continue
        rows = [] if has_features else _visible_rows(values, prompts)
        counts = bool(rows) and all((np.diff(row) == 1).all() for row in rows)
        if _POSITIONS.fullmatch(name) or (counts and prompts.longest > 2):
            problem = (
                "looks like positions, which go on only under the name `positions`. Rename it, or "
                f"pass `method=lambda m, tokens, positions: m(tokens, {name}=positions)`"
            )
        elif _MASK.fullmatch(name) or (rows and all((row == 1).all() for row in rows)):
            problem = (
                "looks like a mask of the real tokens, so the model would take new tokens for "
                "padding. Leave it out, or make it of ones in a `method`, and pass the prompts' "
                "padding as generation's own `attention_mask`"
            )
        else:
            continue
        raise ModelContractError(
            f"Generated tokens get zeros for `prompt_kwargs`. By its name or its values, '{name}' "
            f"{problem}. If zeros are right for it, pass `check_model=False`."
        )


def _visible_rows(values: Any, prompts: Prompts) -> list[np.ndarray]:
    """Each prompt's values, or none unless they are several concrete numbers, one for a token."""
    if getattr(values, "ndim", 0) != 2 or prompts.longest < 2 or is_traced(values, prompts.lengths):
        return []
    rows = zip(to_host(values).astype(float), prompts.lengths, strict=True)
    return [row[:length] for row, length in rows]

"""What the proof finds in a model, and where that is in the user's code."""

import enum
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flax_cached_attn.errors import Breach

# An equation of a jaxpr, after those of the functions and loops that it is within.
Site = tuple[Any, ...]
WAY_OUT = "Pass `check_model=False` to skip this check."
# Outputs that differ between two calls do not show which of these is the cause.
EITHER = Breach.POSITIONS | Breach.MIXING
_FRAMEWORKS = {"jax", "flax", "flax_cached_attn"}


class Cause(enum.Enum):
    """The first five are breaches of the contract. The trace cannot judge the others."""

    POSITION = (
        "{name} uses values that follow a token's index within the call, as `jnp.arange(time)` "
        "and `table[:time]` do, at {place}. With a cache they start again at every call. Take "
        "positions from `Positions` or a parameter named `positions`, or use the layer's `rope`."
    )
    MIXING = (
        "{name} mixes or moves tokens outside the cached layers, at {place}. With a cache, a call "
        "holds only its own tokens, and other requests in its other rows. Put a convolution, a "
        "shift, pooling or a recurrence in `Recurrent`, attend with this package's layers and "
        "`decode=True`, and count tokens with `Positions`."
    )
    LENGTH = (
        "{name} computes with the number of tokens in the call, at {place}. With a cache that is "
        "not the length of the sequence. Take positions from `Positions`."
    )
    NOISE = (
        "{name} draws random numbers for each token at {place}, from a key that generation cannot "
        "renew, so every step would draw the same. Pass the key in `rngs`, or as an argument made "
        "with `jax.random.key` and not `PRNGKey`; or `fold_in` each token's position."
    )
    TWO_NOISES = (
        "{name} draws random numbers at {place} that must be the same at every step, and elsewhere "
        "noise for each token, for which generation renews all of its keys. Draw the former "
        "beforehand and pass them in `row_kwargs`, or `fold_in` each token's position for the rest."
    )
    CUSTOM = (
        "The `attention_fn` of {name}'s layer at {place} gives a token other results in another "
        "call. With a cache its queries are only the new tokens, and its keys are all the slots. "
        "Let it go by its `mask` alone, and give positions to the layer, as `rope` or `bias`."
    )
    BRANCH = (
        "{name} gives a token other results in a call of {first} than in one of {second}; the two "
        "part at or just before {place}. With a cache, a call's length is not the sequence's. Let "
        "every branch on it compute the same, or choose by `Positions` or by a fixed setting."
    )
    RECURRENCE = (
        "The function that {name} gives to `Recurrent` at {place} has other outputs when "
        "a sequence is split between calls. It must go on from the `state` that it is given, look "
        "at no later token and no other row, and with `parallel` return the state after each "
        "row's `lengths` tokens, since the rest are padding."
    )
    SELECTION = (
        "Given `logits_at`, {name} does not return the logits of those tokens; it goes its own way "
        "at {place}. Prompts are padded, so `x[:, -1:]` is not the last token. After the last "
        "cached layer, take `jnp.take_along_axis(x, logits_at[:, None, None], axis=1)`."
    )
    CUT = "Some of the call's tokens are cut out, or joined to others."
    UNKNOWN = "The trace does not show where tokens go."


class Finding(NamedTuple):
    cause: Cause
    site: Site


def places(sites: Iterable[Site]) -> str:
    """The first few distinct lines of the user's code that made these operations."""
    lines = [*dict.fromkeys(filter(None, map(_line, sites)))][:3]
    return " and ".join(lines) or "a line that the trace does not record"


def _line(site: Sequence[Any]) -> str | None:
    for equation in reversed(site):
        frames = getattr(equation.source_info.traceback, "frames", ())
        # JAX reuses the trace of a function, whose outer frames are those of its first caller.
        for frame in itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, frames):
            if _is_the_users(frame.file_name):
                return f"{frame.file_name}:{frame.line_num}"
    return None


def _is_the_users(file: str) -> bool:
    """Whether it is outside the frameworks' packages and Python's own modules."""
    package = folder = os.path.dirname(file)
    while os.path.isabs(folder) and os.path.exists(os.path.join(folder, "__init__.py")):
        package, folder = folder, os.path.dirname(folder)
    return os.path.basename(package) not in _FRAMEWORKS and folder != os.path.dirname(os.__file__)

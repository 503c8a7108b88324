"""What the proof finds in a model, and where that is in the user's code."""

import enum
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flax_cached_attn.errors import Breach, ModelContractError

# An equation of a jaxpr, after those of the functions and loops that it is within.
Site = tuple[Any, ...]
WAY_OUT = "Pass `check_model=False` to skip this check."
_FRAMEWORKS = {"jax", "flax", "flax_cached_attn"}


class Cause(enum.Enum):
    """What can be found, and what to tell the user if the model is refused for it."""

    POSITION = (
        "{name} uses values that follow a token's index within the call, as `jnp.arange(time)` "
        "and `table[:time]` do, at {place}. With a cache they start again at every call. Take "
        "positions from `Positions` or a parameter named `positions`, or use the layer's `rope`."
    )
    MIXING = (
        "{name} mixes or moves tokens outside the cached layers, at {place}. With a cache, a call "
        "holds only its own tokens, and other requests in its other rows. Put a convolution, a "
        "shift, pooling or a recurrence in `Recurrent`, and attend with this package's layers and "
        "`decode=True`. Take a mean, a scale or the decision to exit early for each token alone, "
        "and look up each token's own position, as `table[positions]` does."
    )
    STEERING = (
        "{name} compares, counts or sorts the ids or positions of several tokens, at {place}. "
        "With a cache, a call holds only some of a row's tokens, and other requests in its other "
        "rows. Decide for each token by its own id and position, as with `jnp.where`, or by a "
        "fixed setting. Give each token of an image its features in `prompt_kwargs`, and count "
        "tokens with `Positions` or `Recurrent`."
    )
    THRESHOLD = (
        "{name} looks across tokens at their predictions, or at whether their activations pass a "
        "threshold, at {place}. With a cache, a call holds only some of a row's tokens, and other "
        "requests in its other rows. Whether that changes a result depends on the weights, so it "
        "cannot be checked. Decide for each token alone with `jnp.where`, give a loop a fixed "
        "number of rounds, and route tokens to experts by a router's `argmax` or `top_k`."
    )
    ROW = (
        "{name} uses values that follow a row's index in the batch, at {place}. Generation adds, "
        "moves and regroups rows. Pass what belongs to each row in `row_kwargs`."
    )
    FLAX = (
        "The attention layer{layer} is Flax's own and keeps no cache, so at {place} it sees only "
        "the tokens of one call. Import it from flax_cached_attn, and build it with `decode=True`."
    )
    CACHE = (
        "The outputs of {name} depend on what its cache holds, other than through this package's "
        "layers. A model may read only `cache_lengths`, and only before it calls the layer. Share "
        "keys with `return_kv`, and take positions from `Positions`."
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
        "{name} gives a token other results in a call of {first} than in a call of {second}. The "
        "first difference is at or just before {place}. With a cache, a call's length is not the "
        "sequence's, and generation pads and regroups the batch. Compute nothing from either size, "
        "and let every branch on them give the same. Take positions from `Positions`."
    )
    RECURRENCE = (
        "The function that {name} gives to `Recurrent` at {place} has other outputs when a "
        "sequence is split between calls, padded, or run beside other rows. It must go on from the "
        "`state` that it is given, look at no later token and no other row, and with `parallel` "
        "return the state after each row's `lengths` tokens, since the rest are padding."
    )
    SELECTION = (
        "Given `logits_at`, {name} does not return the logits of those tokens; it goes its own way "
        "at {place}. Prompts are padded, so `x[:, -1:]` is not the last token. After the last "
        "cached layer, take `jnp.take_along_axis(x, logits_at[:, None, None], axis=1)`."
    )
    UNKNOWN = (
        "{name} rearranges or counts the call's tokens at {place}, and a token's output then "
        "depends on its index in the call or on the other tokens there. Give experts no capacity "
        "that drops tokens, take positions from `Positions`, and put what else looks across tokens "
        "in `Recurrent`."
    )
    NOT_FINITE = (
        "What {name} does at {place} can only be checked by running it, and no weights that were "
        "tried give finite outputs."
    )
    LARGE = (
        "{name} takes another branch for {first} tokens than for {second}, near {place}, and that "
        "is too long to check. With a cache, a call's length is not the sequence's, so let nothing "
        "depend on it."
    )
    TABLE = (
        "The table that {name}'s positions index at {place} is only as long as the call needs. "
        "With a cache, a call's length is not the sequence's. Give the table a fixed length."
    )
    CUT = "Some of the call's tokens are cut out, or joined to others."


# The analysis refuses a model for the first kind of finding, and leaves the second to numbers.
BREACHES = {Cause.POSITION, Cause.ROW, Cause.MIXING, Cause.STEERING}
BREACHES |= {Cause.THRESHOLD, Cause.CACHE, Cause.NOISE, Cause.SELECTION}
DOUBTS = {Cause.UNKNOWN, Cause.CUT, Cause.CUSTOM}
# What `init_cache` holds against a model. In a loop of the user's own, each call can have another
# key and each row keeps its place. Outputs that differ between calls do not show which is at fault.
_CERTAIN = dict.fromkeys([Cause.POSITION, Cause.TABLE], Breach.POSITIONS)
_CERTAIN |= dict.fromkeys([Cause.MIXING, Cause.STEERING, Cause.FLAX], Breach.MIXING)
_CERTAIN |= dict.fromkeys(
    [Cause.UNKNOWN, Cause.CUSTOM, Cause.BRANCH, Cause.RECURRENCE], Breach.POSITIONS | Breach.MIXING
)


class Finding(NamedTuple):
    """`number` is the size of a `TABLE`."""

    cause: Cause
    site: Site
    number: int = 0


def refusal(cause: Cause, name: str, sites: Iterable[Site], **more: Any) -> ModelContractError:
    message = cause.value.format(name=name, place=places(sites), **more)
    return ModelContractError(f"{message} {WAY_OUT}", _CERTAIN.get(cause))


def key_of(site: Site) -> tuple[int, ...]:
    return tuple(map(id, site))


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

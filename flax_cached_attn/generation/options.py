"""The keyword options of generation, each documented where it is declared.

Wherever one is "for each prompt", a single value serves all of them.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar, get_args

import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.model.protocol import Method, framework_of
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.sampling.processors import Processor

TokenIds: TypeAlias = Sequence[Sequence[int]] | Int[Array, "batch time"] | np.ndarray
Integers: TypeAlias = int | Sequence[int] | Int[ArrayLike, "..."]
Numbers: TypeAlias = float | Sequence[float] | ArrayLike
Function = TypeVar("Function", bound=Callable[..., Any])


class PenaltyOptions(TypedDict, total=False):
    """What changes the logits, and what ends a row. Each is for each prompt."""

    eos_id: Integers | Sequence[Sequence[int]] | None
    """One id or several, which end a row. A list of lists gives each prompt its own."""
    min_new_tokens: Integers | None
    """No EOS is drawn before a row has this many new tokens."""
    logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
    """Numbers to add to the logits of these ids; `-inf` bans one."""
    repetition_penalty: Numbers | None
    """Divides positive and multiplies negative logits of the row's tokens."""
    no_repeat_ngram_size: Integers | None
    """No run of this many tokens occurs twice in a row, its prompt included; 0 allows all."""


class SamplingOptions(PenaltyOptions, total=False):
    """How a token is chosen. It is the likeliest unless a temperature or a filter is given."""

    temperature: Numbers | None
    """0 is greedy."""
    top_k: Integers | None
    """Keeps the `k` likeliest tokens; 0 keeps all."""
    top_p: Numbers | None
    """Keeps the likeliest tokens until their mass reaches it."""
    min_p: Numbers | None
    """Keeps tokens at least this fraction as likely as the likeliest."""
    key: PRNGKeyArray | Sequence[PRNGKeyArray] | None
    """A JAX key, which sampling needs: one for the call, or one for each prompt."""
    top_logprobs: int | None
    """How many of the likeliest tokens to report at each step."""


class InputOptions(TypedDict, total=False):
    """What the model is given for each prompt, beside its tokens."""

    row_kwargs: Mapping[str, Any] | None
    """Keyword arguments of `[batch, ...]`, which are forked with their rows."""
    prompt_kwargs: Mapping[str, Any] | None
    """Keyword arguments of `[batch, prompt_time, ...]`, which are zeros for generated tokens."""
    prefix_lengths: Integers | None
    """How many of a prompt's first tokens all see one another."""


class ModelOptions(TypedDict, total=False):
    """How the model is called."""

    method: Method
    """The model's method to call, as for linen's `apply`."""
    model_kwargs: Mapping[str, Any] | None
    """Keyword arguments that all rows share."""
    check_model: bool
    """Whether to check a new model: its logits must not depend on how its input is split."""


class PromptOptions(InputOptions, ModelOptions, total=False):
    """The options of every function that takes a batch of prompts."""

    prompt_lengths: Integers | None
    """The real tokens in each row of an array that is padded on the right."""
    attention_mask: ArrayLike | None
    """Or 1 at each real token of an array that is padded on either side."""


class ContinuationOptions(PromptOptions, PenaltyOptions, total=False):
    """The options that `generate` and `beam_search` share."""

    processors: Sequence[Processor]
    """Pure functions of `(logits, tokens, lengths)`, or of the first one or two, giving logits."""
    pad_id: int
    """Fills `tokens` after a row's end."""
    cache: Cache | None
    """A cache that the prompts continue. It is copied, and stays usable."""
    prefix_cache: PrefixCache | None
    """Reuses, and stores, the keys of token prefixes."""


class GenerateOptions(ContinuationOptions, SamplingOptions, total=False):
    """The options of `generate` and `stream`."""

    return_cache: bool
    """Whether to return a cache that holds every returned token."""
    num_samples: int
    """Rows for each prompt, from one prefill; a prompt's rows are adjacent."""
    draft: Draft | PromptLookup | None
    """Decodes speculatively. The result's distribution does not change."""
    max_length: int | None
    """The capacity of the cache, which then never grows. It overrides the layers' field."""
    max_rows: int | None
    """Runs the prompts through this many rows, each refilled when it ends. Not for `stream`."""


class BeamOptions(ContinuationOptions, total=False):
    """The options of `beam_search`."""

    num_beams: int
    """How many continuations to keep for each prompt."""
    length_penalty: float
    """A score is the sum of log-probabilities over `length ** length_penalty`."""


class ScoreOptions(PromptOptions, total=False):
    """The options of `score`."""

    continuation_lengths: Integers | None
    """The real tokens in each row of an array of continuations, padded on the right."""


class RequestOptions(SamplingOptions, InputOptions, total=False):
    """The options of `Engine.add`, which have no batch axis."""


# Every other option defaults to None.
DEFAULTS: dict[str, Any] = {
    "check_model": True,
    "length_penalty": 1.0,
    "num_beams": 4,
    "num_samples": 1,
    "pad_id": 0,
    "processors": (),
    "return_cache": False,
}


def with_options(function: Function) -> Function:
    """Spells out `**options: Unpack[...]` in a signature, refuses others and fills in defaults.

    If the function takes `model, variables`, it also lets an NNX model stand alone.
    """
    signature = inspect.signature(function)
    *named, packed = signature.parameters.values()
    types = get_args(packed.annotation)[0].__annotations__
    defaults = {name: DEFAULTS.get(name) for name in types}
    known = {*types, *(parameter.name for parameter in named)}

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        for name in options.keys() - known:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        if "variables" in known and "variables" not in options:
            args, options = _with_no_variables(args, options)
        return function(*args, **(defaults | options))

    spelled = [
        inspect.Parameter(name, packed.KEYWORD_ONLY, default=defaults[name], annotation=kind)
        for name, kind in types.items()
    ]
    call.__doc__ = _with_descriptions(inspect.getdoc(function) or "", types)
    call.__signature__ = signature.replace(parameters=[*named, *spelled])  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


def _with_descriptions(doc: str, names: Iterable[str]) -> str:
    """Adds the options to a docstring's arguments, so that `help` shows what an editor does."""
    lines = "".join(f"\n    {name}: {_descriptions().get(name, '')}" for name in names)
    return re.sub(r"Args:(\n +.*)+", lambda arguments: arguments[0] + lines, doc, count=1)


@functools.cache
def _descriptions() -> dict[str, str]:
    try:
        source = inspect.getsource(sys.modules[__name__])
    except OSError:  # as in a frozen application
        return {}
    return dict(re.findall(r'^    (\w+): .*\n    """(.*)"""$', source, re.MULTILINE))


def _with_no_variables(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    if framework_of(args[0] if args else options.get("model")) != "nnx":
        return args, options
    if len(args) < 2:
        return args, options | {"variables": None}
    if isinstance(args[1], Mapping):
        raise TypeError("An NNX model holds its own weights, so it is not followed by variables.")
    return (args if args[1] is None else (args[0], None, *args[1:])), options

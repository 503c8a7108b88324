"""The keyword options of generation, each documented where it is declared."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self, TypeAlias, TypeVar, get_args

import numpy as np
from jaxtyping import Array, ArrayLike, Int

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.generation.drafts import Draft, PromptLookup
from flax_cached_attn.model.protocol import Method, framework_of
from flax_cached_attn.prefix.store import PrefixCache
from flax_cached_attn.sampling.options import Integers, Numbers, PenaltyOptions, SamplingOptions
from flax_cached_attn.sampling.processors import Processor

TokenIds: TypeAlias = Sequence[Sequence[int]] | Int[Array, "batch time"] | np.ndarray
Keywords: TypeAlias = Mapping[str, Any] | None
Function = TypeVar("Function", bound=Callable[..., Any])
_HasAux: TypeAlias = Annotated[
    bool, "Whether the model returns `(logits, aux)`, with a pytree of `[batch, time, ...]`."
]
_PrefixCache: TypeAlias = Annotated[
    PrefixCache | None, "Reuses, and stores, the keys of token prefixes."
]
_RowKwargs: TypeAlias = Annotated[
    Keywords, "Keyword arguments of `[batch, ...]`, which are forked with their rows."
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How the model is called."""

    method: Annotated[Method, "The model's method to call, as for linen's `apply`."] = None
    model_kwargs: Annotated[Keywords, "Keyword arguments that all rows share."] = None
    check_model: Annotated[bool, "Whether to prove that the model can be cached."] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputOptions:
    """What the model is given for each prompt, beside its tokens."""

    row_kwargs: _RowKwargs = None
    prompt_kwargs: Annotated[
        Keywords,
        "Those of `[batch, prompt_time, ...]`. Generated tokens get zeros, but `positions` go on.",
    ] = None
    prefix_lengths: Annotated[
        Integers | None, "How many of a prompt's first tokens all see one another."
    ] = None
    block_ids: Annotated[
        TokenIds | None, "For each prompt token. A run of equal ids above 0 sees all of itself."
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptOptions(ModelOptions, InputOptions):
    """The options of every function that takes a batch of prompts."""

    prompt_lengths: Annotated[
        Integers | None, "The real tokens in each row of an array that is padded on the right."
    ] = None
    attention_mask: Annotated[
        ArrayLike | None, "Or 1 at each real token of an array that is padded on either side."
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillOptions(PromptOptions):
    """The options of `prefill`."""

    max_length: Annotated[
        int | None, "The capacity. `None`: that of `cache`, or else the layers' field."
    ] = None
    cache: Annotated[
        Cache | None, "A cache that the prompts continue. It is copied, and stays usable."
    ] = None
    all_outputs: Annotated[
        bool, "Whether to return every token's outputs, in their columns, with zeros for padding."
    ] = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions(ModelOptions):
    """The options of `step`."""

    row_kwargs: _RowKwargs = None
    prompt_kwargs: Annotated[Keywords, "Those for this position, `[batch, 1, ...]`."] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContinuationOptions(PromptOptions, PenaltyOptions):
    """The options that `generate` and `beam_search` share."""

    processors: Annotated[
        Sequence[Processor],
        "Pure functions of `(logits, tokens, lengths)`, or of the first one or two, giving logits.",
    ] = ()
    pad_id: Annotated[int | None, "Fills `tokens` after a row's end. `None`: 0."] = None
    cache: Annotated[
        Cache | None, "A cache that the prompts continue. It is copied, and stays usable."
    ] = None
    prefix_cache: _PrefixCache = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(ContinuationOptions, SamplingOptions):
    """The options of `generate` and `stream`. Every other function's become these."""

    has_aux: _HasAux = False
    return_cache: Annotated[bool, "Whether to return a cache with every returned token."] = False
    num_samples: Annotated[int, "Adjacent rows for each prompt, from one prefill."] = 1
    draft: Annotated[
        Draft | PromptLookup | None, "Decodes speculatively. The distribution does not change."
    ] = None
    max_length: Annotated[
        int | None, "The most that the cache may grow to. It overrides the layers' field."
    ] = None
    max_rows: Annotated[
        int | None, "Runs the prompts through so many rows, each refilled when it ends."
    ] = None

    @classmethod
    def among(cls, values: Mapping[str, Any], kind: Any = None) -> Self:
        """From those of the values that are options of `kind`, by default of this class."""
        names = (kind or cls).__dataclass_fields__
        return cls(**{name: value for name, value in values.items() if name in names})

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamOptions(ContinuationOptions):
    """The options of `beam_search`."""

    has_aux: Annotated[bool, "Whether the model returns `(logits, aux)`. `aux` is dropped."] = False
    num_beams: Annotated[int, "How many continuations to keep for each prompt."] = 4
    length_penalty: Annotated[
        float, "A score is the sum of log-probabilities over `length ** length_penalty`."
    ] = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(PromptOptions):
    """The options of `score`."""

    continuation_lengths: Annotated[
        Integers | None, "The real tokens in each row of an array, padded on the right."
    ] = None
    num_samples: Annotated[int, "Adjacent continuations for each prompt, from one prefill."] = 1
    temperature: Annotated[Numbers, "Divides the logits: one, or one for each prompt."] = 1.0
    entropy: Annotated[bool, "Whether to give the entropy at each token too."] = False
    prefix_cache: _PrefixCache = None
    has_aux: _HasAux = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOptions(SamplingOptions, InputOptions):
    """The options of `Engine.add`, which have no batch axis."""


def with_options(kind: Any) -> Callable[[Function], Function]:
    """Spells out a record's fields in place of a function's `**options`, and refuses others.

    If the function takes `model, variables`, it also lets an NNX model go without variables.
    """
    fields = dataclasses.fields(kind)

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, packed = signature.parameters.values()
        known = {*signature.parameters, *kind.__dataclass_fields__} - {packed.name}

        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            for name in options.keys() - known:
                hint = f"`help({function.__qualname__})` lists its options."
                if similar := difflib.get_close_matches(name, known, n=1, cutoff=0.65):
                    hint = f"Did you mean `{similar[0]}`? {hint}"
                if "model_kwargs" in known:
                    hint += " A keyword that is meant for the model goes in `model_kwargs`."
                raise TypeError(
                    f"{function.__name__}() got an unexpected keyword argument {name!r}. {hint}"
                )
            if "variables" in known and "variables" not in options:
                args, options = _with_no_variables(args, options, "inputs" in known)
            return function(*args, **options)

        lines = ""
        for field in fields:
            annotation, description = get_args(field.type)
            spelled = {"name": field.name, "default": field.default, "annotation": annotation}
            named.append(packed.replace(kind=packed.KEYWORD_ONLY, **spelled))
            lines += f"\n    {field.name}: {description}"
        doc = inspect.getdoc(function) or ""
        call.__doc__ = re.sub(r"Args:(\n +.*)+", lambda found: found[0] + lines, doc, count=1)
        call.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return call  # type: ignore[return-value]

    return decorate


def _with_no_variables(
    args: tuple[Any, ...], options: dict[str, Any], takes_pytrees: bool
) -> tuple[Any, Any]:
    if framework_of(args[0] if args else options.get("model")) != "nnx":
        return args, options
    if len(args) < 2:
        return args, options | {"variables": None}
    may_be_inputs = takes_pytrees and len(args) == 2 and "inputs" not in options
    if isinstance(args[1], Mapping) and not may_be_inputs:
        raise TypeError("An NNX model holds its own weights, so it is not followed by variables.")
    return (args if args[1] is None else (args[0], None, *args[1:])), options

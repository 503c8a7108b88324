"""Puts a model that its user will call directly to the proof, and refuses what is certainly wrong.

Generation knows every argument of every call, and this check does not. A model may be told where it
is by an argument, or remember it in state of its own, and what the proof finds is then no mistake.
So a finding counts only if neither could explain it, and a model that cannot be proved is let be.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flax_cached_attn.attention.layer_cache import keeps_no_cache
from flax_cached_attn.cache.allocation import resized
from flax_cached_attn.core.trees import PackedTree, absorb_changes
from flax_cached_attn.decoding import features, model_check
from flax_cached_attn.decoding.inspection import inspected
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.runner import OTHER_ARGUMENTS, Runner
from flax_cached_attn.errors import Breach, ModelContractError
from flax_cached_attn.model.protocol import CallLog, LayerCall, Model, PassFlags
from flax_cached_attn.proof.findings import WAY_OUT
from flax_cached_attn.proof.traces import types_of

# Arguments of these names tell a model nothing about earlier calls. The proof supplies `positions`.
_HARMLESS = re.compile(
    "decode|deterministic|train(ing)?|mode|.*rngs?|.*masks?|targets|labels|cond.*|encode[rd].*"
    "|source|lengths|segment_ids|block_ids|prefix_lengths|logits_at|positions"
)
# The cost of checking a mask grows with the square of its length.
_LONGEST_CHECK = 4096


class Example(NamedTuple):
    """A call of a model, and what its trace has shown.

    Attributes:
        arguments: Its positional arguments and its keywords.
        calls: The calls that the model made of its layers.
        has_own_leaves: Whether its cache holds anything but this package's entries.
    """

    model: Model
    arguments: PackedTree
    calls: Sequence[LayerCall]
    has_own_leaves: bool


def check(example: Example, capacity: int | None) -> None:
    """Raises `ModelContractError` if no loop could make the model right. It is proved once."""
    leaves, structure = jax.tree.flatten(types_of(example[:2]))
    key = structure, tuple(leaves), tuple(example.calls), example.has_own_leaves
    if problem := _problem(*key, capacity, jax.dtypes.canonicalize_dtype(float)):
        raise ModelContractError(problem if WAY_OUT in problem else f"{problem} {WAY_OUT}")


@functools.lru_cache(maxsize=64)
def _problem(
    structure: Any,
    leaves: tuple[Any, ...],
    calls: tuple[LayerCall, ...],
    has_own_leaves: bool,
    capacity: int | None,
    default_float: Any,
) -> str | None:
    """The last argument is only a part of the key, since traces follow `jax_enable_x64`."""
    model, arguments = structure.unflatten(leaves)
    example = Example(model, arguments, calls, has_own_leaves)
    try:
        with jax.core.eval_context():
            return _find_problem(example, capacity)
    finally:
        absorb_changes(example[:2])


def _find_problem(example: Example, capacity: int | None) -> str | None:
    if (found := _find_tokens(example)) is None:
        return None
    place, uncached = found
    excused = _excused(example, place)
    for call in uncached:
        kind = Breach.POSITIONS if call.name == "Positions" else Breach.UNCACHED
        if kind not in excused:
            return str(keeps_no_cache(call))
    try:
        _prove(example, place, capacity)
    except ModelContractError as error:
        return str(error) if error.breach and not error.breach & excused else None
    except Exception:  # The model does not have the form that the proof needs.
        return None
    return None


def _find_tokens(example: Example) -> tuple[int, list[LayerCall]] | None:
    """Which positional argument holds the tokens, and the uncached layers that follow them.

    The tokens are the argument whose length, when changed alone, every cached layer's call takes.
    """
    shapes = {call.shape for call in example.calls if call.is_cached}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        return None
    if any(map(jax.export.is_symbolic_dim, shape)):
        return None
    other = (shape[0], 1 if shape[1] > 1 else 2)
    followed = {call.path for call in example.calls if call.shape == shape}
    for place, argument in enumerate(example.arguments.unpack()[0]):
        if {getattr(leaf, "shape", ())[:2] for leaf in jax.tree.leaves(argument)} != {shape}:
            continue
        with contextlib.suppress(Exception):  # Other arguments may have to be as long.
            calls = _calls_with(example, place, other[1])
            if {call.shape for call in calls if call.is_cached} == {other}:
                calls = [x for x in calls if x.shape == other and x.path in followed]
                return place, [call for call in calls if not call.is_cached]
    return None


def _calls_with(example: Example, place: int, time: int) -> list[LayerCall]:
    """The calls that the layers get if the positional argument at `place` has length `time`."""
    log, (args, kwargs) = CallLog(), example.arguments.unpack()
    changed = jax.tree.map(lambda leaf: resized(leaf, 1, time), args[place])
    flags = PassFlags(allocate=True, unsized=True, keeps_initial_state=True, log=log)

    def trace(model: Model, arguments: PackedTree) -> None:
        args, kwargs = arguments.unpack()
        model.apply({}, args, kwargs, flags)

    arguments = (*args[:place], changed, *args[place + 1 :]), kwargs
    jax.eval_shape(trace, example.model, PackedTree.pack(arguments))
    return log.calls


def _excused(example: Example, place: int) -> Breach:
    """The kinds of finding that the model's own state, or its other arguments, could explain."""
    if example.has_own_leaves or _writes_other_state(example):
        return ~Breach.CALLED_TWICE
    args, kwargs = example.arguments.unpack()
    rows = len(jax.tree.leaves(args[place])[0])
    excused = Breach(0)
    for value in _other_values(example.model.parameters, args, kwargs, place):
        is_array = getattr(value, "dtype", np.bool_) != np.bool_
        if value is None or (is_array and value.ndim):  # It may hold earlier tokens.
            excused |= Breach.MIXING
        if value is None or type(value) is int or (is_array and value.size <= rows):
            excused |= Breach.POSITIONS  # It may be an offset.
    return excused


def _other_values(
    parameters: Mapping[str, inspect.Parameter], args: Sequence[Any], kwargs: Any, place: int
) -> Iterator[Any]:
    """The leaves of the arguments besides the tokens, with the defaults of those left out."""
    named = [x for x in parameters.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    names = [x.name for x in named if x.kind is not x.KEYWORD_ONLY]
    given = {names[i] if i < len(names) else i: value for i, value in enumerate(args)}
    values = {x.name: x.default for x in named} | given | kwargs
    del values[list(given)[place]]
    for name, value in values.items():
        if not _HARMLESS.fullmatch(str(name)):
            yield from jax.tree.leaves(value, is_leaf=lambda leaf: leaf is None)


def _writes_other_state(example: Example) -> bool:
    def written(model: Model, arguments: PackedTree) -> dict[str, Any]:
        return model.other_state(*arguments.unpack())

    try:
        return bool(jax.eval_shape(written, *example[:2]))
    except Exception:  # such as a model that then trains, and wants a key for its dropout
        return False


def _prove(example: Example, place: int, capacity: int | None) -> None:
    args, kwargs = example.arguments.unpack()
    first = jax.tree.map(lambda x: jnp.zeros((len(x), *x.shape[2:]), x.dtype), args[place])
    position = features.Inputs.of_position(first)
    batch, per_token = len(position.tokens), position.among(None)
    shared = {**kwargs, OTHER_ARGUMENTS: (args[:place], args[place + 1 :])}
    runner = Runner.of(example.model, batch, shared, None, per_token).replace(in_own_loop=True)
    runner, info = inspected(runner, batch)
    length = min(model_check.horizon(info, capacity or info.limit(resizable=True)), _LONGEST_CHECK)
    runner = model_check.proved(runner, info, length)
    if runner.proof is not None:
        prompts = Prompts(position.tokens, np.ones(batch, np.int32), per_token)
        model_check.check_steps(runner, prompts, length)
        runner.proof.admit_shape(runner.subject, (2 if info.takes_any_batch else batch, 1))

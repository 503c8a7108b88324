"""Runs a trace with stand-ins in place of its layers. What a cache's keys would reach is `None`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.attention.cross import attend_in_source
from flax_cached_attn.attention.step import attend_in_cache
from flax_cached_attn.cache.entry import Cache, Entry, by_rows
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.jaxprs import STAND_IN, Values, called, interpret, scan_counts
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.proof.deferred import whole
from flax_cached_attn.proof.findings import WAY_OUT, Site, places
from flax_cached_attn.proof.traces import Inputs, Trace

# What a run gathers from the signals of the stand-ins: arrays, by name.
Notes = dict[str, Array]
# Made-up weights may never end a loop, so each gets this many rounds, plus one for each token.
_MOST_ROUNDS = 1024
_LAYERS_OWN = attend_in_cache.__name__, attend_in_source.__name__  # type: ignore[attr-defined]


def is_ours(equation: Any) -> bool:
    """Whether it is a kernel or a layer's real work, which is skipped if it reads the cache."""
    name = equation.primitive.name
    return name == "by_target" or (name == "jit" and equation.params["name"] in _LAYERS_OWN)


def body_of(equation: Any) -> Any:
    """The jaxpr that the proof reads in place of an operation; `None` if there is none."""
    name, params = equation.primitive.name, equation.params
    if name not in (STAND_IN, "by_target"):
        return called(equation)
    operands = tuple(variable.aval for variable in equation.invars)
    with equation.ctx.manager:
        if name == STAND_IN:
            return stand_ins.traced(params["stand_in"], operands)
        return _portable(params["choose"], operands)


@functools.lru_cache(maxsize=64)
def _portable(choose: Any, operands: tuple[Any, ...]) -> Any:
    """One of this package's kernels computes what its portable form does."""
    return jax.make_jaxpr(choose(Target("accelerator")))(*operands)


def cache_holding(types: Cache, lengths: Int[Any, " batch"]) -> Cache:
    """A cache of these types whose rows hold so many tokens, as far as its counters say."""

    def holding(path: str, entry: Entry) -> Entry:
        return entry.replace(index=jnp.broadcast_to(lengths, entry.index.shape))

    return map_entries(holding, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types))


class Run:
    """One run of a trace. A subclass says how to compute an operation, and what to gather.

    Randomness is frozen, and what only has a side effect is left out.
    """

    # A scan over stacks of more elements than this runs only its first two layers.
    largest_stack: float = math.inf

    def __init__(self, positions: Int[Array, "batch time"]) -> None:
        self.positions = positions

    def compute(self, site: Site, inputs: list[Any]) -> Values:
        raise NotImplementedError

    def gather(self, site: Site, value: Any, notes: Notes) -> Notes:
        raise NotImplementedError

    def array(self, value: Any, aval: Any) -> Array:
        """A value as it is passed to a loop or out of a branch."""
        return jnp.zeros(aval.shape, aval.dtype) if value is None else whole(value)

    def __call__(self, trace: Trace, inputs: Inputs, notes: Notes) -> tuple[list[Any], Notes]:
        stored = {
            id(x) for x in jax.tree.leaves([e.stored for e in entries(inputs.cache).values()])
        }
        arguments = [None if id(x) in stored else x for x in jax.tree.leaves(inputs)]
        return self._run((), trace.jaxpr, arguments, notes)

    def _run(self, outer: Site, jaxpr: Any, arguments: Values, notes: Notes) -> tuple[Any, Notes]:
        def apply(equation: Any, inputs: list[Any]) -> Values:
            nonlocal notes
            site, name = (*outer, equation), equation.primitive.name
            outputs: Values
            is_unread = any(x is None for x in inputs)
            if is_unread and is_ours(equation):
                outputs = [None] * len(equation.outvars)
            elif (inner := body_of(equation)) is not None:
                outputs, notes = self._run(site, inner, inputs, notes)
            elif name in ("scan", "while", "cond", "shard_map"):
                outputs, notes = getattr(self, f"_{name}")(site, inputs, notes)
            elif equation.primitive in stand_ins.SIGNALS:
                outputs = [self._answer(equation, inputs[0])]
                notes = self.gather(site, inputs[0], notes)
            elif name == "random_bits":
                aval = equation.outvars[0].aval
                outputs = [jnp.full(aval.shape, jnp.iinfo(aval.dtype).max // 4, aval.dtype)]
            elif is_unread or not equation.outvars:
                outputs = [None] * len(equation.outvars)
            else:
                outputs = self.compute(site, inputs)
            return outputs

        return interpret(jaxpr, arguments, apply), notes

    def _answer(self, equation: Any, operand: Any) -> Any:
        signal, aval = equation.primitive, equation.outvars[0].aval
        if signal is stand_ins.POSITIONS:
            is_whole = aval.shape[-2:] == self.positions.shape  # Not so within a `shard_map`.
            return jnp.broadcast_to(self.positions if is_whole else 0, aval.shape).astype(
                aval.dtype
            )
        if signal is stand_ins.LAST:
            return self.positions.max().astype(aval.dtype)
        if signal is stand_ins.DISTANCES:  # The stand-in reads the last two.
            distances = jnp.arange(aval.shape[-1], dtype=aval.dtype).at[-2:].set(3).at[-1].set(200)
            return jnp.broadcast_to(distances, aval.shape)
        return operand

    def _closed(self, site: Site, jaxpr: Any, arguments: Values, notes: Notes) -> tuple[Any, Notes]:
        """`_run`, with an array for each result."""
        results, notes = self._run(site, jaxpr, arguments, notes)
        return self._arrays(results, getattr(jaxpr, "jaxpr", jaxpr).outvars), notes

    def _arrays(self, values: Values, variables: Values) -> list[Array]:
        return [self.array(x, v.aval) for x, v in zip(values, variables, strict=True)]

    def _cond(self, site: Site, inputs: list[Any], notes: Notes) -> tuple[Any, Notes]:
        branches: list[Callable[[Notes], Any]] = []
        for jaxpr in site[-1].params["branches"]:
            branches.append(functools.partial(self._closed, site, jaxpr, inputs[1:]))
            if any(stand_ins.marks_a_source(equation) for equation in jaxpr.eqns):
                return branches[-1](notes)  # A layer takes this branch for a row's first token.
        return lax.switch(self.array(inputs[0], site[-1].invars[0].aval), branches, notes)

    def _while(self, site: Site, inputs: list[Any], notes: Notes) -> tuple[Any, Notes]:
        params, first = site[-1].params, site[-1].params["cond_nconsts"]
        end, condition = first + params["body_nconsts"], params["cond_jaxpr"]

        def goes_on(carry: list[Array]) -> Array:
            return self._closed(site, condition, [*inputs[:first], *carry], notes)[0][0]

        def body(state: tuple[int, list[Array], Notes]) -> tuple[int, list[Array], Notes]:
            rounds, carry, notes = state
            arguments, rows = [*inputs[first:end], *carry], goes_on(carry)
            results, notes = self._closed(site, params["body_jaxpr"], arguments, notes)
            pairs = zip(results, carry, strict=True)
            return rounds + 1, [by_rows(rows, *pair) for pair in pairs], notes

        most = _MOST_ROUNDS + self.positions.size
        start = 0, self._arrays(inputs[end:], site[-1].invars[end:]), notes
        return lax.while_loop(lambda x: (x[0] < most) & goes_on(x[1]).any(), body, start)[1:]

    def _scan(self, site: Site, inputs: list[Any], notes: Notes) -> tuple[Any, Notes]:
        (fixed, carried), params = scan_counts(site[-1]), site[-1].params
        end, length = fixed + carried, params["length"]
        carry = self._arrays(inputs[fixed:end], site[-1].invars[fixed:end])
        stacks = jax.tree.map(whole, inputs[end:])

        def body(state: tuple[list[Array], Notes], slices: list[Array]) -> Any:
            arguments = [*inputs[:fixed], *state[0], *slices]
            results, notes = self._closed(site, params["jaxpr"], arguments, state[1])
            return (results[:carried], notes), results[carried:]

        is_over_tokens = length == self.positions.shape[1]
        if not is_over_tokens and sum(x.size for x in jax.tree.leaves(stacks)) > self.largest_stack:
            stacks, length = jax.tree.map(lambda stack: stack[:2], stacks), min(length, 2)
        (carry, notes), results = lax.scan(body, (carry, notes), stacks, length, params["reverse"])
        if length != params["length"]:
            results = [result[jnp.arange(params["length"]) % length] for result in results]
        return [*carry, *results], notes

    def _shard_map(self, site: Site, inputs: list[Any], notes: Notes) -> tuple[Any, Notes]:
        params = site[-1].params

        def on_a_device(*arguments: Array) -> tuple[Array, ...]:
            results, found = self._closed(site, params["jaxpr"], arguments, notes)
            if any(found[name] is not notes[name] for name in notes.keys() - {"inputs"}):
                raise ModelContractError(
                    f"A mask, a source or a `Recurrent` is within the `shard_map` at "
                    f"{places([site])}, where it cannot be checked. {WAY_OUT}"
                )
            return tuple(results)

        mapped = jax.shard_map(
            on_a_device,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=False,
        )
        return mapped(*self._arrays(inputs, site[-1].invars)), notes

"""Compares the masks that a model builds with its layers' own rule, over a whole sequence.

A step's mask is 1 by 1, so a layer cannot honour what a mask says of earlier calls. One uncached
trace at the sequence's length, cut down to what computes the masks, finds the first token for
which that matters.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from jaxtyping import Array, Bool, Int

from flax_cached_attn.attention import stand_ins
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.core.checks import as_array, is_traced
from flax_cached_attn.core.jaxprs import Values, as_written, inner_jaxprs, interpret
from flax_cached_attn.errors import Breach, ModelContractError
from flax_cached_attn.proof.deferred import Deferred, deferring, indices, read
from flax_cached_attn.proof.findings import WAY_OUT, Site, places
from flax_cached_attn.proof.running import Notes, Run, cache_holding
from flax_cached_attn.proof.traces import Inputs, Trace

NO_VERDICT = 2**31 - 1
_SITES = 256
# The most pairs of a query and a key that are compared at once, in each row and head.
_BAND = 2**20
_COMPARING = {"eq", "ne", "lt", "le", "gt", "ge", "sub", "xor"}
_COUNTING = {"cumsum", "cumprod", "cummax", "cummin", "sort"}
_HIDES = (
    "hides an earlier token from the one at position {at}, which a cached step cannot do. For a "
    "band or for chunks, use the layer's `window` or `chunk_size`. For padding, build no mask from "
    "the tokens: give generation `prompt_lengths` or `attention_mask`. If the model itself has "
    "generated the id of the padding, ban that id with `logit_bias`."
)
_SHOWS = (
    "lets an earlier token see the one at position {at}, which the layer's cache does not. Give "
    "tokens that see one another to the layer as `block_ids`, or use `prefix_lengths`."
)


class Request(NamedTuple):
    """Tokens whose masks are to be checked. They are padded on the right."""

    inputs: Inputs
    lengths: Int[Any, " batch"]
    groups: Groups


class _Judging(Run):
    """Gives each row a verdict: a position, a kind of difference and a place, in one number."""

    def __init__(
        self, shape: tuple[int, int], held: Array, groups: Groups, known: list[str]
    ) -> None:
        super().__init__(jax.lax.broadcasted_iota(jnp.int32, shape, 1))
        self._held, self._places, self._time = held, known, shape[1]
        self._ahead: Any = groups.spans(jnp.zeros(shape[0], jnp.int32), shape[1], None)[0]

    def compute(self, site: Site, inputs: list[Any]) -> Values:
        is_square = getattr(site[-1].outvars[0].aval, "shape", ()).count(self._time) >= 2
        return deferring(site[-1], inputs, is_square and site[-1].primitive.name != "dot_general")

    def gather(self, site: Site, value: Any, notes: Notes) -> Notes:
        if site[-1].primitive is not stand_ins.MASK:
            return notes
        if (place := places([site])) not in self._places:
            self._places.append(place)
        found = _first_difference(value, site[-1].params["is_causal"], self._held, self._ahead)
        number = min(self._places.index(place), _SITES - 1)
        verdict = jnp.where(found < 2 * self._time, found * _SITES + number, NO_VERDICT)
        return {"verdict": jnp.minimum(notes["verdict"], verdict)}


class Masks:
    """The masks of one model, in one pass over a sequence.

    Attributes:
        reads_tokens: Whether a mask depends on the tokens.
    """

    def __init__(self, name: str, trace: Trace) -> None:
        self._name, self._places = name, list[str]()
        self._batch, self._time = batch, time = trace.shape

        def verdicts(inputs: Inputs, held: Array, groups: Groups) -> Array:
            run = _Judging(trace.shape, held, groups, self._places)
            cache = cache_holding(trace.inputs.cache, jnp.zeros(batch, jnp.int32))
            inputs = inputs._replace(positions=run.positions, cache=cache)
            return run(trace, inputs, {"verdict": jnp.full(batch, NO_VERDICT, "i")})[1]["verdict"]

        types, start = trace.inputs._replace(positions=None, cache=None), np.int32(0)
        none = Groups(np.zeros(batch, np.int32), np.zeros((batch, time), np.int32))  # type: ignore[arg-type]
        with jax.core.eval_context():
            whole = jax.make_jaxpr(verdicts)(types, start, none)
            reads = partial_eval.dce_jaxpr(whole.jaxpr, [True])[1][:-3]
            needed = [*reads, True, True, True]
            jaxpr, constants = partial_eval.dce_jaxpr(whole.jaxpr, [True], needed)[0], whole.consts
            self._run = jax.jit(
                lambda *x: interpret(jaxpr, jax.tree.leaves(x), as_written, constants)[0]
            )
            self._reads = jax.tree.unflatten(jax.tree.structure(types), reads)
            self.reads_tokens, self._for_any_inputs = self._reads.tokens, None
            fed = jax.tree.map(lambda _: False, types)._replace(
                tokens=self._reads.tokens, extras=self._reads.extras
            )
            is_fed = [*itertools.compress([*jax.tree.leaves(fed), False, False, False], needed)]
            self._jaxpr, self._is_fed, self._reads_more = jaxpr, is_fed, sum(reads) > sum(is_fed)
            self._types, self._no_groups = types, none
            if not any(reads) and not is_traced(constants):
                self._for_any_inputs = np.asarray(self._run(start, none)).min()

    def check(
        self, request: Callable[[], Request], held: int, longest: int, new: int, has_groups: bool
    ) -> None:
        """Raises if a mask is not the rule.

        Args:
            request: Gives the model's inputs, which most checks do not need.
            held: Tokens that come before the request's.
            longest: The most that a row of the request has.
            new: Tokens that are yet unknown. A mask that reads the tokens is not checked for them.
            has_groups: Whether the request has a prefix or blocks.
        """
        if self._for_any_inputs is not None and not has_groups:
            return self._report(self._for_any_inputs, held + longest + new)
        verdicts = self._verdicts(given := request(), held)
        ends = held + given.lengths + (0 if self.reads_tokens else new)
        if is_traced(verdicts, ends):
            jax.debug.callback(self._report, verdicts, ends)
        else:
            self._report(verdicts, ends)

    @functools.cached_property
    def follow_tokens(self) -> bool:
        """Whether a mask depends on what is fed. Raises if it compares one token with another.

        A step sees only its own token. From that, a layer can tell whether a mask hides the token
        from all others, but not whether it would hide it from some.
        """
        _find_relations(relations := list[Site](), (), self._jaxpr, self._is_fed)
        for site in relations[:1]:
            raise ModelContractError(
                f"The mask that {self._name} gives its layer relates tokens to one another, at "
                f"{places([site])}, and a step sees only its own. To start a row again, use "
                f"`segment_ids` and `reset`; for blocks, use `block_ids`. {WAY_OUT}"
            )
        if any(self._is_fed) and self._reads_more:
            raise ModelContractError(
                f"The mask that {self._name} gives its layer at {self._places[0]} depends both "
                "on the tokens and on other arguments, which a step cannot check. Padding needs no "
                f"mask, so leave the tokens out of it. {WAY_OUT}"
            )
        return any(self._is_fed)

    def check_for_real_tokens(self, length: int) -> None:
        """For masks that `follow_tokens`: raises if they are not the rule even with no padding."""
        self._report(self._for_real_tokens, length)

    @functools.cached_property
    def _for_real_tokens(self) -> Any:
        """The best verdict for a row of equal tokens. Of three ids, at least one is not padding."""
        read = [*itertools.compress(*map(jax.tree.leaves, (self._types, self._reads)))]
        with jax.core.eval_context():
            rows = ([np.full(x.shape, value, x.dtype) for x in read] for value in range(3))
            return max(np.asarray(self._run(x, np.int32(0), self._no_groups)).min() for x in rows)

    def _report(self, verdicts: Any, ends: Any) -> None:
        verdicts = np.asarray(verdicts)
        wrong = verdicts // (2 * _SITES) < np.asarray(ends)
        if (wrong & (verdicts != NO_VERDICT)).any():
            at, rest = divmod(int(np.where(wrong, verdicts, NO_VERDICT).min()), 2 * _SITES)
            problem = (_HIDES, _SHOWS)[rest // _SITES].format(at=at)
            raise ModelContractError(
                f"The mask that {self._name} gives its layer at "
                f"{self._places[rest % _SITES]} {problem} {WAY_OUT}",
                Breach.POSITIONS,  # A model that knew its offset could mask the slots.
            )

    def _verdicts(self, request: Request, held: int) -> Any:
        inputs, lengths, given = request

        def needed(field: str) -> list[Any]:
            leaves = (jax.tree.leaves(getattr(tree, field)) for tree in (inputs, self._reads))
            return [leaf for leaf, is_read in zip(*leaves, strict=True) if is_read]

        size, shared = len(lengths), needed("shared")
        prefixes = (
            np.zeros(size, np.int32) if given.prefix_lengths is None else given.prefix_lengths
        )
        blocks = np.zeros((size, 1), np.int32) if given.block_ids is None else given.block_ids
        per_row = needed("rows"), [*needed("tokens"), *needed("extras"), blocks], prefixes
        # The program has one batch size, so the rows go through it in groups.
        groups = np.resize(np.arange(size), (-(-size // self._batch), self._batch))

        def of_group(group: Any) -> Array:
            rows, per_token, prefixes = group
            *per_token, blocks = (self._placed(x, held) for x in per_token)
            return self._run(shared, rows, per_token, np.int32(held), Groups(prefixes, blocks))

        per_row = jax.tree.map(as_array, per_row)
        if is_traced(per_row, shared):
            grouped = jax.tree.map(lambda x: jnp.asarray(x)[groups], per_row)
            return jax.lax.map(of_group, grouped).ravel()[:size]
        with jax.core.eval_context():
            found = [
                of_group(jax.tree.map(lambda x, rows=rows: x[rows], per_row)) for rows in groups
            ]
        return np.concatenate(found)[:size]

    def _placed(self, values: Any, held: int) -> Any:
        """Each row's values at their positions, between copies of its first and of its last."""
        return values[:, (np.arange(self._time) - held).clip(0, values.shape[1] - 1)]


def _find_relations(found: list[Site], outer: Site, jaxpr: Any, is_fed: list[bool]) -> None:
    """Adds the operations that relate two values which follow the inputs marked in `is_fed`."""

    def apply(equation: Any, inputs: list[Any]) -> list[bool]:
        site, name = (*outer, equation), equation.primitive.name
        marked = [value is True for value in inputs]
        if (name in _COMPARING and all(marked)) or (name in _COUNTING and any(marked)):
            found.append(site)
        for inner in inner_jaxprs(equation) if any(marked) else ():
            # The operands of a branch or a loop end with those of its body.
            count = len(getattr(inner, "jaxpr", inner).invars)
            _find_relations(found, site, inner, ([False] * count + marked)[len(marked) :])
        return [any(marked)] * len(equation.outvars)

    constants = [None] * len(getattr(jaxpr, "jaxpr", jaxpr).constvars)
    interpret(getattr(jaxpr, "jaxpr", jaxpr), is_fed, apply, constants)


def _first_difference(
    both: Deferred | Bool[Array, "*layers 2 batch heads time time"],
    is_causal: bool,
    held: Int[Array, ""],
    ahead: Int[Array, "batch time"],
) -> Int[Array, " batch"]:
    """Twice the first position at which a mask departs from the rule, plus 1 if it shows more."""
    time = both.shape[-1]
    size = min(time, max(_BAND // time, 1))
    shape = (*both.shape[:-5], *both.shape[-4:-2], size, time)
    *layers, rows, heads, steps, keys = indices(shape)

    def element(part: int, queries: Array, keys: Array) -> Array:
        """Of the mask if `part` is 0, and of the rule if it is 1."""
        return read(both, (*layers, jnp.full((1,) * len(shape), part), rows, heads, queries, keys))

    def in_band(start: Array) -> list[Array]:
        queries = jnp.minimum(start + steps, time - 1)
        mask, rule = element(0, queries, keys), element(1, queries, keys)
        at, is_new = 2 * jnp.maximum(queries, keys), queries >= held
        breaches = [rule & ~mask & is_new]
        if not is_causal:  # Without a cache, the mask alone decides what this layer sees.
            later = (keys > queries + ahead[rows, queries]) & ~rule
            are_real = element(0, queries, queries) & element(0, keys, keys)
            breaches += [
                later & mask & is_new,
                later & ~mask & element(0, keys, queries) & are_real,
            ]
        firsts = (jnp.broadcast_to(jnp.where(x, at, NO_VERDICT), shape) for x in breaches)
        return [first.min((-2, -1)) for first in firsts]

    bands = jax.lax.map(in_band, np.arange(0, time, size, dtype=np.int32))
    found, *others = (first.min(0) for first in bands)
    if others:
        # A mask that is nowhere one-way only hides padding, and leaves causality to the cache.
        shows, one_way = others
        is_breach = (shows < NO_VERDICT) & (one_way < NO_VERDICT)
        found = jnp.minimum(found, jnp.where(is_breach, shows + 1, NO_VERDICT))
    return found.reshape(-1, *both.shape[-4:-2]).min((0, 2))

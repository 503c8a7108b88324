"""Checks that a model which is given `logits_at` returns the logits of those tokens.

Its traces with and without that argument begin alike. Only what follows is compiled, and run on
made-up values.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jaxtyping import Array, Float

from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.proof import numbers
from flax_cached_attn.proof.findings import WAY_OUT, Cause, places
from flax_cached_attn.proof.traces import Subject, Trace, run_part


def check_selection(subject: Subject, plain: Trace) -> None:
    shape, probe = plain.inputs.positions.shape, numbers.Probe(plain)
    selecting = subject.trace(probe.batch, probe.time, with_logits_at=True).jaxpr
    *_, argument = selecting.jaxpr.invars

    def are_alike(pair: tuple[Any, Any]) -> bool:
        first, second = ((e.primitive, [v.aval for v in e.outvars]) for e in pair)
        return first == second and not any(v is argument for v in pair[1].invars)

    shared = len([*itertools.takewhile(are_alike, zip(plain.jaxpr.eqns, selecting.eqns))])  # noqa: B905
    inputs = len(plain.jaxpr.in_avals)
    ends = [_end(closed, inputs, shared) for closed in (plain.jaxpr, selecting)]
    types = {n: aval for end, ids in ends for n, aval in zip(ids, end.in_avals, strict=True)}

    @jax.jit
    def logits(gain: Array, at: Array) -> list[Array]:
        values = numbers.made_up(types, gain) | {-1: at}
        return [run_part(end, [values[n] for n in ids], shape)[0][0] for end, ids in ends]

    def differences(gain: float, at: np.ndarray) -> Float[np.ndarray, " batch"]:
        every, chosen = (np.asarray(x, np.float32) for x in logits(gain, at))
        return numbers.difference(every[np.arange(len(at)), at], chosen[:, 0])

    if probe.judge(differences, [(probe.near,), (probe.far,)], probes=1) is False:
        place = places((equation,) for equation in selecting.eqns[shared:][:1])
        message = Cause.SELECTION.value.format(name=subject.name, place=place)
        raise ModelContractError(f"{message} {WAY_OUT}")


def _end(closed: Any, inputs: int, start: int) -> tuple[Any, list[int]]:
    """The operations from `start`, and a number for each earlier value that they read.

    Traces that begin alike number their values alike. An input past the first `inputs` is -1.
    """
    jaxpr, rest = closed.jaxpr, closed.eqns[start:]
    earlier = [*jaxpr.invars[:inputs], *(v for e in jaxpr.eqns[:start] for v in e.outvars)]
    ids = dict(zip(earlier, itertools.count())) | dict.fromkeys(jaxpr.invars[inputs:], -1)
    read = (*(v for e in rest for v in e.invars), jaxpr.outvars[0])
    given = [*dict.fromkeys(v for v in read if type(v) is not Literal and v in ids)]
    end = jaxpr.replace(invars=given, outvars=jaxpr.outvars[:1], eqns=rest)
    return ClosedJaxpr(end, closed.consts), [ids[v] for v in given]

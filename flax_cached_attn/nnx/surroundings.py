"""What an NNX layer can see of the rest of its model, in a direct call.

A module knows nothing of the modules that hold it. But they are calling it, so they are on Python's
stack, and the frame of a `__call__` lasts exactly as long as that call of the model does.
"""

import sys
from types import FrameType
from typing import NamedTuple

from flax import nnx

from flax_cached_attn.attention.agreement import Record

# The name under which a frame holds its record. No variable can have it.
_RECORD = "<flax_cached_attn>"


class Caller(NamedTuple):
    module: nnx.Module
    record: Record


def callers(layer: nnx.Module) -> tuple[Caller, Caller]:
    """The outermost module that is being called within the layer's own trace, and that of all.

    A transform may reuse its trace, so no array can be handed past one of JAX's own frames.
    """
    nearest = outermost = Caller(layer, Record())
    frame: FrameType | None = sys._getframe()
    is_same_trace = True
    while frame is not None:
        is_same_trace &= not frame.f_globals.get("__name__", "").startswith("jax.")
        if frame.f_code.co_name == "__call__" and frame.f_code.co_argcount:
            variables = frame.f_locals
            if isinstance(module := variables.get(frame.f_code.co_varnames[0]), nnx.Module):
                outermost = Caller(module, variables.setdefault(_RECORD, Record()))
                nearest = outermost if is_same_trace else nearest
        frame = frame.f_back
    return nearest, outermost

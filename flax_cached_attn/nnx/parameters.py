"""Makes a copy of an NNX model with other parameters, as `quantize` needs."""

from collections.abc import Callable
from typing import Any

from flax import nnx


def with_changed_parameters(model: nnx.Module, change: Callable[[Any], Any]) -> Any:
    """`change` maps a tree of the parameters to a new one. Shared parameters stay shared."""
    graph, parameters, *others = nnx.split(model, nnx.Param, ..., graph=True)
    return nnx.merge(graph, change(parameters), *others, copy=True)

"""Calls a model that names explicit mesh axes from a program whose axes are automatic."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

# By the path of a leaf.
Specs = tuple[tuple[str, PartitionSpec], ...]


@dataclasses.dataclass(frozen=True)
class ExplicitAxes:
    """The layouts that a model's arguments had, or would have, on the caller's mesh.

    Attributes:
        weights: Of each leaf of the model.
        rows: The axes over which the batch is split.
        cache: As the model lays it out when it makes one.
        last_cache: Of the cache that the last call returned.
    """

    axes: tuple[str, ...]
    weights: tuple[PartitionSpec, ...]
    rows: Any
    cache: Specs = ()
    last_cache: list[Any] = dataclasses.field(default_factory=list, compare=False)

    @classmethod
    def of(cls, model: Any, prompts: Any) -> "ExplicitAxes | None":
        """`None` unless the weights or the context have a mesh with explicit axes."""
        leaves = jax.tree.leaves(model)
        meshes = [jax.sharding.get_abstract_mesh()]
        meshes += [jax.typeof(leaf).sharding.mesh for leaf in leaves[:1] + leaves[-1:]]
        if not (axes := next((mesh.explicit_axes for mesh in meshes if mesh.explicit_axes), ())):
            return None
        rows = (*_spec(prompts), None)[0] if isinstance(prompts, jax.Array) else None
        return cls(axes, tuple(map(_spec, leaves)), rows)

    def run(
        self, call: Callable[..., tuple[Any, Any]], model: Any, shared: Any, cache: Any, rows: Any
    ) -> tuple[Any, Any]:
        """`call(model, shared, cache, rows)`, which returns an output and a cache."""
        known, name = dict(self.cache), jax.tree_util.keystr
        specs = (
            jax.tree.unflatten(jax.tree.structure(model), self.weights),
            jax.tree.map(lambda leaf: PartitionSpec(), shared),
            jax.tree.map_with_path(lambda path, _: known.get(name(path), PartitionSpec()), cache),
            jax.tree.map(lambda leaf: PartitionSpec(self.rows), rows),
        )

        def noted(*arguments: Any) -> tuple[Any, Any]:
            output, cache = call(*arguments)
            self.last_cache[:] = [(name(p), _spec(x)) for p, x in jax.tree.leaves_with_path(cache)]
            return output, cache

        explicit = jax.sharding.explicit_axes(noted, axes=self.axes, in_sharding=specs)
        return explicit(model, shared, cache, rows)


def _spec(array: Any) -> PartitionSpec:
    return jax.typeof(array).sharding.spec

"""How rows and heads are split over a mesh, and running attention on each device's share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_cached_attn.core.checks import is_concrete, is_traced, leaf_types
from flax_cached_attn.core.trees import snapshot

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes for the rows and for the KV heads of a cache."""

    mesh: Any
    rows: Axes
    heads: Axes

    @classmethod
    def of_keys(cls, key: Array) -> "Split | None":
        """From the type of `[batch, time, kv_heads, dim]` keys, on a mesh with explicit axes."""
        sharding = jax.typeof(key).sharding
        if not sharding.mesh.explicit_axes:
            return None
        return cls.of_spec(sharding.mesh, sharding.spec)

    @classmethod
    def of_spec(cls, mesh: Any, spec: Any) -> "Split":
        """From the layout of such keys."""
        return cls(mesh, _axes(spec[0]), _axes(spec[2]))

    @classmethod
    def of_arguments(cls, weights: Any, inputs: Any) -> "Split | None":
        """From where concrete arrays lie.

        Rows go as the first input's do or, if it is on no mesh, over the axes that the weights
        leave free. Heads go over the weights' other axes.
        """
        of_weights, of_inputs = _on_a_mesh(weights), _on_a_mesh(inputs)
        if not (of_weights or of_inputs):
            return None
        mesh = (of_weights + of_inputs)[0].mesh
        used = {axis for sharding in of_weights for part in sharding.spec for axis in _axes(part)}
        if of_inputs:
            rows = _axes((*of_inputs[0].spec, None)[0])
        else:
            rows = tuple(axis for axis in mesh.axis_names if axis not in used)
        return cls(mesh, rows, tuple(a for a in mesh.axis_names if a in used and a not in rows))

    def fitted(self, batch: int, kv_heads: int) -> "Split":
        """Without the axes that do not divide these sizes."""

        def dividing(axes: Axes, size: int) -> Axes:
            return () if size % math.prod(self.mesh.shape[axis] for axis in axes) else axes

        return Split(self.mesh, dividing(self.rows, batch), dividing(self.heads, kv_heads))

    def spec(self, ndim: int) -> PartitionSpec:
        """For an array whose axes are the first `ndim` of `[batch, time, heads, dim]`."""
        return PartitionSpec(*(self.rows or None, None, self.heads or None, None)[:ndim])

    def run(self, function: Callable[..., Any], result_like: Any, *args: Any) -> Any:
        """Calls `function` on each device's share of arrays laid out as for `spec`."""

        def spec_of(array: Array) -> PartitionSpec:
            shared_by_heads = array.ndim > 2 and array.shape[2] == 1
            return self.spec(2 if shared_by_heads else array.ndim)

        specs = jax.tree.map(spec_of, args)
        if self.mesh.explicit_axes:
            args = jax.sharding.reshard(
                args, jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)
            )
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=specs,
            out_specs=jax.tree.map(spec_of, result_like),
            check_vma=False,
        )(*args)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a generation runs.

    Its programs leave the layout of everything but the cache to the compiler, so arrays on a mesh
    with explicit axes are viewed on one with automatic axes, and viewed back at the end.

    Attributes:
        device: With no mesh, the device to which the arguments are committed, if they are.
    """

    mesh: Mesh | None = None
    split: Split | None = None
    device: Any = None

    @classmethod
    def of(cls, weights: Any, prompts: Any, others: Any = None) -> "Placement":
        try:
            placement = cls.of_mesh(weights, prompts)
        except ValueError:  # inside `jit`, `grad` or `vmap`, where no mesh can be set
            return cls()
        return placement if placement.mesh else cls(device=committed_device((weights, others)))

    @classmethod
    def of_mesh(cls, weights: Any, prompts: Any) -> "Placement":
        """Outside any transformation, for a caller that makes no arrays and needs no `device`."""
        mesh, inputs = jax.sharding.get_mesh(), prompts if hasattr(prompts, "shape") else None
        split = Split.of_arguments(weights, inputs) if jax.device_count() > 1 else None
        if split is None:
            return cls() if mesh.empty else cls(mesh)
        return cls(split.mesh, dataclasses.replace(split, mesh=_automatic(split.mesh)))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(_automatic(self.mesh)) if self.mesh else contextlib.nullcontext()

    def adopt(self, tree: Any) -> Any:
        """The arrays as the programs take them: on the device, and safe from their owner."""
        if self.mesh is None and all(map(is_concrete, leaf_types(tree))):
            return tree

        def adopt(leaf: Any) -> Any:
            if is_traced(leaf):
                return leaf
            if self.mesh is None:
                return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf, self.device)
            return _viewed_on(_automatic(self.mesh), leaf)

        return jax.tree.map(adopt, snapshot(tree))

    def anchor(self) -> Array | None:
        """An argument that makes a program run on `device`, and commit its results to it."""
        return None if self.device is None else jax.device_put(np.int32(0), self.device)

    def hand_back(self, tree: Any) -> Any:
        """A result as JAX arrays, on the caller's mesh or device."""
        if (mesh := self.mesh) is not None:
            return jax.tree.map(lambda leaf: _viewed_on(mesh, leaf), tree)
        if is_traced(tree):
            return tree
        leaves, structure = jax.tree.flatten(tree)
        away = [i for i, leaf in enumerate(leaves) if self.device or not is_concrete(type(leaf))]
        moved = jax.device_put([leaves[i] for i in away], self.device)
        for i, leaf in zip(away, moved, strict=True):
            leaves[i] = leaf
        return jax.tree.unflatten(structure, leaves)


def committed_device(tree: Any) -> Any:
    """The device of the first array that is committed to just one, or `None`."""
    leaves = jax.tree.leaves(tree)
    concrete = set(filter(is_concrete, set(map(type, leaves))))
    for leaf in leaves:
        if type(leaf) in concrete and leaf.committed and leaf.sharding.num_devices == 1:
            return next(iter(leaf.devices()))
    return None


def keeping_layout(tree: Any) -> Callable[[Any], Any]:
    """A function that lays out a program's result as `tree`, its donated argument, is now.

    On a mesh the compiler may choose another layout, with which the next call would compile anew.
    """
    if is_traced(tree) or jax.device_count() == 1:
        return lambda result: result
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree)]

    def as_before(result: Any) -> Any:
        leaves, structure = jax.tree.flatten(result)
        is_other = is_traced(leaves) or len(leaves) != len(shardings)
        if is_other or [leaf.sharding for leaf in leaves] == shardings:
            return result
        return jax.tree.unflatten(structure, jax.device_put(leaves, shardings))

    return as_before


def while_loop(condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    """`lax.while_loop`. Inside `shard_map`, the carry is first made to vary as the loop's does."""

    def varying(leaf: Any) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def widened(leaves: list[Array], wanted: list[frozenset[str]]) -> Any:
        missing = [tuple(axes - varying(leaf)) for leaf, axes in zip(leaves, wanted, strict=True)]
        cast = [
            jax.lax.pcast(leaf, axes, to="varying") if axes else leaf
            for leaf, axes in zip(leaves, missing, strict=True)
        ]
        return jax.tree.unflatten(structure, cast)

    if not jax.sharding.get_abstract_mesh().manual_axes:
        return jax.lax.while_loop(condition, body, carry)
    leaves, structure = jax.tree.flatten(carry)
    wanted = list(map(varying, leaves))
    while True:
        carry = widened(leaves, wanted)
        goes_on, *after = jax.make_jaxpr(lambda c: (condition(c), body(c)))(carry).out_avals
        found = [
            axes | goes_on.manual_axis_type.varying | aval.manual_axis_type.varying
            for axes, aval in zip(wanted, after, strict=True)
        ]
        if found == wanted:
            break
        wanted = found
    return jax.lax.while_loop(condition, lambda c: widened(jax.tree.leaves(body(c)), wanted), carry)


def under_automatic_axes(
    function: Callable[[Any], Any], arguments: Any, layout: Callable[[], Any] = PartitionSpec
) -> Any:
    """`function(arguments)`. Traced on a mesh with explicit axes, it runs as on automatic ones.

    `layout` then gives the result's `PartitionSpec`s. By default every device has all of it.
    """
    if not is_traced(arguments):
        return function(arguments)
    leaves, structure = jax.tree.flatten(arguments)
    traced = [leaf for leaf in leaves if is_traced(leaf)]
    meshes = [m for m in (jax.typeof(leaf).sharding.mesh for leaf in traced) if m.explicit_axes]
    if not meshes:
        return function(arguments)

    def with_these(*viewed: Array) -> Any:
        swapped = iter(viewed)
        replaced = [next(swapped) if is_traced(leaf) else leaf for leaf in leaves]
        return function(jax.tree.unflatten(structure, replaced))

    with jax.sharding.use_abstract_mesh(meshes[0]):
        return jax.sharding.auto_axes(with_these, out_sharding=layout())(*traced)


def dot_general(x: Array, weights: Array, dimensions: Any, **options: Any) -> Array:
    """`lax.dot_general` over the last axes of `x`, which may be split over explicit mesh axes.

    JAX must then be told that every device wants the whole sum.
    """
    sharding, summed = jax.typeof(x).sharding, dimensions[0][0]
    if any(sharding.spec[axis] for axis in summed):
        free = tuple(jax.typeof(weights).sharding.spec)
        free = tuple(part for axis, part in enumerate(free) if axis not in dimensions[0][1])
        spec = PartitionSpec(*tuple(sharding.spec)[: -len(summed)], *free)
        options["out_sharding"] = sharding.update(spec=spec)
    return jax.lax.dot_general(x, weights, dimensions, **options)


def layout_for(array: Array, axis: int, size: int) -> NamedSharding | None:
    """On a mesh with explicit axes, the layout of `array` with one axis resized, for indexing."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return None
    parts = list(sharding.spec)
    if size % math.prod(sharding.mesh.shape[name] for name in _axes(parts[axis])):
        parts[axis] = None
    return sharding.update(spec=PartitionSpec(*parts))


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _viewed_on(mesh: Mesh, leaf: Any) -> Array:
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.shape != mesh.shape:
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))
    return (
        leaf if sharding.mesh == mesh else jax.device_put(leaf, NamedSharding(mesh, sharding.spec))
    )


def _axes(part: Any) -> Axes:
    return (part,) if isinstance(part, str) else tuple(part or ())


def _on_a_mesh(tree: Any) -> list[NamedSharding]:
    found = (
        x.sharding
        for x in jax.tree.leaves(tree)
        if is_concrete(type(x)) or type(x) is jax.ShapeDtypeStruct
    )
    return [s for s in found if isinstance(s, NamedSharding) and s.mesh.size > 1]

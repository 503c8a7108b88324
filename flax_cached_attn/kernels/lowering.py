"""Chooses an implementation when the program is lowered, since only then is its target known.

A kernel of ours is right only on its own platform, in a program that is neither exported (the
receiver may not have the kernel) nor partitioned by the compiler (which would gather every operand
onto every device). A primitive defers the choice. This module holds the package's only use of
JAX's lowering context, and falls back to plain XLA in a JAX that has changed it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array

from flax_cached_attn.kernels import mapped

Implementation = Callable[..., Array]
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is lowered for.

    Attributes:
        platform: `"cpu"`, `"cuda"` or, for any other, `"accelerator"`.
        custom_calls: Whether it may call kernels that are not XLA's own.
        gpu: One of the NVIDIA GPUs that it is for, if they are known.
        partitioned: Whether the compiler will split it over devices.
        is_shared: Whether other processes may run it together with this one.
    """

    platform: str
    custom_calls: bool = False
    gpu: Any = None
    partitioned: bool = False
    is_shared: bool = False

    @classmethod
    def default(cls) -> "Target":
        """The default device."""
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]
        if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
            return cls("cuda", True, device, is_shared=jax.process_count() > 1)
        return cls("cpu" if device.platform == "cpu" else "accelerator", True)

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and self.custom_calls

    @property
    def capability(self) -> float:
        """The GPU's compute capability. An unknown one is taken to be the first with bfloat16."""
        return 8.0 if self.gpu is None else float(self.gpu.compute_capability)

    @property
    def is_before_ampere(self) -> bool:
        """Such a GPU has no bfloat16, and XLA fuses nothing into its matmuls."""
        return self.capability < 8

    def converts_in_memory(self, stored: Any, operand: Any) -> bool:
        """Whether XLA would write out a converted copy of an array in order to multiply by it."""
        return self.is_before_ampere and (stored != operand or operand == jax.dtypes.bfloat16)

    @property
    def multiprocessors(self) -> int:
        return getattr(self.gpu, "core_count", 132)


Chooser = Callable[[Target], Implementation]


def by_target(choose: Chooser, *args: Any) -> Array:
    """`choose(target)(*args)`, which is linear wherever the implementations are.

    The derivative is that of the implementation in plain XLA, so callers usually define their own.
    Under `jax.vmap`, only a chooser with the method that `mapped.py` describes keeps its kernels.
    """
    leaves, tree = jax.tree.flatten(args)
    flat = _Flat(choose, tree)
    return (
        _in_xla(*leaves, choose=flat) if why_unavailable() else _choice().bind(*leaves, choose=flat)
    )


def chooser_of(equation: Any) -> Chooser | None:
    """What chooses the kernel, if this is a call of `by_target`."""
    flat = equation.params["choose"] if equation.primitive.name == "by_target" else None
    # Under `vmap` it has no `tree`, and its operands have other axes than the kernel's.
    return flat.choose if hasattr(flat, "tree") else None  # type: ignore[union-attr]


def with_kernels(function: Callable[[], Result], run: Callable[..., Sequence[Array]]) -> Result:
    """`function()`; or, where its target takes our kernels, `run(its jaxpr, target, *its inputs)`.

    It is not differentiable.
    """
    closed, types = jax.make_jaxpr(function, return_shape=True)()
    if closed.effects or why_unavailable():
        outputs = jaxpr_as_fun(closed)()
    else:
        jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
        outputs = _deferred().bind(*closed.consts, jaxpr=jaxpr, run=run)
        # A loop must see what it passes on unchanged.
        given = dict(zip(map(id, jaxpr.invars), closed.consts, strict=True))
        outputs = [given.get(id(v), x) for v, x in zip(jaxpr.outvars, outputs, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(types), outputs)


def in_isolation(trial: Callable[[], Result]) -> Result:
    """Runs a trial in a thread, which has none of the caller's trace, mesh or settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial).result()


@functools.cache
def why_unavailable() -> str | None:
    """Why this JAX does not let a choice wait until lowering, if it does not."""

    def trial() -> None:
        number = jax.ShapeDtypeStruct((), "int32")
        traced = jax.jit(lambda x: _choice().bind(x, choose=lambda _: abs)).trace(number)
        traced.lower(lowering_platforms=("cpu",))

    try:
        in_isolation(trial)
    except (AttributeError, ImportError, TypeError, DeprecationWarning) as error:
        return f"JAX {jax.__version__} has changed how operations are lowered ({error})"
    return None


@dataclasses.dataclass(frozen=True)
class _Flat:
    """Chooses functions of leaves in place of pytrees; comparable, so that lowerings are shared."""

    choose: Chooser
    tree: Any

    def __call__(self, target: Target) -> Implementation:
        return lambda *leaves: self.choose(target)(*jax.tree.unflatten(self.tree, leaves))

    def under_vmap(self, target: Target, *leaves: Array) -> Array | None:
        return _under_vmap(self.choose, target, *jax.tree.unflatten(self.tree, leaves))


@dataclasses.dataclass(frozen=True)
class _Batched:
    """Chooses for `jax.vmap` over these axes of the operands. The result's mapped axis is 0."""

    choose: Chooser
    axes: tuple[int | None, ...]

    def __call__(self, target: Target) -> Implementation:
        return functools.partial(self._run, target)

    def under_vmap(self, target: Target, *leaves: Array) -> Array:
        return mapped.each(self(target), *leaves)

    def _run(self, target: Target, *leaves: Array) -> Array:
        # Joining two axes could undo their split over devices, which `custom_calls` rules out.
        if target.custom_calls and all(map(_can_be_folded, leaves)):
            moved = (
                jnp.expand_dims(leaf, 0) if axis is None else jnp.moveaxis(leaf, axis, 0)
                for leaf, axis in zip(leaves, self.axes, strict=True)
            )
            if (result := _under_vmap(self.choose, target, *moved)) is not None:
                return result
        portable = self.choose(dataclasses.replace(target, custom_calls=False))
        return jax.vmap(portable, self.axes)(*leaves)


def _under_vmap(choose: Chooser, target: Target, *args: Any) -> Array | None:
    return choose.under_vmap(target, *args) if hasattr(choose, "under_vmap") else None


def _can_be_folded(leaf: Array) -> bool:
    """Not so an empty array, one of symbolic shape, or one whose type names axes of a mesh."""
    aval = jax.typeof(leaf)
    is_sized = all(isinstance(size, int) and size for size in aval.shape)
    return is_sized and not aval.sharding.mesh.explicit_axes


def _in_xla(*leaves: Array, choose: Chooser) -> Array:
    cpu, cuda, other = (choose(Target(name)) for name in ("cpu", "cuda", "accelerator"))
    return lax.platform_dependent(*leaves, cpu=cpu, cuda=cuda, default=other)


def _target(platform: str, module: Any) -> Target:
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # inside `shard_map`
        alone = all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
        devices = axes.mesh.size
    else:
        alone, devices = axes.num_devices == 1, axes.num_devices
    if module.lowering_parameters.for_export:
        return Target(platform, partitioned=not alone)
    backend = module.backend if platform == "cuda" else None
    gpus = (backend.local_devices() or backend.devices()) if backend else []
    # A program can be lowered for a GPU on a machine that has none.
    gpus = [gpu for gpu in gpus if hasattr(gpu, "compute_capability")]
    oldest = min(gpus, key=lambda gpu: float(gpu.compute_capability), default=None)
    is_shared = devices > 1 and jax.process_count() > 1
    return Target(platform, alone, oldest, partitioned=not alone, is_shared=is_shared)


def _register(primitive: Any, lower: Callable[..., Any]) -> None:
    """`lower` takes the name of the platform before the arguments of a lowering rule."""
    from jax.interpreters import mlir

    mlir.register_lowering(primitive, functools.partial(lower, "accelerator"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


@functools.cache
def _choice() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def abstract(*avals: Any, choose: Chooser) -> Any:
        # The native kernels are the quickest to trace, but lose the axes of a `shard_map`.
        target = Target("cpu", custom_calls=not any(aval.mat.varying for aval in avals))
        return jax.make_jaxpr(choose(target))(*avals).out_avals[0]

    def batched(leaves: Sequence[Array], axes: Sequence[int | None], *, choose: Chooser) -> Any:
        return primitive.bind(*leaves, choose=_Batched(choose, tuple(axes))), 0

    def portable(choose: Chooser, leaves: Sequence[Any], changed: dict[int, Array]) -> Array:
        return choose(Target("accelerator"))(*(changed.get(i, x) for i, x in enumerate(leaves)))

    def derivative(leaves: Sequence[Array], tangents: Sequence[Any], *, choose: Chooser) -> Any:
        """A scan that has been differentiated once has lost the custom derivatives in its body."""
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        start = {i: leaves[i] for i in moving}
        return jax.jvp(functools.partial(portable, choose, leaves), (start,), (moving,))

    def transposed(cotangent: Any, *leaves: Any, choose: Chooser) -> list[Any]:
        linear = {i: leaf.aval for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
        of_linear = functools.partial(portable, choose, leaves)
        (found,) = jax.linear_transpose(of_linear, linear)(ad.instantiate_zeros(cotangent))
        return [found.get(i) for i in range(len(leaves))]

    def lower(platform: str, context: Any, *operands: Any, choose: Chooser) -> Any:
        chosen = choose(_target(platform, context.module_context))
        return mlir.lower_fun(chosen, multiple_results=False)(context, *operands)

    primitive = Primitive("by_target")
    primitive.def_impl(_in_xla)
    primitive.def_abstract_eval(abstract)
    batching.primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = derivative
    ad.primitive_transposes[primitive] = transposed
    _register(primitive, lower)
    return primitive


@functools.cache
def _deferred() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    def as_traced(*inputs: Array, jaxpr: Any, run: Any = None) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, (), *inputs)

    def batched(inputs: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        first_mapped = next(i for i, axis in enumerate(axes) if axis is not None)

        def one_call(*inputs: Array) -> tuple[dict[int, Array], dict[int, Array]]:
            """The outputs that differ between the mapped calls, and the outputs that do not."""
            outputs = dict(enumerate(as_traced(*inputs, **params)))
            tracer = type(inputs[first_mapped])
            own = {i: x for i, x in outputs.items() if isinstance(x, tracer)}
            return own, {i: x for i, x in outputs.items() if i not in own}

        all_calls = jax.vmap(one_call, tuple(axes), out_axes=(0, None))
        own, shared = with_kernels(lambda: all_calls(*inputs), params["run"])
        outputs = [x for _, x in sorted((own | shared).items())]
        return outputs, [0 if i in own else None for i in range(len(outputs))]

    def lower(platform: str, context: Any, *operands: Any, jaxpr: Any, run: Any) -> Any:
        target = _target(platform, context.module_context)
        plain = functools.partial(as_traced, jaxpr=jaxpr)
        chosen = functools.partial(run, jaxpr, target) if target.custom_calls else plain
        return mlir.lower_fun(chosen, multiple_results=True)(context, *operands)

    primitive = Primitive("with_kernels")
    primitive.multiple_results = True
    primitive.def_impl(as_traced)
    primitive.def_abstract_eval(lambda *_, jaxpr, run: [v.aval for v in jaxpr.outvars])
    batching.primitive_batchers[primitive] = batched
    _register(primitive, lower)
    return primitive

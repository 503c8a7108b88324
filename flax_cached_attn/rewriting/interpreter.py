"""Evaluates a jaxpr in which weights, and the layers of a stack, are `View`s.

A rule gives the results of one kind of operation, or `None` to decline. An operation with no rule,
or that its rule declines, is given real arrays and runs as it was written.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from flax_cached_attn.core.jaxprs import (
    Values,
    as_written,
    equations,
    interpret,
    passed_through,
    scan_counts,
)
from flax_cached_attn.core.quantized import DEQUANTIZE
from flax_cached_attn.fusion.stages import fused
from flax_cached_attn.kernels import mapped, native
from flax_cached_attn.kernels.backend import Attend
from flax_cached_attn.kernels.copies import Take, Write, layer_of
from flax_cached_attn.kernels.lowering import Chooser, Target, by_target, chooser_of
from flax_cached_attn.kernels.matmul import FLOATS, Matmul
from flax_cached_attn.rewriting import experts, reads
from flax_cached_attn.rewriting.experts import Chosen
from flax_cached_attn.rewriting.views import View, built

# Where the native attention kernel takes its keys, its values and their scales, and then those of
# shared prompts.
_CACHE_OPERANDS = (*range(1, 5), *range(16, 20))


def evaluate(
    closed: Any, arguments: Values, backend: str, constants: Values | None = None
) -> list[Any]:
    """The results of a jaxpr, some of which may be views. `backend` is for the new kernels."""
    return interpret(closed, arguments, functools.partial(_apply, backend=backend), constants)


def _apply(equation: Any, inputs: list[Any], backend: str) -> Values:
    primitive = equation.primitive
    if (marked := passed_through(equation, inputs)) is not None:
        return marked
    if primitive is DEQUANTIZE:
        codes, *scales = map(built, inputs)
        return [View.of(codes).replace(scales=tuple(scales), dtype=jnp.dtype(jnp.float32))]
    if any(isinstance(value, Chosen) for value in inputs):
        if (outputs := _on_chosen(equation, inputs, backend)) is not None:
            return outputs if primitive.multiple_results else [outputs]
        inputs = [value.built() if isinstance(value, Chosen) else value for value in inputs]
    if any(isinstance(value, View) for value in inputs):
        rule = _RULES.get(primitive.name)
        if rule and (outputs := rule(equation, inputs, backend)) is not None:
            return outputs if primitive.multiple_results else [outputs]
        inputs = _built_late(inputs)
    return as_written(equation, inputs)


def _on_chosen(equation: Any, inputs: Values, backend: str) -> Any:
    name, first = equation.primitive.name, inputs[0]
    if name == "convert_element_type" and (view := _convert(equation, [first.view], backend)):
        return dataclasses.replace(first, view=view) if experts.are_served(view, backend) else None
    if name == "dot_general":
        return experts.dot_general(equation, inputs)
    return _call(equation, inputs, backend) if _RULES.get(name) is _call else None


def _built_late(inputs: Values) -> list[Any]:
    """Ties 8-bit codes to the other operands, or XLA may dequantise them ahead of a loop."""
    others = [value for value in inputs if isinstance(value, jax.Array)]

    def build(value: Any) -> Any:
        if isinstance(value, View) and value.scales and others:
            value = value.replace(data=lax.optimization_barrier((value.data, others))[0])
        return built(value)

    return [build(value) for value in inputs]


def _convert(equation: Any, inputs: Values, backend: str) -> View | None:
    (view,), result = inputs, equation.outvars[0].aval
    if view.dtype not in FLOATS or result.dtype not in FLOATS or result.weak_type:
        return None
    return view.converted(result.dtype)


def _transpose(equation: Any, inputs: Values, backend: str) -> View:
    return inputs[0].transposed(equation.params["permutation"])


def _reshape(equation: Any, inputs: Values, backend: str) -> View | None:
    """Also for the other operations that can add or remove an axis of size 1."""
    view, result = inputs[0], equation.outvars[0].aval
    params = equation.params
    axes = list(params.get("broadcast_dimensions", ()))
    reorders = axes != sorted(axes) or (
        equation.primitive.name == "reshape" and params["dimensions"] is not None
    )
    return None if reorders or result.size != view.size else view.reshaped(result.shape)


def _slice(equation: Any, inputs: Values, backend: str) -> Any:
    view, shape = inputs[0], equation.outvars[0].aval.shape
    if shape != (1, *view.shape[1:]):
        return None
    return reads.dynamic_slice(view, equation.params["start_indices"], shape)


def _dynamic_slice(equation: Any, inputs: Values, backend: str) -> Any:
    view, *starts = inputs
    if not isinstance(view, View):
        return None
    return reads.dynamic_slice(view, [*map(built, starts)], equation.params["slice_sizes"])


def _gather(equation: Any, inputs: Values, backend: str) -> Any:
    view, indices, params = inputs[0], jnp.asarray(built(inputs[1])), equation.params
    if not isinstance(view, View) or not reads.takes_rows(view, indices, params):
        return None
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    is_usual = indices.dtype == jnp.int32 and (not fills or math.isnan(params["fill_value"]))
    if experts.are_served(view, backend) and is_usual:
        return Chosen(view, indices[..., 0], fills)
    return reads.gather(view, indices, params, backend)


def _ragged_dot(equation: Any, inputs: Values, backend: str) -> Array | None:
    x, view, sizes = inputs
    if not isinstance(view, View) or not experts.are_served(view, backend):
        return None
    return experts.ragged_dot(equation, jnp.asarray(built(x)), view, jnp.asarray(sizes))


def _dot_general(equation: Any, inputs: Values, backend: str) -> Array | None:
    params, result = equation.params, equation.outvars[0].aval.dtype
    operands = [x if isinstance(x, View) else jnp.asarray(x) for x in inputs]
    return reads.dot_general(
        operands, params["dimension_numbers"], params["precision"], result, backend
    )


def _barrier(equation: Any, inputs: Values, backend: str) -> Values:
    passed = lax.optimization_barrier([x.data if isinstance(x, View) else x for x in inputs])
    return [
        old.replace(data=new) if isinstance(old, View) else new
        for old, new in zip(inputs, passed, strict=True)
    ]


def _bitcast(equation: Any, inputs: Values, backend: str) -> View | None:
    (view,), result = inputs, equation.outvars[0].aval
    if not view.is_plain_layer or result.shape != view.shape:
        return None
    return view.replace(data=lax.bitcast_convert_type(view.data, result.dtype), dtype=result.dtype)


def _call(equation: Any, inputs: Values, backend: str) -> Values | None:
    """Derivatives are never taken of the rewritten program, so their rules can be dropped."""
    params = equation.params
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return None
    return evaluate(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs, backend)


def _arrays(jaxpr: Any, arguments: Values, backend: str) -> list[Array]:
    return [built(value) for value in evaluate(jaxpr, arguments, backend)]


def _cond(equation: Any, inputs: Values, backend: str) -> Values | None:
    index, *operands = inputs
    if equation.params.get("branches_platforms") is not None:
        return None
    branches = [
        lambda jaxpr=jaxpr: _arrays(jaxpr, operands, backend)
        for jaxpr in equation.params["branches"]
    ]
    return lax.switch(built(index), branches)


def _while(equation: Any, inputs: Values, backend: str) -> Values | None:
    params = equation.params
    if params["cond_jaxpr"].out_avals[0].shape:  # each row of a `vmap` stops on its own
        return None
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: _arrays(params["cond_jaxpr"], [*inputs[:first], *carry], backend)[0],
        lambda carry: _arrays(params["body_jaxpr"], [*inputs[first:second], *carry], backend),
        [built(value) for value in inputs[second:]],
    )


def _scan(equation: Any, inputs: Values, backend: str) -> Values | None:
    """Gives the body views of its stacks, where a scan would copy each layer out and back in.

    A stack that is scanned in, written to and scanned out becomes part of the carry.
    """
    params, body = equation.params, equation.params["jaxpr"]
    if not params["length"]:
        return None
    fixed, carried = scan_counts(equation)
    stacks = [_as_stack(value) for value in inputs[fixed + carried :]]
    views = {i: stack for i, stack in enumerate(stacks) if isinstance(stack, View)}
    # By the number of an output, the stack of which it is the updated form.
    sources: dict[int, int] = {}

    def step(state: Any, scanned: Any) -> Any:
        (carry, data), (index, slices) = state, scanned
        # Stacks that share a position keep sharing one, so that a kernel can take them together.
        positions = {id(view.layer): view.position(index) for view in views.values()}
        layers = {
            i: view.replace(data=data[i], origin=object()).at(index, positions[id(view.layer)])
            for i, view in views.items()
        }
        parts = [layers.get(i, part) for i, part in enumerate(slices)]
        outputs = evaluate(body, [*inputs[:fixed], *carry, *parts], backend)
        sources.update(_updates(outputs[carried:], layers))
        data = data | {i: outputs[carried + number].data for number, i in sources.items()}
        ys = [None if n in sources else built(y) for n, y in enumerate(outputs[carried:])]
        return ([built(value) for value in outputs[:carried]], data), ys

    carry = [built(value) for value in inputs[fixed : fixed + carried]]
    indices = jnp.arange(params["length"], dtype=jnp.int32)
    (carry, data), ys = lax.scan(
        lambda *arguments: fused(lambda: step(*arguments), backend),
        (carry, {i: view.data for i, view in views.items()}),
        (indices, [None if i in views else stack for i, stack in enumerate(stacks)]),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    for number, i in sources.items():
        ys[number] = views[i].replace(data=data[i])
    return [*carry, *ys]


def _updates(outputs: Values, layers: dict[int, View]) -> dict[int, int]:
    """By the number of an output, the number of the layer of which it is the updated form."""
    found: dict[int, int] = {}
    for i, layer in layers.items():
        for number, output in enumerate(outputs):
            if number not in found and isinstance(output, View) and output.is_update_of(layer):
                found[number] = i
                break
    return found


def _shard_map(equation: Any, inputs: Values, backend: str) -> Values | None:
    """Hands each device its share of whole stacks, so that attention on a mesh stays in place."""
    params, sources = equation.params, dict[int, int]()
    # Only a cache: a stack of weights may be split otherwise, and would be gathered whole.
    body = params["jaxpr"]
    written = {e.invars[0].aval.shape for e in equations(body) if isinstance(chooser_of(e), Write)}
    views = {
        i: x
        for i, x in enumerate(inputs)
        if isinstance(x, View) and x.is_plain_layer and body.invars[i].aval.shape in written
    }
    if not views or params["check_vma"]:
        return None
    positions: dict[int, Any] = {id(view.layer): view.layer for view in views.values()}
    depths = {i: view.data.ndim - len(view.shape) for i, view in views.items()}
    specs = [jax.P(*[None] * depths.get(i, 0), *spec) for i, spec in enumerate(params["in_specs"])]

    def on_a_device(operands: list[Any], numbers: list[Array]) -> Any:
        local = dict(zip(positions, numbers, strict=True))
        layers = {
            i: view.replace(
                data=operands[i],
                layer=local[id(view.layer)],
                stored_shape=operands[i].shape[depths[i] :],
                origin=object(),
            )
            for i, view in views.items()
        }
        parts = [layers.get(i, operand) for i, operand in enumerate(operands)]
        outputs = evaluate(body, parts, backend)
        for number, i in _updates(outputs, layers).items():
            if params["out_specs"][number] == params["in_specs"][i]:
                sources[number] = i
        stacks = dict.fromkeys(views) | {i: outputs[n].data for n, i in sources.items()}
        return tuple(None if n in sources else built(y) for n, y in enumerate(outputs)), stacks

    outputs, stacks = jax.shard_map(
        on_a_device,
        mesh=params["mesh"],
        in_specs=(specs, jax.P()),
        out_specs=(tuple(params["out_specs"]), {i: specs[i] for i in views}),
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )([x.data if i in views else built(x) for i, x in enumerate(inputs)], [*positions.values()])
    updated = {number: views[i].replace(data=stacks[i]) for number, i in sources.items()}
    return [updated.get(number, output) for number, output in enumerate(outputs)]


def _as_stack(value: Any) -> Any:
    """A view that can be sliced, unless this is small enough for the scan to slice as usual."""
    if isinstance(value, View):
        return value.rearranged() if value.order[0] else value
    # A cache's leaves are at least [layers, batch, capacity, heads].
    is_large = value.ndim >= 4 and value.size and not jax.typeof(value).weak_type
    return View.of(value) if is_large and jnp.issubdtype(value.dtype, jnp.number) else value


def _by_target(equation: Any, inputs: Values, backend: str) -> Any:
    """This package's own kernels."""
    choose, (first, *others) = chooser_of(equation), inputs
    if choose is None:
        return None
    if isinstance(choose, Matmul):
        return _own_matmul(choose, inputs, backend)
    if isinstance(choose, Take):
        return reads.rows(first, built(others[0]), backend) if isinstance(first, View) else None
    if isinstance(choose, Write):
        if not (isinstance(first, View) and first.is_plain_layer and len(others) == 3):
            return None
        return first.replace(data=by_target(choose, first.data, *map(built, others), first.layer))
    return _OnStacks.call(equation.params["choose"], inputs, backend)


def _own_matmul(kernel: Matmul, inputs: Values, backend: str) -> Array | None:
    """A call of `matmul`."""
    x, view, *layer = inputs
    if layer or not isinstance(view, View) or view.shape != kernel.shape or kernel.batch:
        return None
    for dtype in (kernel.rounded, kernel.operand):
        view = view if view is None or dtype is None else view.converted(dtype)
    if view is None:
        return None
    rank = len(x.shape)
    dimensions = ((range(rank - len(kernel.summed), rank), kernel.summed), ((), ()))
    backend = backend if kernel.backend == "auto" else kernel.backend
    return reads.dot_general((x, view), dimensions, kernel.precision, kernel.result, backend)


@dataclasses.dataclass(frozen=True, eq=False)
class _OnStacks:
    """Chooses a kernel as `choose` does, and rewrites it to read layers from within their stacks.

    Attributes:
        layers: For each operand that is a layer, which of the positions is its own, and its shape.
    """

    choose: Any
    layers: dict[int, tuple[int, tuple[int, ...]]]
    backend: str

    @classmethod
    def call(cls, choose: Chooser, inputs: Values, backend: str) -> Array | None:
        views = {i: x for i, x in enumerate(inputs) if isinstance(x, View) and x.is_plain_layer}
        if not views:
            return None
        positions = {id(view.layer): view.layer for view in views.values()}
        layers = {i: ([*positions].index(id(x.layer)), x.shape) for i, x in views.items()}
        operands = [x.data if i in views else built(x) for i, x in enumerate(inputs)]
        return by_target(cls(choose, layers, backend), operands, [*positions.values()])

    def __call__(self, target: Target) -> Callable[..., Array]:
        def kernel(operands: list[Any], positions: list[Array]) -> Array:
            types = [jax.typeof(operand) for operand in operands]
            for i, (position, shape) in self.layers.items():
                types[i] = jax.ShapeDtypeStruct(shape, operands[i].dtype)
                operands[i] = View.of(operands[i]).replace(
                    layer=positions[position], stored_shape=shape, order=tuple(range(len(shape)))
                )
            return _arrays(jax.make_jaxpr(self.choose(target))(*types), operands, self.backend)[0]

        return kernel

    def under_vmap(
        self, target: Target, operands: list[Array], positions: list[Array]
    ) -> Array | None:
        attend = getattr(self.choose, "choose", None)
        if not isinstance(attend, Attend) or attend(target) is not native.attend:
            return None
        in_place = len(positions) == 1 and self._suits_every_layer(operands)
        kernel = self._on_every_layer if in_place else self._on_copies
        return mapped.each(kernel, operands, positions)

    def _suits_every_layer(self, operands: list[Array]) -> bool:
        """Whether mapped attention is best given the rows of all the layers of its cache."""
        (call,) = jax.tree.unflatten(self.choose.tree, operands)
        cache = jax.tree.leaves((call.key, call.value))
        if {id(operands[i]) for i in self.layers} != set(map(id, cache)):
            return False
        if not mapped.is_shared(call.bias, call.sinks):
            return False
        sizes = {operands[i].size // math.prod(shape) for i, (_, shape) in self.layers.items()}
        calls, layers = mapped.count(call), math.prod(call.key.data.shape[1:-4])
        # A copy of one layer costs less than many queries that are repeated for every layer.
        is_short = layers * call.query.shape[2] <= call.key.data.shape[-3]
        return sizes == {calls * layers} and is_short

    def _on_every_layer(self, operands: list[Array], positions: list[Array]) -> Array:
        (layer,) = positions
        leaves = [
            x.reshape(-1, *self.layers[i][1]) if i in self.layers else x[None]
            for i, x in enumerate(operands)
        ]
        (call,) = jax.tree.unflatten(self.choose.tree, leaves)
        lengths = mapped.lengths_by_layer(call.lengths[0], layer, mapped.count(call))
        attend = functools.partial(by_target, self.choose.choose)
        outputs = mapped.each(attend, dataclasses.replace(call, lengths=lengths))
        return layer_of(outputs, layer, outputs.shape[1:])

    def _on_copies(self, operands: list[Array], positions: list[Array]) -> Array:
        copies = {
            i: layer_of(operands[i], positions[position], shape)
            for i, (position, shape) in self.layers.items()
        }
        return by_target(self.choose, *(copies.get(i, x) for i, x in enumerate(operands)))


def _ffi_call(equation: Any, inputs: Values, backend: str) -> Values | None:
    """Native attention takes the rows of a whole stack, and the layer as its last operand."""
    if equation.params["target_name"] != "fca_attend":
        return None
    cache = {i: inputs[i] for i in _CACHE_OPERANDS if inputs[i].size}
    if not all(isinstance(x, View) and x.is_plain_layer for x in cache.values()):
        return None
    if len({(id(x.layer), x.data.size // x.size) for x in cache.values()}) > 1:
        return None
    operands = [
        x.data.reshape(-1, *x.shape[1:]) if i in cache else built(x) for i, x in enumerate(inputs)
    ]
    operands[-1] = cache[_CACHE_OPERANDS[0]].layer
    return equation.primitive.bind(*operands, **equation.params)


_RULES: dict[str, Callable[[Any, Values, str], Any]] = {
    "convert_element_type": _convert,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _reshape,
    "stop_gradient": _reshape,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot,
    "optimization_barrier": _barrier,
    "bitcast_convert_type": _bitcast,
    "jit": _call,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "with_kernels": _call,
    "remat2": _call,
    "custom_jvp_call": _call,
    "custom_vjp_call": _call,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "shard_map": _shard_map,
    "by_target": _by_target,
    "ffi_call": _ffi_call,
}

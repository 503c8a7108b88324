"""The backward pass by blocks, against the reference kernel's and against NumPy's differences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import flax_cached_attn as fca
from flax_cached_attn.kernels import derivatives, dispatch, reference
from flax_cached_attn.kernels.call import Stored
from flax_cached_attn.kernels.lowering import Target
from tests.kernels.test_conformance import BOTH, Case, build
from tests.kernels.test_features import cases
from tests.toys import close, noise

WHOLE = {"time": 11, "capacity": 11, "rows": ((0, 11), (0, 6)), "dims": (4, 3), "uncached": True}
CASES = {
    "causal": Case(**WHOLE, softcap=2.0, **BOTH),
    "banded": Case(**WHOLE, window=2, bias=True),
    "packed prefix": Case(**WHOLE, prefix=(7, 0), segments=9),
    "int8 ring": Case(
        ((40, 5), (1, 2), (3, 0)), 5, 9, dims=(4, 3), window=4, stored="int8", **BOTH
    ),
    "shared prompts": Case(
        ((6, 5), (8, 0), (2, 3), (2, 5)), 5, 14, dims=(4, 3), prompts=(6, 2), softcap=2.0, **BOTH
    ),
}
in_blocks = functools.partial(derivatives.attend, plan=derivatives.Plan(3, 1, jnp.float32))


def as_function(attend, call):
    """A kernel as a function of a call's float arrays, and those arrays."""
    if call.key.scale is not None:
        key, value = (
            Stored(x.data, x.scale, np.zeros_like(x.data[:, : call.query.shape[1]], np.float32))
            for x in (call.key, call.value)
        )
        call = dataclasses.replace(call, key=key, value=value)
    leaves, tree = jax.tree.flatten(call)
    floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}

    def function(floats):
        return attend(jax.tree.unflatten(tree, [floats.get(i, x) for i, x in enumerate(leaves)]))

    return function, floats


def gradient(function):
    return jax.grad(lambda floats: jnp.sin(function(floats).astype(jnp.float32)).sum())


def same_as_the_reference(transform, attend, call, tolerance=2e-5):
    (ours, floats), (plain, _) = (as_function(f, call) for f in (attend, reference.attend))
    found = jax.jit(lambda floats: [transform(f)(floats) for f in (ours, plain)])(floats)
    for actual, expected in zip(*map(jax.tree.leaves, found), strict=True):
        assert np.isfinite(np.float32(expected)).all()
        close(actual, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_with_nan_in_padding_and_stale_slots(name):
    same_as_the_reference(
        lambda f: lambda x: (f(x), gradient(f)(x)), in_blocks, build(CASES[name])[0]
    )


@pytest.mark.slow
@settings(max_examples=4)
@given(cases(times=(1, 5, 20)))
def test_gradients_of_any_call(case):
    call = build(case)[0]
    if case.segments:  # A real key that is NaN spoils a gradient even if it is hidden, as in Flax.
        call = jax.tree.map(lambda x: np.where(x == x, x, x.dtype.type(0)), call)
    same_as_the_reference(gradient, in_blocks, call, 1e-4)


def test_gradients_of_bias_and_sinks_equal_differences_in_numpy():
    case = CASES["causal"]
    call, _ = build(case)

    def loss(nudge):
        return np.sin(build(case, nudge=nudge)[1]).sum()

    def ours(bias, sinks):
        return jnp.sin(dispatch.attend(dataclasses.replace(call, bias=bias, sinks=sinks))).sum()

    of_bias, of_sinks = jax.jit(jax.grad(ours, (0, 1)))(call.bias, call.sinks)
    close(of_bias[1, -3], (loss((1e-4, 0)) - loss((-1e-4, 0))) / 2e-4, 1e-4)
    close(of_sinks[1], (loss((0, 1e-4)) - loss((0, -1e-4))) / 2e-4, 1e-4)


def along_noise(function):
    def derivative(floats):
        tangents = {i: noise(*x.shape, seed=i) for i, x in floats.items()}
        return jax.jvp(function, (floats,), (tangents,))

    return derivative


def for_two_examples(function):
    return lambda x: jax.vmap(function)(jax.tree.map(lambda x: jnp.stack([x, x / 2]), x))


def gradient_of_gradient(function):
    return gradient(lambda x: sum((g**2).sum() for g in gradient(function)(x).values()) / 100)


TRANSFORMS = {
    "jvp": along_noise,
    "vmap of grad": lambda f: for_two_examples(gradient(f)),
    "grad of remat of vmap": lambda f: gradient(jax.checkpoint(for_two_examples(f))),
    "jvp of grad": lambda f: along_noise(gradient(f)),
    "grad of grad": gradient_of_gradient,
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "jvp" else pytest.mark.slow) for name in TRANSFORMS],
)
def test_transforms(name, monkeypatch):
    monkeypatch.setattr(derivatives, "attend", in_blocks)
    case = dataclasses.replace(CASES["causal"], rows=((0, 5),), time=5, capacity=5)
    same_as_the_reference(TRANSFORMS[name], dispatch.attend, build(case)[0], 1e-4)


def test_an_accelerator_keeps_half_precision_operands_in_the_backward_pass():
    call, _ = build(dataclasses.replace(CASES["causal"], dtype="bfloat16"))
    plan = derivatives.Plan.of(call, Target("accelerator"))
    attend = functools.partial(derivatives.attend, plan=plan)
    same_as_the_reference(gradient, attend, call, 3e-2)
    function, floats = as_function(attend, call)
    text = jax.jit(gradient(function)).trace(floats).lower(lowering_platforms=("tpu",)).as_text()
    operands = [
        line.split(" : ")[-1].split("->")[0] for line in text.splitlines() if "dot_g" in line
    ]
    assert operands and all(types.count("xbf16") == 2 for types in operands)


@pytest.mark.slow
def test_a_long_sequence_never_holds_its_scores():
    layer, x = fca.SelfAttention(8, causal=True), jax.ShapeDtypeStruct((1, 8192, 512), jnp.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    backward = jax.jit(jax.grad(lambda variables, x: jnp.sin(layer.apply(variables, x)).sum()))
    # One matrix of scores is 2.1 GB.
    assert backward.lower(variables, x).compile().memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.slow
def test_gradients_of_an_empty_batch_and_exported_for_any_length():
    backward = jax.jit(
        jax.grad(lambda x: fca.CachedAttention(causal=True).apply({}, x, x, x).sum())
    )
    x = noise(1, 3, 2, 4)
    assert jax.eval_shape(backward, x[:0]).shape == (0, 3, 2, 4)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, time, 2, 4"), jnp.float32)
    close(jax.export.export(backward)(shape).call(x), backward(x))

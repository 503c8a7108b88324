import subprocess
import sys
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import flax_cached_attn as fca
from flax_cached_attn.kernels import lowering, matmul
from flax_cached_attn.kernels.lowering import Target, by_target
from tests.toys import close, noise, random_variables


def test_the_choice_follows_the_target_of_each_lowering():
    seen = []

    def choose(target):
        seen.append(target)
        return jnp.negative

    traced = jax.jit(lambda x: by_target(choose, x)).trace(1.0)
    for platform, name in [("cpu", "cpu"), ("tpu", "accelerator")]:
        traced.lower(lowering_platforms=(platform,))
        assert seen[-1] == Target(name, custom_calls=True)
    jax.export.export(jax.jit(lambda x: by_target(choose, x)), platforms=("cuda",))(1.0)
    assert seen[-1] == Target("cuda", custom_calls=False)
    close(jax.jit(jax.vmap(lambda x: by_target(choose, x)))(noise(3)), -noise(3))
    assert not seen[-1].custom_calls


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap], ids=["plain", "jit", "vmap"])
def test_dense_transposes_as_flaxs_does(wrap):
    x, cotangent = noise(2, 3, 8), noise(2, 3, 5, seed=1)
    variables = random_variables(nn.Dense(5, use_bias=False), x)

    def transposes(layer):
        of_x = jax.linear_transpose(wrap(lambda x: layer.apply(variables, x)), x)
        of_kernel = jax.linear_transpose(lambda v: wrap(lambda x: layer.apply(v, x))(x), variables)
        return jax.tree.leaves((of_x(cotangent), of_kernel(cotangent)))

    ours, flaxs = (transposes(module.Dense(5, use_bias=False)) for module in (fca, nn))
    for actual, expected in zip(ours, flaxs, strict=True):
        close(actual, expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_product_for_a_gpu_without_bfloat16(transposed):
    x, weights = noise(2, 3, 50), noise(50, 7, seed=1).astype(jnp.bfloat16)

    def product(x, stored):
        axis, types = int(transposed), dict.fromkeys(("operand", "result"), x.dtype)
        kernel = matmul.Matmul(
            shape=stored.shape,
            summed=range(axis, axis + 1),
            rows=3,
            stored=stored.dtype,
            precision=None,
            backend="auto",
            **types,
        )
        t4 = lowering.Target("cuda", gpu=SimpleNamespace(compute_capability="7.5"))
        assert kernel(t4) == kernel._by_summing
        return kernel(t4)(x, stored, None)

    stored = weights.T if transposed else weights
    batched = jax.jit(jax.vmap(product, (0, None)))
    close(batched(x, stored), x.astype(float) @ weights.astype(float))


@pytest.mark.parametrize(
    "change",
    [
        "from jax.interpreters import batching\n"
        "vars(batching).pop('primitive_batchers', None)\n"
        "vars(batching).pop('__getattr__', None)",
        "from jax.interpreters import mlir\n"
        "register = mlir.register_lowering\n"
        "mlir.register_lowering = lambda primitive, rule, **options: register(\n"
        "    primitive, lambda context, *a, **k: rule(object(), *a, **k), **options)",
    ],
    ids=["no primitive_batchers", "another lowering context"],
)
@pytest.mark.slow
def test_a_changed_jax_runs_on_xla_and_says_why(change):
    program = f"""
import flax.linen
{change}
import jax, flax_cached_attn as fca
from flax_cached_attn.cli import command
from tests.toys import greedy, rows, toy
model, variables = toy()
def generate():
    return fca.generate(model, variables, [[1, 2]], 3)
lowered = jax.jit(generate).lower()
assert "@fca_" not in lowered.as_text()
assert rows(lowered.compile()()) == [greedy(model, variables, [1, 2], 3)]
command.main(["--info"])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "kernels: xla, because JAX" in run.stdout

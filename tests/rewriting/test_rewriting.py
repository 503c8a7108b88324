"""`accelerate` gives what the function gives, and reads weights from where they are."""

import contextlib
import re
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

import flax_cached_attn as fca
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.core.quantized import dequantized
from flax_cached_attn.kernels import lowering, native
from tests.rewriting.test_unrolling import Groups
from tests.toys import close, feed, ids, noise, random_variables, toy

HAS_KERNELS = native.status().automatic and jax.default_backend() == "cpu"
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="needs the CPU kernels")


def compare(function, weights, *args, tolerance=1e-4):
    """Checks the results, and returns the operations that the rewritten function is left with."""
    traced = jax.jit(fca.accelerate(function)).trace(weights, *args)
    actual = traced.lower().compile()(weights, *args)
    expected = jax.jit(function)(dequantized(weights), *args)
    assert jax.tree.map(lambda x: x.dtype, actual) == jax.tree.map(lambda x: x.dtype, expected)
    jax.tree.map(lambda *pair: close(*pair, tolerance), actual, expected)
    return [equation.primitive.name for equation in equations(traced.jaxpr)]


@st.composite
def einsums(draw):
    """Any einsum with a weight, in any order of axes, whether or not a kernel can serve it."""
    sizes = {"a": 2, "b": 3, "c": 16, "d": 32, "e": 9, "f": 24}
    stored = draw(st.permutations("acdf"))[: draw(st.integers(2, 4))]
    seen = draw(st.permutations(stored))
    shared = draw(st.permutations(stored))[: draw(st.integers(1, len(stored) - 1))]
    batch = shared[1:][: draw(st.integers(0, 1))]
    ours = draw(st.permutations([*shared, *"be"[: draw(st.integers(0, 2))]]))
    result = [name for name in sorted({*ours, *seen}) if name in batch or name not in shared]
    order = draw(st.sampled_from([1, -1]))
    formula = ",".join(["".join(ours), "".join(seen)][::order]) + "->" + "".join(result)

    def function(weights, x):
        view = weights["w"].transpose([stored.index(name) for name in seen])
        return jnp.einsum(formula, *[x, view][::order])

    return function, [sizes[name] for name in stored], [sizes[name] for name in ours]


@pytest.mark.slow
@settings(max_examples=20)
@given(einsums(), st.booleans())
def test_any_einsum_with_exact_or_quantised_weights(case, is_quantized):
    function, shape, input_shape = case
    weights = {"w": noise(*shape) / 8}
    compare(
        function, fca.quantize(weights, "int8") if is_quantized else weights, noise(*input_shape)
    )


@jax.custom_vjp
def with_own_gradient(x, w):
    return x @ w


with_own_gradient.defvjp(lambda x, w: (x @ w, w), lambda w, g: (7 * g @ w.T, None))

# Each takes weights of [3, 64, 64] and rows of 64.
USES = {
    "a layer": lambda w, x: x @ w[1],
    "a traced layer": lambda w, x: x @ w[jnp.argmax(x[0]) % 3].T,
    "on the left": lambda w, x: w[2] @ x.T,
    "reshaped": lambda w, x: jnp.einsum("bd,hkd->bhk", x, w.reshape(12, 16, 64)),
    "a matrix for each head": lambda w, x: jnp.einsum("bd,hdk->bhk", x, w),
    "experts": lambda w, x: jnp.einsum("ebd,edk->ebk", jnp.stack([x, -x, 2 * x]), w),
    "jit and remat": jax.jit(jax.checkpoint(lambda w, x: x @ w[0])),
    "custom derivative": lambda w, x: with_own_gradient(x, w[0]),
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "while": lambda w, x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ w[c[0]]), (0, x)
    ),
    "scan": lambda w, x: lax.scan(lambda x, w: (x @ w, x.sum()), x, w, reverse=True),
    "scan over a later axis": lambda w, x: lax.scan(
        lambda x, w: (x @ w, None), x, w.reshape(64, 3, 64).swapaxes(0, 1)
    ),
}


@pytest.mark.parametrize("name", USES)
def test_these_uses_of_a_weight_are_recognised(name):
    weights = {"w": noise(3, 64, 64) / 8}
    for given_weights in (weights, fca.quantize(weights, "int8")):
        left = compare(lambda v, x: USES[name](v["w"], x), given_weights, noise(2, 64))
        is_reshaped_across_its_scales = given_weights is not weights and "later" in name
        assert "dot_general" not in left or is_reshaped_across_its_scales


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x @ (w + 1),
        lambda w, x: x[:, :8] @ w[8:16],
        lambda w, x: x @ w.T.reshape(64, 64, 1)[..., 0],
        lambda w, x: x @ w.astype(jnp.bfloat16).astype(jnp.float16).astype(jnp.float32),
        lambda w, x: (w, w.T, w[::2], w[:, 3], lax.dynamic_slice(w, (60, -3), (9, 5))),
        lambda w, x: jax.vmap(lambda row: row @ w)(x),
        lambda w, x: w @ w.T,
    ],
)
def test_other_uses_give_what_they_gave(use):
    weights = {"w": noise(64, 64) / 8}
    compare(lambda v, x: use(v["w"], x), weights, noise(2, 64))
    compare(
        lambda v, x: use(v["w"], x), fca.quantize(weights, "int8"), noise(2, 64), tolerance=0.01
    )


@pytest.mark.parametrize(
    ("mode", "dtype"), [("fill", np.int32), ("fill", np.uint8), ("clip", np.int32)]
)
def test_lookups_treat_ids_outside_the_table_as_before(mode, dtype):
    def lookup(weights, ids):
        def one(_, table):
            return None, jnp.take(
                table, ids, axis=0, mode=mode, fill_value=9 if mode == "fill" else None
            )

        return lax.scan(one, None, weights["w"])[1]

    weights, where = {"w": noise(2, 70, 32)}, np.array([[0, 69, 70], [-1, -71, 200]]).astype(dtype)
    compare(lookup, weights, where)
    compare(lookup, fca.quantize(weights, "int8"), where)


@pytest.mark.parametrize("start", [np.uint32(2**32 - 1), np.uint32(2**31), np.uint8(200)], ids=str)
def test_a_slice_with_a_start_far_outside_is_clamped_as_before(start):
    def slices(w, start):
        return [lax.dynamic_slice_in_dim(w, start, size) for size in (1, 2)]

    compare(slices, noise(4, 8, 8), start)


@contextlib.contextmanager
def flag_set(name):
    if name not in jax.config.values:
        pytest.skip(f"this JAX has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"])
def test_jaxs_flags_keep_the_fast_path(flag):
    with flag_set(flag):
        product = jax.custom_jvp(with_own_gradient)
        product.defjvp(lambda primals, tangents: jax.jvp(jnp.matmul, primals, tangents))

        def model(w, x):
            return lax.scan(jax.checkpoint(lambda x, w: (product(x, w), None)), x, w)[0]

        arguments = noise(3, 16, 16) / 4, noise(2, 16)
        lowered = jax.jit(fca.accelerate(model)).lower(*arguments)
        assert "dot_general" not in lowered.as_text() or not HAS_KERNELS
        result = lowered.compile()(*arguments)
        gradient = jax.jit(jax.grad(lambda *a: fca.accelerate(model)(*a).sum()))(*arguments)

    def by_hand(w, x):
        return x @ w[0] @ w[1] @ w[2]

    close(result, by_hand(*arguments), 1e-4)
    close(gradient, jax.grad(lambda *a: by_hand(*a).sum())(*arguments), 1e-4)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_model_that_prints_keeps_the_fast_path_and_prints_as_often(ordered, capsys):
    def layer(x, w):
        jax.debug.print("layer", ordered=ordered)
        return x @ w, None

    left = compare(lambda w, x: lax.scan(layer, x, w)[0], noise(3, 16, 16) / 4, noise(2, 16))
    jax.effects_barrier()
    assert "dot_general" not in left and capsys.readouterr().out == "layer\n" * 6


def test_other_side_effects_turn_the_fast_path_off_with_a_warning():
    with pytest.warns(UserWarning, match="without the fast path"):
        compare(lambda w, x: io_callback(np.negative, x, x) @ w, noise(16, 16), noise(2, 16))


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("computed", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_weights_are_rounded_as_the_models_types_ask(stored, computed):
    """Rows of the identity show each weight exactly."""
    weights = noise(16, 40).astype(stored)

    def function(weights, x):
        return jnp.dot(x, weights.astype(computed), preferred_element_type=jnp.float32)

    actual = jax.jit(fca.accelerate(function))(weights, jnp.eye(16, dtype=computed))
    np.testing.assert_array_equal(actual, weights.astype(computed).astype(np.float32))


def test_a_users_function_with_the_name_of_a_marker_keeps_its_meaning():
    @jax.jit
    def fca_dequantize(a, b, c):
        return a + b + c

    compare(lambda w, x: x @ fca_dequantize(w, w, w), noise(16, 16), noise(2, 16))


def test_derivatives_are_the_originals_even_where_a_rule_of_its_own_is_inlined():
    def loss(weights, x):
        return jnp.sin(with_own_gradient(x @ weights, weights)).sum()

    arguments = noise(16, 16) / 4, noise(2, 16)
    for wrt in (1, (0, 1)):
        actual, expected = (jax.grad(f, wrt)(*arguments) for f in (fca.accelerate(loss), loss))
        jax.tree.map(close, actual, expected)


class Layers(nn.Module):
    backend: str = "auto"

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(13, 16, dtype=jnp.float32, param_dtype=jnp.bfloat16)
        x = nn.DenseGeneral((2, 8))(embed(tokens))
        x = fca.CachedAttention(decode=True, backend=self.backend)(x, x, x)
        x = nn.Einsum((2, 8, 16), "bthk,hkd->btd")(x)
        return embed.attend(nn.remat(nn.Dense)(16)(x) @ self.param("w", nn.zeros, (16, 16)))


@needs_kernels
def test_generation_uses_the_kernels_for_every_flax_layer_unless_the_backend_is_xla():
    variables = random_variables(Layers(), ids(1, 2))
    texts, tokens = {}, {}
    for backend in ("auto", "xla"):
        generate = jax.jit(lambda v, b=backend: fca.generate(Layers(b), v, ids(2, 3), 4).tokens)
        texts[backend], tokens[backend] = generate.lower(variables).as_text(), generate(variables)
    assert "dot_general" not in texts["auto"] and "@fca_run" in texts["auto"]
    assert "@fca_" not in texts["xla"]
    np.testing.assert_array_equal(tokens["auto"], tokens["xla"])


def stepper(model):
    def step(variables, cache, tokens):
        logits, state = model.apply({**variables, "cache": cache}, tokens, mutable=["cache"])
        return logits, state["cache"]

    return step


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_matmuls_for_an_h100_read_each_layer_of_a_stack(monkeypatch, rows, dtype):
    h100 = lowering.Target("cuda", gpu=types.SimpleNamespace(compute_capability="9.0"))
    monkeypatch.setattr(lowering, "_target", lambda *_: h100)

    def function(weights, x):
        def layer(_, w):
            w = w.astype(dtype)
            forms = ("rd,dab->rab", "rd,bad->rab")
            return None, [jnp.einsum(f, x, w, preferred_element_type=jnp.float32) for f in forms]

        return lax.scan(layer, None, weights)[1]

    # A CPU may skip the rounding that a dot's algorithm names, so these need none.
    weights = noise(3, 16, 2, 16).astype(dtype).astype(np.float32)
    compare(function, weights, noise(rows, 16, seed=1).astype(dtype))


@needs_kernels
def test_a_higher_precision_keeps_the_inputs_of_8_bit_weights_whole():
    weights, x = fca.quantize({"w": noise(128, 64) / 8}, "int8"), noise(3, 128, seed=1)
    x[:, 0] = 1e3
    exact = x.astype(float) @ np.asarray(weights["w"].dequantized(), float)
    quantisation = np.abs(exact - x.astype(float) @ (noise(128, 64) / 8)).max()

    def product(precision):
        with jax.default_matmul_precision(precision):
            return np.asarray(fca.accelerate(lambda w, x: x @ w["w"])(weights, x))

    close(product("highest"), exact, 1e-4)
    assert np.abs(product(None) - exact).max() < quantisation / 10


@pytest.fixture
def lowered_for(monkeypatch):
    """Runs another target's XLA code on this CPU."""

    def choose(platform):
        if platform != "this one":
            monkeypatch.setattr(lowering, "_target", lambda *_: lowering.Target(platform))

    return choose


@pytest.mark.parametrize(
    ("platform", "cache_dtype", "window"),
    [
        ("this one", None, None),
        pytest.param("this one", jnp.int8, 3, marks=pytest.mark.slow),
        pytest.param("cpu", jnp.bfloat16, None, marks=pytest.mark.slow),
        pytest.param("accelerator", None, 3, marks=pytest.mark.slow),
    ],
)
def test_a_scanned_stack_holds_what_it_held(lowered_for, platform, cache_dtype, window):
    model, variables = toy(scanned=True, windows=(window,) * 3, cache_dtype=cache_dtype, limit=None)
    ours = plain = fca.init_cache(model, variables, ids(2, 1), max_length=160)
    chunks = [(ids(2, 20), np.array([20, 7])), (ids(2, 1, seed=1), np.array([1, 0]))]
    expected = []
    for tokens, lengths in chunks:
        logits, plain = feed(model, variables, plain, tokens, lengths)
        expected.append(logits)
    lowered_for(platform)
    step = jax.jit(fca.accelerate(stepper(model)))
    tolerance = 1e-4 if cache_dtype is None else 0.02
    for (tokens, lengths), wanted in zip(chunks, expected, strict=True):
        logits, ours = step(variables, fca.with_lengths(ours, lengths), tokens)
        close(logits, wanted, tolerance)
    jax.tree.map(lambda a, b: close(a, b, 1 if a.dtype == jnp.int8 else tolerance), ours, plain)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads a CPU's programs")
@pytest.mark.parametrize(
    ("platform", "cache_dtype"), [("this one", jnp.bfloat16), ("cpu", jnp.int8)]
)
def test_a_scanned_step_copies_no_layer_of_the_cache(lowered_for, platform, cache_dtype):
    model, variables = toy(scanned=True, windows=(None,) * 3, cache_dtype=cache_dtype, limit=None)
    cache = jax.eval_shape(lambda: fca.init_cache(model, variables, ids(2, 1), max_length=2**15))
    layer = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)) // 3
    lowered_for(platform)
    step = jax.jit(fca.accelerate(stepper(model)), donate_argnums=1)
    memory = step.lower(variables, cache, ids(2, 1)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < layer / 4


@needs_kernels
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, "int8"])
def test_a_loop_over_a_scanned_model_copies_no_weights(dtype):
    def model(weights, x):
        def layer(x, w):
            return jnp.einsum("bd,dhk->bhk", x, w.astype(x.dtype)).reshape(x.shape), None

        return lax.scan(layer, x, weights["w"])[0]

    weights = {"w": noise(3, 256, 4, 64).astype(jnp.float32 if dtype == "int8" else dtype)}
    weights = fca.quantize(weights, "int8") if dtype == "int8" else weights
    loop = jax.jit(lambda w, x: lax.fori_loop(0, 5, lambda _, x: fca.accelerate(model)(w, x), x))
    memory = loop.lower(weights, noise(1, 256)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 256 / 2


@pytest.mark.slow
def test_nested_scans_update_each_layer_of_the_cache():
    model, tokens = Groups(), ids(2, 3)
    variables = random_variables(model, tokens)
    cache = fca.init_cache(model, variables, tokens, max_length=8)
    compare(
        stepper(model), variables, feed(model, variables, cache, tokens)[1], tokens, tolerance=1e-3
    )


@needs_kernels
def test_generation_keeps_a_scan_rolled_and_never_slices_its_keys():
    model, variables = toy(scanned=True, windows=(None,) * 3, limit=None)
    text = jax.jit(lambda v: fca.generate(model, v, ids(2, 3), 9)).lower(variables).as_text()
    assert "<3x2x256x2x4xf32>" in text
    assert not re.search(r"dynamic_(update_)?slice.*<3x2x256x2x4xf32>", text)

"""The layers are Flax's: fields, parameters, initial values and results."""

import dataclasses
import functools
import inspect
import warnings

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import close, noise, random_variables

NAMES = ["MultiHeadDotProductAttention", "MultiHeadAttention", "SelfAttention"]
X = noise(2, 4, 6)
CAUSAL = np.tril(np.ones((1, 1, 4, 4), bool))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def doubled(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def sharper(query, key, value, mask=None):
    return nn.dot_product_attention(3 * query, key, value, mask=mask)


def halving_einsum():
    return lambda *args: jnp.einsum(*args) / 2


FIELDS = [
    {"qkv_features": 8, "out_features": 5, "use_bias": False, "normalize_qk": True},
    {"dtype": jnp.float16, "param_dtype": jnp.float16, "force_fp32_for_softmax": True},
    {
        "kernel_init": nn.initializers.normal(0.3),
        "bias_init": nn.initializers.ones,
        "out_kernel_init": nn.initializers.uniform(),
        "out_bias_init": nn.initializers.constant(2),
        "precision": "highest",
    },
    {"dropout_rate": 0.5, "deterministic": False, "broadcast_dropout": False},
    {"attention_fn": sharper, "qkv_dot_general": doubled, "out_dot_general": doubled},
    {
        "qkv_dot_general_cls": lambda: doubled,
        "out_dot_general_cls": lambda: doubled,
        "qk_attn_weights_einsum_cls": halving_einsum,
        "attn_weights_value_einsum_cls": halving_einsum,
    },
]


def test_every_field_is_covered():
    names = {field.name for field in dataclasses.fields(nn.MultiHeadAttention)}
    assert names - set().union(*FIELDS) == {"num_heads", "decode", "parent", "name"}


@pytest.mark.parametrize("name", NAMES)
def test_signatures_begin_as_flaxs(name):
    ours, flaxs = getattr(fca, name), getattr(nn, name)
    assert ours.__name__ == name and issubclass(ours, flaxs)
    for mine, theirs in ((ours, flaxs), (ours.__call__, flaxs.__call__)):
        mine, theirs = (
            [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
            for f in (mine, theirs)
        )
        theirs = [p for p in theirs if p[0] not in ("parent", "name")]
        assert mine[: len(theirs)] == theirs


@pytest.mark.parametrize("fields", FIELDS, ids=lambda fields: next(iter(fields)))
def test_fields_give_flaxs_parameters_and_results(fields):
    rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

    @functools.partial(jax.jit, static_argnums=0)
    def run(cls):
        layer = cls(2, **fields)
        variables = layer.init(rngs, X)
        outputs = [
            layer.apply(variables, X, mask=CAUSAL, rngs=rngs),
            layer.apply(variables, X, X[:, :3], X[:, 1:], rngs=rngs),
        ]
        return variables, outputs

    (variables, outputs), (expected_variables, expected) = map(
        run, (fca.MultiHeadAttention, nn.MultiHeadAttention)
    )
    chex.assert_trees_all_equal(variables, expected_variables)
    chex.assert_trees_all_equal(outputs, expected)

    layer = fca.MultiHeadAttention(2, decode=True, max_length=4, **fields)
    cached, _ = jax.jit(lambda: layer.apply(variables, X, rngs=rngs, mutable=["cache"]))()
    assert cached.dtype == expected[0].dtype
    close(cached, expected[0], 1e-5 if cached.dtype == jnp.float32 else 1e-2)


def test_the_prompt_that_flax_refuses():
    layer = fca.SelfAttention(1, decode=True, use_bias=False)
    variables = layer.init(jax.random.key(0), jnp.ones((1, 4, 2)), deterministic=True)
    assert not any(leaf.any() for leaf in jax.tree.leaves(variables["cache"]))
    prompt = jnp.arange(4).reshape(1, 2, 2)
    output, state = layer.apply(variables, prompt, mutable=["cache"], deterministic=True)

    params = {"params": variables["params"]}
    close(output, nn.SelfAttention(1, use_bias=False).apply(params, prompt, CAUSAL[..., :2, :2]))
    assert state["cache"]["cache_index"].tolist() == [2]
    assert state["cache"]["cached_key"].any((0, 2, 3)).tolist() == [True, True, False, False]


def test_decoding_with_a_mask_over_the_capacity_equals_flaxs():
    mask = np.array([[True, False, True, True], [True, True, False, True]])[:, None, None]

    def decode(cls):
        layer = cls(2, decode=True)
        variables = random_variables(layer, X)
        state = {"cache": layer.init(jax.random.key(0), X)["cache"]}

        def step(state, x):
            return layer.apply(variables | state, x, mask=mask, mutable=["cache"])[::-1]

        state, outputs = jax.lax.scan(step, state, X.swapaxes(0, 1)[:, :, None])
        return outputs, state["cache"]["cached_key"], state["cache"]["cached_value"]

    jax.tree.map(
        close, *jax.jit(lambda: (decode(fca.MultiHeadAttention), decode(nn.MultiHeadAttention)))()
    )


def cached(cls, x=X[:, :1], *args, made_from=X, mutable=("cache",), fields=(), **kwargs):
    variables = cls(2, decode=True).init(jax.random.key(0), made_from)
    return cls(2, decode=True, **dict(fields)).apply(variables, x, *args, mutable=mutable, **kwargs)


def initialized(cls, *args, heads=2, **kwargs):
    return cls(heads).init(jax.random.key(0), *args, **kwargs)


def without_a_cache(cls):
    return cls(2, decode=True).apply(initialized(cls, X), X)


@pytest.mark.parametrize(
    ("call", "flaxs", "ours"),
    [
        (lambda c: initialized(c, X, inputs_kv=X), "DeprecationWarning", "DeprecationWarning"),
        (lambda c: initialized(c, X, X, X[..., :4]), "DeprecationWarning", None),
        (lambda c: initialized(c, X, X, inputs_kv=X), "ValueError", "ValueError"),
        (lambda c: initialized(c, X, inputs_v=X), "ValueError", "ValueError"),
        (lambda c: initialized(c, X, heads=4), "AssertionError", "ValueError"),
        (lambda c: initialized(c, X, X[:1]), "AssertionError", "ValueError"),
        (lambda c: initialized(c, X, X, X[:, :2]), "AssertionError", "ValueError"),
        (lambda c: initialized(c, X[0, 0]), "IndexError", "ValueError"),
        (lambda c: cached(c, X), "ValueError", None),
        (lambda c: cached(c, X[:, :0]), "ValueError", "ValueError"),
        (lambda c: cached(c, X[:, :1], X[:, :2]), None, "ValueError"),
        (lambda c: cached(c, made_from=X[:1]), "ValueError", "CacheError"),
        (lambda c: cached(c, fields={"dtype": jnp.float16}), "TypeError", None),
        (without_a_cache, "ScopeCollectionNotFound", "CacheError"),
        (lambda c: cached(c, mutable=False), "ModifyScopeVariableError", "CacheError"),
        (lambda c: cached(c, mask=np.ones((2, 1, 1, 3))), "TypeError", "ValueError"),
        (lambda c: cached(c, mask=np.ones((1, 4))), "AssertionError", None),
    ],
)
def test_warnings_and_errors_differ_as_the_manual_says(call, flaxs, ours):
    def outcome(cls):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                jax.eval_shape(lambda: call(cls))
            except Exception as error:
                return type(error).__name__
        return None

    assert (outcome(nn.MultiHeadAttention), outcome(fca.MultiHeadAttention)) == (flaxs, ours)


def test_sown_weights_cover_the_capacity():
    variables = random_variables(nn.MultiHeadAttention(2), X)

    def weights(layer, **kwargs):
        state = jax.jit(
            lambda: layer.apply(variables, X, sow_weights=True, mutable=True, **kwargs)
        )()[1]
        return state["intermediates"]["attention_weights"][0]

    expected = np.pad(weights(nn.MultiHeadAttention(2), mask=CAUSAL), [(0, 0)] * 3 + [(0, 2)])
    close(weights(fca.MultiHeadAttention(2, decode=True, max_length=6)), expected)


@pytest.mark.parametrize("sow", [False, True])
def test_scale_and_softcap(sow):
    def capped(query, key, value, mask):
        scores = 1.5 * jnp.tanh(0.7 * jnp.einsum("bthd,bshd->bhts", query, key) / 1.5)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores, where=mask), value)

    flaxs = nn.MultiHeadAttention(2, attention_fn=capped)
    variables = random_variables(flaxs, X)
    layer = fca.MultiHeadAttention(2, scale=0.7, logit_softcap=1.5, causal=not sow)
    output = jax.jit(
        lambda: layer.apply(variables, X, mask=CAUSAL if sow else None, sow_weights=sow)
    )()
    close(output, jax.jit(flaxs.apply)(variables, X, mask=CAUSAL))


def test_lengths_without_causality():
    layer = fca.MultiHeadAttention(2)
    variables, padded = random_variables(layer, X), X.copy()
    padded[0, 2:] = padded[1] = np.nan
    output = jax.jit(lambda: layer.apply(variables, padded, lengths=[2, 0]))()
    assert np.isfinite(output).all()
    close(output[:1, :2], jax.jit(nn.MultiHeadAttention(2).apply)(variables, X[:1, :2]))


@pytest.mark.parametrize("param_dtype", [jnp.float32, jnp.bfloat16])
def test_dense_is_flaxs(param_dtype):
    def run(cls):
        layer = cls(7, param_dtype=param_dtype, bias_init=nn.initializers.ones)
        variables = jax.jit(layer.init)(jax.random.key(0), X)
        gradient = jax.grad(lambda variables, x: jnp.sin(layer.apply(variables, x)).sum(), 1)
        functions = (layer.apply, gradient, jax.vmap(layer.apply, (None, 0)))
        return variables, [jax.jit(function)(variables, X) for function in functions]

    ours, flaxs = run(fca.Dense), run(nn.Dense)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, flaxs)
    jax.tree.map(close, ours, flaxs)
    with pytest.raises(Exception, match="shape"):
        fca.Dense(8).apply(ours[0], X)

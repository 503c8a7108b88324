"""The NNX layer against Flax's own, and under NNX's ways of handling a module."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import close, noise

X, CAUSAL = noise(2, 5, 8), np.tril(np.ones((5, 5), bool))[None, None]


def pair(ours=None, **options):
    """Our layer and Flax's, from one seed."""
    options = {"num_heads": 2, "in_features": 8, "decode": False} | options
    layer = fca.nnx.MultiHeadAttention(rngs=nnx.Rngs(0), **options, **ours or {})
    return layer, nnx.MultiHeadAttention(rngs=nnx.Rngs(0), **options)


@functools.partial(nnx.jit, static_argnames=["decode", "is_causal", "sow_weights"])
def call(layer, *inputs, **arguments):
    return layer(*inputs, **arguments)


def in_two_calls(layer, x=X):
    return np.concatenate([call(layer, x[:, :4]), call(layer, x[:, 4:])], 1)


def held(model):
    return fca.cache_lengths(nnx.state(model, nnx.Cache)).tolist()


@pytest.mark.parametrize("method", ["__init__", "__call__", "init_cache", "set_view"])
def test_it_takes_flaxs_arguments_in_their_places(method):
    ours, flax = (
        inspect.signature(getattr(module.MultiHeadAttention, method)).parameters.values()
        for module in (fca.nnx, nnx)
    )
    positional = [[p.name for p in ps if p.kind is p.POSITIONAL_OR_KEYWORD] for ps in (ours, flax)]
    assert positional[0] == positional[1]
    assert method == "__init__" or {p.name for p in flax} <= {p.name for p in ours}


@pytest.mark.parametrize(
    ("options", "inputs", "arguments"),
    [
        ({"num_kv_heads": 1, "normalize_qk": True}, [X], {"is_causal": True}),
        ({"dropout_rate": 0.5, "deterministic": False}, [X], {"mask": CAUSAL}),
        ({"in_kv_features": 3, "use_bias": False, "dtype": jnp.bfloat16}, [X, noise(2, 4, 3)], {}),
    ],
)
def test_parameters_and_results_are_flaxs(options, inputs, arguments):
    ours, flax = pair(**options)
    assert isinstance(ours, nnx.MultiHeadAttention)
    for _ in range(2):
        chex.assert_trees_all_equal(*(call(layer, *inputs, **arguments) for layer in (ours, flax)))
    states = (jax.tree.map(without_key_type, nnx.state(layer)) for layer in (ours, flax))
    chex.assert_trees_all_equal(*states)


def without_key_type(leaf):
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def test_a_prefill_that_flax_refuses_equals_its_steps():
    ours, flax = pair(decode=True)
    ours.init_cache(X.shape)
    flax.init_cache(X.shape)
    with pytest.raises(ValueError, match="shape error"):
        call(flax, X)
    close(in_two_calls(ours), np.concatenate([call(flax, X[:, [i]]) for i in range(5)], 1))
    close(ours.cached_key[...], flax.cached_key[...])
    with pytest.raises(fca.CacheOverflowError):
        ours(X[:, :1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_sown_weights_and_a_custom_attention_fn():
    def doubled(query, key, value, **keywords):
        return 2 * nnx.dot_product_attention(query, key, value, **keywords)

    ours, flax = pair({"max_length": 5}, attention_fn=doubled)
    expected = call(flax, X, is_causal=True, sow_weights=True)
    close(call(ours, X, decode=True, is_causal=True, sow_weights=True), expected)
    close(ours.attention_weights.get_value()[0], flax.attention_weights.get_value()[0])


def test_a_view_has_a_cache_of_its_own():
    ours, flax = pair()
    first = nnx.view(ours, decode=True, batch_size=2, max_length=5)
    close(in_two_calls(first), call(flax, X, is_causal=True))
    second = nnx.view(first, decode=True, batch_size=2, max_length=5)
    assert (held(first), held(second), ours.decode, ours.cached_key) == (
        [5, 5],
        [0, 0],
        False,
        None,
    )
    assert "max_length" in nnx.view_info(ours)
    with pytest.raises(TypeError, match="both `batch_size` and `max_length`"):
        nnx.view(ours, decode=True, max_length=5)


class Mixture(nnx.Module):
    """One of each layer whose `init_cache` cannot know all shapes."""

    def __init__(self):
        self.positions, self.recurrent = fca.nnx.Positions(), fca.nnx.Recurrent()
        self.own = fca.nnx.CachedAttention(causal=True, cache_dtype=jnp.bfloat16)
        self.cross = fca.nnx.CachedAttention(static_kv=True)

    def __call__(self, x):
        x += self.positions(x)[..., None] / 8
        x = self.recurrent(lambda last, x: (x, x - last), jnp.zeros((2, 8)), x)[:, :, None]
        return (self.own(x, x, x) + self.cross(x, X[:, :, None], X[:, :, None]))[:, :, 0]


@pytest.mark.parametrize("way", ["init_cache", "view"])
def test_every_layer_makes_its_cache_in_flaxs_ways(way):
    model = Mixture()
    expected = call(model, X)
    if way == "view":
        model = nnx.view(model, decode=True, batch_size=2, max_length=5)
    else:
        model.set_attributes(decode=True)
        for _, layer in nnx.iter_children(model):
            layer.init_cache(X.shape)
    nnx.update(model, fca.with_lengths(nnx.state(model, nnx.Cache), [4, 2]))
    first, second = call(model, X[:, :4]), call(model, X[[0, 1], [4, 2]][:, None])
    fca.check_cache(nnx.state(model, nnx.Cache))
    close(first[0], expected[0, :4], 2e-2)
    close(second[:, 0], expected[[0, 1], [4, 2]], 2e-2)


def test_a_new_cache_does_not_inherit_the_prefix_of_the_last():
    ours, flax = pair(decode=True)
    empty = fca.init_cache(ours, X, max_length=5)
    nnx.update(ours, empty)
    call(ours, X, prefix_lengths=3)
    nnx.update(ours, empty)
    close(call(ours, X), call(flax, X, decode=False, is_causal=True))


@pytest.mark.slow
def test_a_stack_with_sharding_metadata():
    named = {nnx.PARTITION_NAME: "layers"}
    initializer = nnx.with_partitioning(nnx.initializers.normal(), (None, "heads", None))

    @nnx.vmap(transform_metadata=named)
    def make(rngs):
        return fca.nnx.MultiHeadAttention(2, 8, causal=True, kernel_init=initializer, rngs=rngs)

    @functools.partial(nnx.jit, static_argnums=2)
    def run(stack, x, decode):
        def one_layer(x, layer):
            return x + layer(x, decode=decode)

        return nnx.scan(one_layer, out_axes=nnx.Carry, transform_metadata=named)(x, stack)

    with nnx.use_eager_sharding(False):
        stack = make(nnx.Rngs(0).split(3))
    stack.init_cache(X.shape)
    close(run(stack, X, True), run(stack, X, False))
    assert stack.query.kernel.out_sharding == ("layers", None, "heads", None)
    assert stack.cached_key.shape == (3, 2, 5, 2, 4) and held(stack) == [5, 5]


@pytest.mark.slow
def test_nnx_grad_goes_through_the_cache():
    ours, flax = pair({"max_length": 5})

    def in_chunks(layer):
        return sum(jnp.sin(layer(x, decode=True)).sum() for x in (X[:, :2], X[:, 2:]))

    expected = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X, is_causal=True)).sum()))(flax)
    jax.tree.map(close, nnx.jit(nnx.grad(in_chunks))(ours), expected)
    assert held(ours) == [5, 5]


@pytest.mark.skipif(not hasattr(nnx, "RoPE"), reason="this Flax has no nnx.RoPE")
@pytest.mark.parametrize("sizes", [(), (4, 16)])
def test_flaxs_rope_follows_the_cache(sizes):
    function = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(50.0, *sizes))
    ours, flax = pair({"max_length": 5}, attention_fn=function)
    expected = call(flax, X, is_causal=True)
    close(call(ours, X, is_causal=True), expected)
    ours.set_attributes(decode=True)
    close(in_two_calls(ours), expected)


def test_input_positions_replace_the_tokens_own():
    ours, _ = pair({"rope": fca.Rotary(), "causal": True})
    plain, _ = pair({"causal": True})
    close(call(ours, X, input_positions=np.full(5, 3)), call(plain, X))
    with pytest.raises(ValueError, match="Nothing uses `input_positions`"):
        plain(X, input_positions=np.arange(5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": None}, "No `decode` argument"),
        ({"decode": True}, "`init_cache`"),
        ({"dropout_rate": 0.1}, "No `deterministic` argument"),
        ({"dropout_rate": 0.1, "deterministic": False, "keep_rngs": False}, "needs `rngs`"),
        ({"in_features": 6}, "in_features=6"),
    ],
)
def test_what_flax_refuses_is_refused(options, message):
    ours, flax = pair(**options)
    with pytest.raises(ValueError, match=message):
        call(ours, X)
    with pytest.raises(ValueError):
        call(flax, X)

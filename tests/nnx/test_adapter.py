"""An NNX model as people write and keep it, behind the model protocol."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flax_cached_attn as fca
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.model.protocol import PassFlags, adapt
from tests.toys import VOCABULARY, compilations, greedy, ids, nnx_toy, noise, rows, toy

PROMPTS = ids(2, 4)
TRIAL = PassFlags(allocate=True, audit=True, unsized=True)


def generate(model, prompts=PROMPTS, **options):
    return fca.generate(model, prompts, 4, **options)


def cached_paths(model, **kwargs):
    """The layers to which generation gives a cache."""
    tokens = PROMPTS[:, :1]
    cache = jax.eval_shape(lambda m: m.apply({}, (tokens,), kwargs, TRIAL)[1], adapt(model, None))
    return sorted(entries(cache))


def attention(rngs, **options):
    return fca.nnx.MultiHeadAttention(2, 8, rngs=rngs, **options)


def filled(make):
    """The model that `make(rngs)` builds, with noise for weights and no initialiser to compile."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, jax.tree.map(lambda leaf: jnp.asarray(noise(*leaf.shape) / 3), state))


def test_it_generates_whatever_its_flags_and_cache_and_stays_as_it_was():
    model = nnx_toy(decode=False)
    expected = [greedy(*toy(), prompt, 4) for prompt in PROMPTS]
    out = generate(model, return_cache=True)
    assert rows(out) == expected and not nnx.state(model, nnx.Cache)
    assert model.blocks[0].attention.decode is False

    nnx.update(model, out.cache)
    before = jax.device_get(nnx.state(model))
    with compilations() as names:
        assert rows(generate(model, return_cache=True)) == expected
    assert not names
    chex.assert_trees_all_equal(nnx.state(model), before)


class Trained(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, 8, rngs=rngs)
        self.attention = attention(rngs, causal=True, decode=False, dropout_rate=0.2)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.embed.attend(self.dropout(self.norm(x + self.attention(x))))


@pytest.mark.slow
def test_sampling_between_updates_compiles_once_and_sees_current_weights():
    model = nnx.jit(Trained)(nnx.Rngs(0))
    model.train()
    optimizer = nnx.Optimizer(model, optax.sgd(0.005), wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(PROMPTS)).sum())(model))

    @nnx.jit
    def best(model):
        logits = nnx.view(model, deterministic=True, use_running_average=True)(PROMPTS)
        return jax.nn.log_softmax(logits[:, -1]).max(-1)

    found = []
    for number in range(3):
        update(model, optimizer)
        with compilations() as names:
            found.append(np.asarray(generate(model).logprobs)[:, 0])
        assert bool(names) == (number == 0)
        np.testing.assert_allclose(found[-1], best(model), atol=1e-5)
    assert np.abs(np.diff(found, axis=0)).min() > 1e-3 and not model.dropout.deterministic


def test_a_changed_attribute_is_another_program():
    model = nnx_toy()
    before = adapt(model, None).code
    assert adapt(nnx_toy(seed=1), None).code == before
    model.blocks[0].attention.scale = 1.0
    assert adapt(model, None).code != before


@pytest.mark.slow
def test_under_a_callers_transforms():
    model = nnx_toy(scanned=True, windows=(None, None))
    expected = [greedy(*toy(scanned=True, windows=(None, None)), row, 4) for row in PROMPTS]
    for jit in (nnx.jit, jax.jit):
        assert jit(lambda model: generate(model).tokens)(model).tolist() == expected


@pytest.mark.slow
def test_gradients_go_through_the_adapter():
    def cached(model):
        adapted = adapt(model, None)
        cache = adapted.import_cache(fca.init_cache(model, PROMPTS, max_length=4))
        return jnp.sin(adapted.apply(cache, (PROMPTS,), {}, PassFlags())[0]).sum()

    model = nnx_toy(decode=False)
    gradients = (nnx.jit(nnx.grad(f))(model) for f in (cached, lambda m: jnp.sin(m(PROMPTS)).sum()))
    chex.assert_trees_all_close(*gradients, atol=1e-3)


class Stacked(nnx.Module):
    """Layers with and without parameters, run by `loop(x, layers)`."""

    def __init__(self, loop, rngs):
        def make(rngs):
            return nnx.Sequential(attention(rngs, decode=False), Bare())

        self.embed, self.loop = nnx.Embed(VOCABULARY, 8, rngs=rngs), loop
        self.layers = nnx.vmap(make)(rngs.split(2))

    def __call__(self, tokens):
        return self.embed.attend(self.loop(self.embed(tokens), self.layers))


class Bare(nnx.Module):
    def __init__(self):
        self.core = fca.nnx.CachedAttention(rope=fca.Rotary())

    def __call__(self, x):
        return x + self.core(*[x[:, :, None]] * 3)[:, :, 0]


def one_layer(x, layer):
    return layer(x)


def over_split_state(x, layers, keep=True):
    graph, state = nnx.split(layers)

    def body(x, state):
        layer = nnx.merge(graph, state)
        return layer(x), nnx.state(layer)

    x, state = jax.lax.scan(body, x, state)
    if keep:
        nnx.update(layers, state)
    return x


LOOPS = {
    "lax.scan": over_split_state,
    "nnx.scan of nnx.jit": nnx.scan(nnx.jit(one_layer), out_axes=nnx.Carry),
    "nnx.scan of trees": nnx.scan(one_layer, out_axes=nnx.Carry, graph=False),
    "nnx.vmap": lambda x, layers: nnx.vmap(one_layer, in_axes=(None, 0))(x, layers).sum(0),
}


@pytest.mark.parametrize(
    "loop", [pytest.param(n, marks=[pytest.mark.slow] if "scan of" not in n else []) for n in LOOPS]
)
def test_stacks(loop):
    model = filled(functools.partial(Stacked, LOOPS[loop]))
    for max_length in (5, 4):  # An inner `nnx.jit` must not keep the first.
        cache = fca.init_cache(model, PROMPTS, max_length=max_length)
        assert {e.key.data.shape[:3] for e in entries(cache).values()} == {(2, 2, max_length)}
    adapted = adapt(model, None)

    @jax.jit
    def whole_and_last(cache):
        def feed(cache, tokens):
            return adapted.apply(cache, (tokens,), {}, PassFlags())

        whole, after = feed(cache, PROMPTS)
        return whole[:, 3:], feed(fca.rewind(after, 1), PROMPTS[:, 3:])[0]

    chex.assert_trees_all_close(*whole_and_last(adapted.import_cache(cache)), atol=1e-5)


def test_a_scan_that_drops_its_state_is_refused():
    model = filled(functools.partial(Stacked, functools.partial(over_split_state, keep=False)))
    with pytest.raises(fca.ModelContractError, match="does not get back to the model"):
        cached_paths(model)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.own, self.cross = attention(rngs), attention(rngs)
        self.kept = attention(rngs, static_kv=True)

    def __call__(self, x, encoded):
        x += self.own(x + 1, x + 1, x, decode=False)
        return x + self.cross(x, encoded) + self.kept(x, encoded)


class Translator(nnx.Module):
    def __init__(self, rngs):
        self.decode = False
        self.embed, self.encoder = nnx.Embed(VOCABULARY, 8, rngs=rngs), attention(rngs)
        self.flaxs = nnx.MultiHeadAttention(2, 8, rngs=rngs)
        self.of_source, self.of_tokens = fca.nnx.Positions(), fca.nnx.Positions()
        self.layers = nnx.vmap(Layer)(rngs.split(2))

    def __call__(self, tokens, source):
        encoded = self.flaxs(self.encoder(source + self.of_source(source)[..., None]))
        at = self.of_tokens(tokens) if self.decode else jnp.arange(tokens.shape[1])[None]
        scan = nnx.scan(
            lambda x, layer, encoded: layer(x, encoded),
            in_axes=(nnx.Carry, 0, None),
            out_axes=nnx.Carry,
        )
        return self.embed.attend(scan(self.embed(tokens) + at[..., None], self.layers, encoded))


@pytest.mark.parametrize(("decode", "source_length"), [(False, 1), (True, 3), (None, 3)])
def test_only_the_layers_on_the_tokens_get_a_cache(decode, source_length):
    model = filled(Translator)
    model.set_attributes(decode=decode)
    paths = cached_paths(model, source=noise(2, source_length, 8))
    assert paths == ["layers/kept/", "layers/own/", "of_tokens/"]


class Custom(nnx.Module):
    def __init__(self, function, rngs):
        self.embed, self.function = nnx.Embed(VOCABULARY, 8, rngs=rngs), function
        self.ours, self.flaxs = attention(rngs), nnx.MultiHeadAttention(2, 8, rngs=rngs)
        self.last = nnx.Variable(jnp.zeros((2, 1, 8)))

    def __call__(self, tokens):
        return self.embed.attend(self.function(self, self.embed(tokens)))


def shifted(model, x):
    joined, model.last[...] = jnp.concatenate([model.last[...], x], 1), x[:, -1:]
    return model.ours(x) + joined[:, :-1]


def counted(model, x):
    model.step = nnx.Cache(jnp.zeros((), jnp.int32))
    return model.ours(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.ours(m.ours(x)), "'ours'.* is called twice"),
        (lambda m, x: m.ours(jnp.concatenate([x, x], 1))[:, 1:], "sees 2 tokens"),
        (lambda m, x: m.flaxs(x), "made no cache"),
        (lambda m, x: m.flaxs(m.ours(x)), "'flaxs'.* is Flax's own"),
        (counted, "'step' is not one of"),
        pytest.param(shifted, "changes 'last'", marks=pytest.mark.slow),
    ],
)
def test_breaches_of_the_contract(function, message):
    with pytest.raises(fca.ModelContractError, match=message):
        generate(filled(functools.partial(Custom, function)))


def test_variables_after_an_nnx_model_and_a_cache_of_another():
    with pytest.raises(TypeError, match="holds its own weights"):
        adapt(nnx_toy(), {"params": {}})
    adapted = adapt(nnx_toy(), None)
    cache = adapted.import_cache(fca.init_cache(nnx_toy(windows=(None, 2)), PROMPTS, max_length=4))
    with pytest.raises(fca.CacheError, match="'blocks/1/attention'"):
        adapted.apply(cache, (PROMPTS,), {}, PassFlags())


@pytest.mark.slow
def test_variables_that_are_references():
    model = nnx.with_vars(nnx_toy(decode=False), ref=True)
    with pytest.warns(UserWarning, match="without the fast path"):
        assert rows(generate(model)) == [greedy(*toy(), prompt, 4) for prompt in PROMPTS]


class WithPositions(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.attention = nnx.Embed(VOCABULARY, 8, rngs=rngs), attention(rngs)

    def __call__(self, tokens, positions, method, inputs):
        at = positions if method == "given" else jnp.arange(tokens.shape[1])[None]
        return self.attention(self.embed(tokens) + jnp.sin(at)[..., None] + inputs)


@pytest.mark.slow
def test_assert_cache_consistent_supplies_positions_and_keeps_names_apart():
    check = functools.partial(fca.testing.assert_cache_consistent, filled(WithPositions))
    row_kwargs = {"inputs": noise(2, 1, 8)}
    check(PROMPTS[:, :2], model_kwargs={"method": "given"}, row_kwargs=row_kwargs)
    with pytest.raises(AssertionError, match="index within the call"):
        check(PROMPTS[:, :2], model_kwargs={"method": "own"}, row_kwargs=row_kwargs)
    with pytest.raises(ValueError, match="one row for each"):
        check(PROMPTS[:1], model_kwargs={"method": "given"}, row_kwargs=row_kwargs)
    with pytest.raises(ValueError, match="given twice"):
        check(PROMPTS, model_kwargs=row_kwargs, row_kwargs=row_kwargs)

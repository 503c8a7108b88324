"""On a GPU, generation updates the layers of a scanned model in place."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import flax_cached_attn as fca
from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.decoding import runner
from flax_cached_attn.rewriting.unrolling import stack_layers, unstack_layers, without_stacking
from tests.toys import VOCABULARY, Block, close, feed, ids, noise, random_variables, rows, toy


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(runner, "unrolls_scans", lambda: True)


def scanned(stack, reverse=False):
    weights, bias = noise(*stack.shape, seed=1), noise(stack.shape[-1], seed=2)

    def layer(carry, xs):
        (x, count), (held, weight) = carry, xs
        x = jnp.tanh(x * weight.sum() + held.sum() * bias)
        return (x, count + 1), (held + x.sum(), count)

    (x, _), (stack, counts) = lax.scan(layer, (bias, 0), (stack, weights), reverse=reverse)
    return (x, counts), stack


def nested(stack):
    def group(total, inner):
        (x, _), inner = scanned(inner)
        return total + x.sum(), inner

    return lax.scan(group, 0.0, stack)


@pytest.mark.parametrize(
    ("function", "is_understood"),
    [
        (scanned, True),
        (lambda stack: scanned(stack, reverse=True), True),
        (jax.jit(jax.checkpoint(scanned)), True),
        (nested, True),
        (lambda stack: scanned(stack[::-1]), False),
        (lambda stack: lax.cond(stack.sum() > 0, scanned, scanned, stack), False),
    ],
)
def test_a_function_gives_what_it_gave_with_the_stack_built(function, is_understood):
    layers = list(noise(3, 2, 4))

    def call(*layers):
        output, stack = function(stack_layers(*layers))
        return output, unstack_layers(stack)

    traced = jax.jit(lambda *layers: without_stacking(lambda: call(*layers))).trace(*layers)
    jax.tree.map(close, traced.lower().compile()(*layers), call(*layers))
    scans = [e for e in equations(traced.jaxpr) if e.primitive.name == "scan"]
    assert any(scan.params["length"] == 3 for scan in scans) != is_understood


@pytest.mark.parametrize("name", ["stack_layers", "unstack_layers", "fca_stack_layers"])
def test_a_users_function_with_the_name_of_a_marker_keeps_its_meaning(name):
    def doubled(stack):
        return 2 * stack

    doubled.__name__ = name
    layers = noise(3, 4)
    close(without_stacking(lambda: jax.jit(doubled)(stack_layers(*layers))), 2 * layers)


def test_markers_are_transformed_as_their_functions_are():
    def results(stack, unstack):
        def loss(x, y):
            return sum(jnp.sin(layer).sum() for layer in unstack(stack(x, y) ** 2))

        return jax.jit(jax.vmap(jax.grad(loss), (1, None)))(noise(4, 3), noise(4, seed=1))

    close(results(stack_layers, unstack_layers), results(lambda *x: jnp.stack(x), jnp.unstack))
    close(jax.vmap(stack_layers, (1, None))(noise(4, 3), noise(4))[:, 0], noise(4, 3).T)


class Groups(nn.Module):
    """Two groups of three layers, beside a layer that is not stacked."""

    @nn.compact
    def __call__(self, tokens):
        options = (("decode", True), ("rope", fca.Rotary()))
        stack, axes = Block, {"params": 0, "cache": 0}
        for length in (3, 2):
            stack = nn.scan(stack, axes, split_rngs={"params": True}, length=length)
        x = Block(options)(nn.Embed(VOCABULARY, 16)(tokens))[0]
        return nn.Dense(VOCABULARY)(stack(options)(x, None)[0])


@pytest.mark.slow
def test_a_nested_stack_generates_as_apply_does_and_returns_the_models_own_cache():
    model, prompt = Groups(), ids(2, 3)
    variables = random_variables(model, prompt)
    first = fca.generate(model, variables, prompt, 3, return_cache=True, max_length=16)
    second = fca.generate(model, variables, prompt, 3, cache=first.cache, return_cache=True)
    text = jnp.concatenate([prompt, first.tokens, prompt, second.tokens], axis=1)
    logits, cache = feed(
        model, variables, fca.init_cache(model, variables, text, max_length=16), text
    )
    assert rows(first) == logits[:, 2:5].argmax(-1).tolist()
    assert rows(second) == logits[:, 8:11].argmax(-1).tolist()
    jax.tree.map(lambda *leaves: close(*leaves, 1e-3), second.cache, cache)


def test_the_loop_of_a_scanned_model_holds_no_stack_of_keys():
    model, variables = toy(scanned=True, windows=(None,) * 3, limit=None)
    text = jax.jit(lambda: fca.generate(model, variables, ids(2, 3), 9)).lower().as_text()
    assert "<2x256x2x4xf32>" in text and "<3x2x256x2x4xf32>" not in text


@pytest.mark.slow
def test_drafts_beams_and_prefixes_give_what_they_give_with_the_scan(monkeypatch):
    model, variables = toy(scanned=True, windows=(5, 5))
    prompts = [[1, 2, 3, 1, 2], [4]]

    def results():
        store = fca.PrefixCache(2**20)
        options = {"prefix_cache": store, "draft": fca.PromptLookup(2)}
        fca.generate(model, variables, prompts, 3, **options)
        again = fca.generate(model, variables, prompts, 8, **options)
        assert again.reused.tolist() == [4, 0]
        return rows(again), fca.beam_search(model, variables, prompts, 12).tokens.tolist()

    unrolled = results()
    monkeypatch.setattr(runner, "unrolls_scans", lambda: False)
    assert unrolled == results()

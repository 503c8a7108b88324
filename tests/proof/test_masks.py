"""A mask that the model builds is the layer's rule and is dropped, or the request is refused."""

import functools
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.attention import masked as layers_masks
from flax_cached_attn.core.jaxprs import called, interpret
from flax_cached_attn.proof import masks
from flax_cached_attn.proof.deferred import Deferred, deferring, whole
from tests.toys import VOCABULARY, close, ids, random_variables, rows

IMAGE = 7


class Block(nn.Module):
    decode: bool
    window: int | None

    @nn.compact
    def __call__(self, x, mask):
        fields = {"decode": self.decode, "rope": fca.Rotary(), "window": self.window}
        return x + fca.MultiHeadAttention(2, **fields)(x, mask=mask), None


class Masked(nn.Module):
    kind: str
    decode: bool = True
    window: int | None = None
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens):
        steps, is_image = jnp.arange(tokens.shape[1]), tokens == IMAGE
        mask = nn.make_causal_mask(tokens) > 0
        if self.kind == "band":
            mask &= (steps[:, None] - steps[None] < 600)[None, None]
        if self.kind == "image":
            mask |= nn.make_attention_mask(is_image, is_image) > 0
        if self.kind == "padding":
            mask &= nn.make_attention_mask(tokens > 0, tokens > 0) > 0

        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        block = nn.scan(Block, in_axes=nn.broadcast, length=2, **axes) if self.scanned else Block
        x, _ = block(self.decode, self.window)(nn.Embed(VOCABULARY, 8)(tokens), mask)
        return nn.Dense(VOCABULARY)(x)


def masked(kind, **fields):
    return Masked(kind, **fields), random_variables(Masked(kind, **fields), ids(1, 2))


def assert_equals_uncached(pair, prompt, new=3, **options):
    out = fca.generate(*pair, [prompt], new, **options)
    text = np.array([prompt + rows(out)[0]])
    logits = jax.jit(pair[0].clone(decode=False).apply)(pair[1], text)[0, len(prompt) - 1 : -1]
    close(out.logprobs[0], jax.nn.log_softmax(logits)[np.arange(new), out.tokens[0]], 1e-4)


def test_a_causal_mask_is_dropped(monkeypatch):
    given, for_kernel = [], layers_masks.for_kernel
    monkeypatch.setattr(layers_masks, "for_kernel", lambda *x: given.append(x) or for_kernel(*x))
    assert_equals_uncached(masked("causal"), ids(40).tolist())
    assert {mask is None for mask, shape, *_ in given if shape[1] == 32} == {True}


@pytest.mark.parametrize("scanned", [False, True])
def test_a_band_is_served_while_it_hides_nothing_and_refused_once_it_would(scanned):
    pair = masked("band", scanned=scanned)
    for prompt, new in ((900, 1), (590, 20)):
        with pytest.raises(fca.ModelContractError, match=r"test_masks.py.* position 600.*`window`"):
            fca.generate(*pair, ids(1, prompt), new)
    with pytest.raises(fca.ModelContractError, match="position 600"):
        jax.jit(lambda x: fca.generate(*pair, x, 1))(ids(1, 900))
    with pytest.raises(AssertionError, match="position 600"):
        fca.testing.assert_cache_consistent(*pair, ids(2, 4))
    assert_equals_uncached(pair, ids(590).tolist())


@pytest.mark.slow
def test_a_band_that_is_the_layers_window_is_served():
    assert_equals_uncached(masked("band", window=600), ids(900).tolist())


def test_an_image_that_only_the_mask_knows_of_is_refused_and_served_with_block_ids():
    pair, prompt = masked("image"), [1, 2, *[IMAGE] * 16, 3, 4]
    with pytest.raises(fca.ModelContractError, match=r"position 3.*`block_ids`"):
        fca.generate(*pair, [prompt], 2)
    with pytest.raises(AssertionError, match="`block_ids`"):
        fca.testing.assert_cache_consistent(*pair, np.array([prompt]))
    no_images = {"logit_bias": {IMAGE: -np.inf}}
    assert_equals_uncached(pair, prompt, block_ids=[np.equal(prompt, IMAGE)], **no_images)


def test_a_mask_that_reads_the_tokens_is_checked_on_the_answer_too():
    pair = masked("padding")
    assert_equals_uncached(pair, [1, 2, 3], logit_bias={0: -np.inf})
    with pytest.raises(fca.ModelContractError, match="hides an earlier token"):
        fca.generate(*pair, [[1, 0, 3]], 1)
    zeros = {"logit_bias": {0: 99.0}}
    for call in (fca.generate, fca.beam_search, lambda *x, **y: list(fca.stream(*x, **y))):
        with pytest.raises(fca.ModelContractError, match="hides an earlier token"):
            call(*pair, [[1, 2, 3]], 3, **zeros)
    with pytest.raises(fca.ModelContractError, match="hides an earlier token"):
        fca.score(*pair, [[1]], [[2, 0, 3]])
    with pytest.raises(Exception, match="hides an earlier token"):
        jax.block_until_ready(jax.jit(lambda x: fca.generate(*pair, x, 2))(np.array([[1, 0, 3]])))

    engine = fca.Engine(*pair, max_rows=2, max_length=16)
    bad, good = engine.add([1], 3, **zeros), engine.add([1], 3, logit_bias={0: -np.inf})
    ends = {}
    while engine.busy:
        ends |= {update.request: update for update in engine.step()}
    assert isinstance(ends[bad].error, fca.ModelContractError)
    assert ends[good].finish_reason == fca.FinishReason.LENGTH


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("kind", ["causal", "band", "image", "padding"])
def test_the_check_of_a_long_request_never_holds_a_whole_mask(kind, scanned, monkeypatch):
    """The check is compiled and measured, but not run."""
    temporaries, time = [], 2**15

    def measure(function, *args):
        compiled = jax.jit(function).lower(*args).compile()
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
        raise fca.ModelContractError("measured")

    jit = lambda function: functools.partial(measure, function)  # noqa: E731
    monkeypatch.setattr(masks, "jax", SimpleNamespace(**vars(jax) | {"jit": jit}))
    with pytest.raises(fca.ModelContractError, match="measured"):
        fca.generate(*masked(kind, scanned=scanned), [[1] * (time - 10)], 2)
    assert max(temporaries) < time**2 // 16


MASKS = [
    lambda ids: jnp.tile(jnp.stack([ids[:, None] - ids[None], jnp.tri(7, dtype=int)]), (3, 1, 1)),
    lambda ids: jnp.tril(jnp.ones((len(ids),) * 2, bool), -1),
    lambda ids: jnp.where(jnp.eye(len(ids)), 2.0, (ids[:, None] - ids[None]).T)[None, :, :, None],
    lambda ids: jnp.stack([ids[:, None] < ids[None], ids[None] * ids[:, None] > 9], 1),
    lambda ids: (
        (ids[:, None] * ids[None]).reshape(1, len(ids), 1, -1).squeeze(0).transpose(2, 0, 1)
    ),
    lambda ids: (ids[:, None] + 2 * ids[None]).cumsum(0)[::-1] + ids[:, None],
]


@pytest.mark.parametrize("make", MASKS)
def test_a_deferred_array_has_the_elements_of_the_whole(make):
    tokens = jnp.asarray(ids(7))

    def apply(equation, inputs):
        inner = called(equation)
        is_square = equation.outvars[0].aval.shape.count(7) >= 2
        return interpret(inner, inputs, apply) if inner else deferring(equation, inputs, is_square)

    (array,) = interpret(jax.make_jaxpr(make)(tokens), [tokens], apply)
    assert isinstance(array, Deferred) == (make is not MASKS[-1])
    np.testing.assert_array_equal(whole(array), make(tokens))


def test_a_breach_is_found_in_any_band_of_a_long_mask():
    prompt = [1] * 3000 + [IMAGE] * 1096
    with pytest.raises(fca.ModelContractError, match=r"position 3001.*`block_ids`"):
        fca.generate(*masked("image"), [prompt], 1)

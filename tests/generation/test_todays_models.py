"""Generation with image blocks, shared and latent keys, chunks and recurrent state."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.cache import hybrid
from tests.toys import VOCABULARY, close, ids, random_variables, rows

IMAGE = 12
NO_IMAGES = {"logit_bias": {IMAGE: -np.inf}}
PROMPTS = [[1, IMAGE, IMAGE, 2] * 7 + [3, *[IMAGE] * 6, 4], [IMAGE] * 3 + [5], [6, 7]]


class Group(nn.Module):
    """A layer, one that shares its keys, and a latent one that attends within chunks."""

    decode: bool

    @nn.compact
    def __call__(self, x, blocks):
        def heads(n):
            return nn.DenseGeneral((n, 8))(jnp.tanh(x))

        layer = functools.partial(fca.CachedAttention, self.decode, causal=True)
        y, kv = layer(rope=fca.Rotary())(
            heads(2), heads(1), heads(1), block_ids=blocks, return_kv=True
        )
        x += y.reshape(x.shape)
        x += layer(rope=fca.Rotary())(heads(2), shared_kv=kv).reshape(x.shape)
        x += layer(value_dim=4, chunk_size=9)(heads(4), heads(1), block_ids=blocks).reshape(x.shape)
        return x, None


class Modern(nn.Module):
    decode: bool = True
    finds_blocks: bool = True

    @nn.compact
    def __call__(self, tokens):
        axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
        stack = nn.scan(Group, length=2, in_axes=nn.broadcast, **axes)(self.decode)
        x, _ = stack(
            nn.Embed(VOCABULARY, 16)(tokens), tokens == IMAGE if self.finds_blocks else None
        )
        return nn.Dense(VOCABULARY)(nn.RMSNorm()(x))


@functools.cache
def weights():
    return random_variables(Modern(), ids(1, 2))


@jax.jit
def all_logprobs(variables, text):
    return jax.nn.log_softmax(Modern(decode=False).apply(variables, text[None])[0])


def uncached(prompt, answer, variables=None):
    text = np.pad([*prompt, *answer], (0, 64 - len(prompt) - len(answer)))
    return all_logprobs(variables or weights(), text)[
        len(prompt) - 1 + np.arange(len(answer)), np.array(answer)
    ]


def arguments(finds_blocks, prompts=PROMPTS):
    blocks = {} if finds_blocks else {"block_ids": [np.equal(row, IMAGE) for row in prompts]}
    return (Modern(finds_blocks=finds_blocks), weights(), prompts), blocks


either_way = pytest.mark.parametrize("finds_blocks", [True, False])


@either_way
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"max_rows": 2}, marks=pytest.mark.slow),
        pytest.param({"draft": fca.PromptLookup(3)}, marks=pytest.mark.slow),
    ],
    ids=["plain", "engine", "draft"],
)
def test_generation_equals_an_uncached_pass(finds_blocks, options):
    given, blocks = arguments(finds_blocks)
    out = fca.generate(*given, 12, **blocks, **options, **NO_IMAGES)
    for prompt, answer, logprobs in zip(PROMPTS, rows(out), out.logprobs, strict=True):
        close(logprobs, uncached(prompt, answer), 1e-3)


@pytest.mark.slow
@either_way
def test_beams_scores_and_gradients(finds_blocks):
    given, blocks = arguments(finds_blocks)
    beams = fca.beam_search(*given, 4, num_beams=2, **blocks, **NO_IMAGES)
    answers = beams.tokens[:, 1].tolist()
    expected = np.stack([uncached(*pair) for pair in zip(PROMPTS, answers, strict=True)])
    close(beams.scores[:, 1], expected.mean(-1), 1e-3)
    close(fca.score(*given, answers, **blocks).logprobs, expected, 1e-3)

    def ours(variables):
        return fca.score(given[0], variables, PROMPTS, answers, **blocks).logprobs[0].sum()

    theirs = jax.grad(lambda variables: uncached(PROMPTS[0], answers[0], variables).sum())
    jax.tree.map(
        lambda x, y: close(x, y, 1e-2), jax.jit(jax.grad(ours))(weights()), theirs(weights())
    )


@pytest.mark.slow
@either_way
def test_a_stored_prefix_never_ends_within_or_at_the_end_of_a_block(finds_blocks):
    store, start = fca.PrefixCache(2**22), [1, IMAGE, IMAGE]
    for prompt, reused in (([*start, 2, 3], 0), ([*start, IMAGE, 3], 0), ([*start, 2, 4, 5], 4)):
        given, blocks = arguments(finds_blocks, [prompt])
        out = fca.generate(*given, 2, prefix_cache=store, **blocks, **NO_IMAGES)
        close(out.logprobs[0], uncached(prompt, rows(out)[0]), 1e-3)
        assert out.reused.tolist() == [reused]


def test_the_score_of_an_answer_that_holds_an_images_token():
    model, prompt, answer = Modern(), [1, IMAGE, IMAGE, 2], [IMAGE, 4, IMAGE, 5]
    expected = uncached(prompt, answer)
    close(fca.score(model, weights(), [prompt], [answer]).logprobs[0], expected, 1e-3)
    for prompt, answer in ([[1], [3, IMAGE, IMAGE, 4]], [[1, IMAGE], [IMAGE, 4]]):
        with pytest.raises(ValueError, match="Continuation 0 has no score"):
            fca.score(model, weights(), [prompt], [answer])


@pytest.mark.slow
def test_the_gradient_of_such_a_score():
    def ours(variables):
        return fca.score(Modern(), variables, [[1]], [[3, IMAGE, 4]]).logprobs.sum()

    theirs = jax.grad(lambda variables: uncached([1], [3, IMAGE, 4], variables).sum())
    jax.tree.map(
        lambda x, y: close(x, y, 1e-2), jax.jit(jax.grad(ours))(weights()), theirs(weights())
    )


def test_a_generated_token_cannot_be_in_a_block():
    out = fca.generate(*arguments(True)[0], 12, logit_bias={IMAGE: 99.0})
    assert rows(out) == [[IMAGE]] * 3 and (out.finish_reason == fca.FinishReason.NON_FINITE).all()
    with pytest.raises(ValueError, match="`block_ids` itself"):
        fca.generate(*arguments(True)[0], 1, **arguments(False)[1])


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["lookup", "attention", "recurrent"])
def test_a_model_with_recurrent_state_takes_a_draft(draft):
    model, source = hybrid.Hybrid(window=5), hybrid.sources(0, 1)
    prompts, options = [[1, 2, 1, 2, 1], [3]], {"row_kwargs": {"source": source}}
    similar = jax.tree.map(lambda x: x + 0.3 * x[::-1], hybrid.VARIABLES)
    draft = {
        "lookup": fca.PromptLookup(3),
        "attention": fca.Draft(hybrid.Hybrid(recurrent=False), hybrid.VARIABLES, 3, **options),
        "recurrent": fca.Draft(hybrid.Hybrid(), similar, 3, **options),
    }[draft]
    out = fca.generate(
        model, hybrid.VARIABLES, prompts, [40, 33], draft=draft, return_cache=True, **options
    )
    assert 0 < out.accepted.sum() < out.drafted.sum()
    assert fca.cache_lengths(out.cache).tolist() == [45, 34]
    more = fca.generate(model, hybrid.VARIABLES, [[4], [4]], 1, cache=out.cache, **options)
    for row, (prompt, answer) in enumerate(zip(prompts, rows(out), strict=True)):
        logits = hybrid.oracle(model, prompt + answer, source[row])
        assert answer == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
        close(
            more.logprobs[row],
            hybrid.logprobs(model, [*prompt, *answer, 4], rows(more)[row], source[row]),
            1e-3,
        )

"""A request whose meaning generation cannot know is refused, and its plain form is served."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, greedy, ids, random_variables, rows, toy

PAD = VOCABULARY - 1


@pytest.mark.parametrize("form", [np.array, list])
@pytest.mark.parametrize(
    "prompts", [[[5, 6, PAD], [1, 2, 3]], [[PAD, 5, 6], [1, 2, 3]], [[PAD, PAD, 5]], [[5, PAD]]]
)
def test_prompts_that_look_padded_with_the_pad_id(prompts, form):
    for function in (fca.generate, fca.beam_search):
        with pytest.raises(ValueError, match="Prompt 0 begins or ends with the `pad_id`"):
            function(*toy(), form(prompts), 2, pad_id=PAD)
    out = fca.generate(*toy(), form(prompts), 2, pad_id=PAD, prompt_lengths=len(prompts[0]))
    assert rows(out) == [greedy(*toy(), prompt, 2) for prompt in prompts]


@pytest.mark.parametrize(
    ("prompts", "pad_id"),
    [([[PAD, 5], [PAD, 6]], PAD), ([[PAD]], PAD), ([[5, PAD], [1]], PAD), ([[5, 0]], None)],
    ids=["a BOS", "a start token", "lists of two lengths", "no pad_id"],
)
def test_prompts_that_only_hold_the_pad_id(prompts, pad_id):
    out = fca.generate(*toy(), prompts, 2, pad_id=pad_id)
    assert rows(out) == [greedy(*toy(), prompt, 2) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "neutral"), [("repetition_penalty", 1), ("no_repeat_ngram_size", 0)]
)
def test_an_option_that_reads_the_ids_that_a_cache_lacks(name, neutral):
    first = fca.generate(*toy(), [[1, 2]], 2, return_cache=True)

    def go_on(cache, value=2):
        return fca.generate(*toy(), [[3]], 2, cache=cache, **{name: value})

    for call in (go_on, jax.jit(go_on)):
        with pytest.raises(ValueError, match=f"`{name}` needs every earlier token"):
            call(first.cache)
    assert rows(go_on(first.cache, neutral)) == [greedy(*toy(), [1, 2, *rows(first)[0], 3], 2)]
    assert rows(go_on(fca.reset(first.cache, np.array([True])))) == rows(go_on(None))


class Adds(nn.Module):
    """Adds its keyword arguments, one number for each token, to the embeddings."""

    decode: bool = True

    @nn.compact
    def __call__(self, tokens, **extras):
        x = nn.Embed(VOCABULARY, 8)(tokens) + sum(extra[..., None] for extra in extras.values())
        x += fca.MultiHeadAttention(2, decode=self.decode, causal=True)(x)
        return nn.Dense(VOCABULARY)(x)


@pytest.mark.parametrize(
    ("name", "values", "remedy"),
    [
        ("position_ids", [0, 0, 1], "the name `positions`"),
        ("pos", [0, 0, 0], "the name `positions`"),
        ("steps", [4.0, 5.0, 6.0], "the name `positions`"),
        ("mask", [0, 1, 1], "generation's own `attention_mask`"),
        ("attention_mask", [1, 0, 1], "generation's own `attention_mask`"),
        ("is_real", [True] * 3, "generation's own `attention_mask`"),
    ],
)
def test_prompt_kwargs_that_do_not_go_on_with_zeros(name, values, remedy):
    extras = {"prompt_kwargs": {name: np.array([values])}}
    given = Adds(), random_variables(Adds(), ids(1, 3), **extras["prompt_kwargs"]), ids(1, 3)
    with pytest.raises(fca.ModelContractError, match=f"'{name}'.*{remedy}"):
        fca.generate(*given, 2, **extras)
    with pytest.raises(fca.ModelContractError, match=f"'{name}'.*{remedy}"):
        fca.score(*given, [[1, 2]], **extras)
    assert fca.generate(*given, 1, **extras).lengths.tolist() == [1]  # No new token is fed.


def test_a_prompt_that_is_only_an_image_is_served():
    def method(model, tokens, patches, is_patch, patch_index):
        return model(tokens, image=is_patch * (patches.sum(-1) + patch_index))

    model, prompt, counted = Adds(), ids(1, 3), np.arange(3)[None]
    variables = random_variables(model, prompt, image=counted)
    image = {"patches": np.ones((1, 3, 2)), "is_patch": counted >= 0, "patch_index": counted}
    out = fca.generate(model, variables, prompt, 2, method=method, prompt_kwargs=image)
    text, added = np.hstack([prompt, out.tokens]), jnp.array([[2, 3, 4, 0, 0]])
    logits = Adds(decode=False).apply(variables, text, image=added)
    close(out.logprobs, jax.nn.log_softmax(logits[:, 2:-1]).max(-1), 1e-4)


def test_positions_under_another_name_are_served_through_a_method():
    model, prompt, positions = Adds(), ids(1, 3), np.array([[4, 5, 6]])
    variables = random_variables(model, prompt, position_ids=positions)
    method = lambda m, tokens, positions: m(tokens, position_ids=positions)  # noqa: E731
    out = fca.generate(
        model, variables, prompt, 3, method=method, prompt_kwargs={"positions": positions}
    )
    text = np.hstack([prompt, out.tokens])
    logits = Adds(decode=False).apply(variables, text, position_ids=jnp.arange(4, 10)[None])
    close(out.logprobs, jax.nn.log_softmax(logits[:, 2:-1]).max(-1), 1e-4)

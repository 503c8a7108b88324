"""A block that is written for one sequence, and mapped over the rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids, random_variables

PROMPTS = [ids(length, seed=length).tolist() for length in (5, 40, 9)]
slow = pytest.mark.slow


class Block(nn.Module):
    decode: bool
    kind: str

    @nn.compact
    def __call__(self, x):
        places = jnp.arange(len(x))
        mask = nn.make_causal_mask(places) if "mask" in self.kind else None
        if self.kind == "a band for a mask":
            mask = nn.combine_masks(mask, (places[:, None] - places[None] < 3)[None])
        if self.kind == "arange":
            x += places[:, None]
        fields = {"window": 4, "rope": fca.Rotary()} if self.kind == "a window" else {}
        return x + fca.SelfAttention(2, decode=self.decode, causal=True, **fields)(x, mask=mask)


class Layer(nn.Module):
    decode: bool
    kind: str

    @nn.compact
    def __call__(self, x, _):
        axes, rngs = {"params": None, "cache": 0}, {"params": False}
        block = nn.vmap(Block, variable_axes=axes, split_rngs=rngs)(self.decode, self.kind)
        return (block(x[::-1])[::-1] if self.kind == "reversed rows" else block(x)), None


class Model(nn.Module):
    decode: bool
    kind: str

    @nn.compact
    def __call__(self, tokens):
        axes, rngs = {"params": 0, "cache": 0}, {"params": True}
        stack = nn.scan(Layer, variable_axes=axes, split_rngs=rngs, length=2)
        x, _ = stack(self.decode, self.kind)(nn.Embed(VOCABULARY, 8)(tokens), None)
        return nn.Dense(VOCABULARY)(x)


def made(kind):
    return Model(True, kind), random_variables(Model(False, kind), ids(2, 4))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("a causal mask", {}),
        pytest.param("a window", {}, marks=slow),
        pytest.param("plain", {"max_rows": 2}, marks=slow),
        pytest.param("plain", {"draft": fca.PromptLookup()}, marks=slow),
        pytest.param("plain", {"prefix_cache": fca.PrefixCache(2**20)}, marks=slow),
    ],
)
def test_it_gives_what_an_uncached_pass_does(kind, options):
    model, variables = made(kind)
    out = fca.generate(model, variables, PROMPTS, 4, **options)
    for prompt, tokens, logprobs in zip(PROMPTS, np.asarray(out.tokens), out.logprobs, strict=True):
        logits = Model(False, kind).apply(variables, np.array([[*prompt, *tokens]]))[0]
        close(logprobs, jax.nn.log_softmax(logits[len(prompt) - 1 : -1]).max(-1), 1e-4)
    close(fca.score(model, variables, PROMPTS, out.tokens).logprobs, out.logprobs, 1e-4)


@pytest.mark.parametrize("kind", ["arange", "reversed rows", "a band for a mask"])
def test_the_proof_sees_inside_it(kind):
    with pytest.raises(fca.ModelContractError, match=r"test_mapped_rows.py:\d+"):
        fca.generate(*made(kind), PROMPTS, 4)


def test_a_cache_is_not_handed_out():
    with pytest.raises(fca.ModelContractError, match="no batch axis"):
        fca.generate(*made("plain"), PROMPTS, 4, return_cache=True)
    with pytest.raises(fca.ModelContractError, match="one row of cache for each row"):
        fca.prefill(*made("plain"), PROMPTS, max_length=64)

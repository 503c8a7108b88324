"""A model that takes `logits_at` must return the logits of those tokens."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import flax_cached_attn as fca
from flax_cached_attn.proof import numbers
from tests.toys import VOCABULARY, close, ids


def taken(x, at):
    return jnp.take_along_axis(x, at[:, None, None], axis=1)


def by_a_mask(x, at):
    return jnp.where(jnp.arange(x.shape[1])[None, :, None] == at[:, None, None], x, 0).sum(1)[
        :, None
    ]


SOUND = {
    "a gather": lambda x, at, last, head: head(taken(last(x), at)),
    "an index": lambda x, at, last, head: head(last(x))[jnp.arange(len(x)), at][:, None],
    "a mask": lambda x, at, last, head: head(by_a_mask(last(x), at)),
}
UNSOUND = {
    "the last column": lambda x, at, last, head: head(last(x)[:, -1:]),
    "the first row's": lambda x, at, last, head: head(last(x)[:, at[:1]]),
    "at most the fifth": lambda x, at, last, head: head(taken(last(x), jnp.minimum(at, 5))),
    "the first column": lambda x, at, last, head: head(last(x)[:, :1]),
    "taken for a length": lambda x, at, last, head: head(taken(last(x), at - 1)),
    "before a layer": lambda x, at, last, head: head(last(taken(x, at))),
    "another head": lambda x, at, last, head: head(jnp.tanh(taken(last(x), at))),
}


class Model(nn.Module):
    case: str

    @nn.compact
    def __call__(self, tokens, logits_at=None):
        x, head = nn.Embed(VOCABULARY, 8)(tokens), nn.Dense(VOCABULARY)
        last = fca.MultiHeadAttention(2, decode=True, rope=fca.Rotary())
        if logits_at is None:
            return head(last(x))
        return (SOUND | UNSOUND)[self.case](x, logits_at, last, head)


@pytest.fixture(scope="module")
def variables():
    return {"params": jax.jit(Model("").init)(jax.random.key(0), ids(1, 4))["params"]}


@pytest.mark.parametrize("case", UNSOUND)
def test_other_logits_are_refused_with_their_line(case, variables):
    with pytest.raises(fca.ModelContractError, match=r"`logits_at`.*test_selection.py:\d+"):
        fca.generate(Model(case), variables, ids(2, 4), 2)
    with pytest.raises(AssertionError, match="`logits_at`"):
        fca.testing.assert_cache_consistent(Model(case), variables, ids(2, 8))


@pytest.mark.parametrize("case", SOUND)
def test_any_way_to_select_them_equals_the_whole_pass(case, variables):
    prompts = ids(2, 9)
    out = fca.generate(Model(case), variables, [prompts[0], prompts[1, :5]], 1)
    cache = fca.init_cache(Model(case), variables, prompts, max_length=9)
    logits, _ = Model(case).apply(variables | {"cache": cache}, prompts, mutable=["cache"])
    close(out.logprobs[:, 0], jax.nn.log_softmax(logits[[0, 1], [8, 4]]).max(-1), 1e-4)


@pytest.mark.parametrize("case", ["a gather", "an index"])
def test_the_usual_ways_are_proved_without_running_the_model(case, variables, monkeypatch):
    monkeypatch.delattr(numbers, "tokens_agree")
    for batch in (1, 3):
        out = jax.eval_shape(
            lambda v, n=batch: fca.generate(Model(case), v, ids(n, 20), 2), variables
        )
        assert out.tokens.shape == (batch, 2)

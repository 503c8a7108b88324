"""A Python branch on the call's length must not change what a token gives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.proof import dataflow, numbers
from tests.proof import pieces
from tests.proof.test_recurrences import decaying
from tests.toys import VOCABULARY, close, ids, random_variables

FREQUENCIES = np.geomspace([1, 1], [1e-2, 1e-3], 8, axis=1, dtype="f")


def in_halves(function, x):
    return jnp.concatenate([function(half) for half in jnp.split(x, 2, 0)])


def recurrent(step):
    def function(state, x, lengths):
        if x.shape[1] > 1:
            return decaying(state, x, lengths)
        return step(state, x)

    return lambda x, w, at, time: (
        x + fca.Recurrent(True).parallel(function, 0 * w[None, :2].repeat(len(x), 0), x)
    )


SOUND = {
    "a step of its own": lambda x, w, at, time: x @ w + x if time == 1 else x @ (w + jnp.eye(8)),
    "halves, to save memory": lambda x, w, at, time: (
        in_halves(jnp.tanh, x.swapaxes(0, 1)).swapaxes(0, 1) if time > 31 else jnp.tanh(x)
    ),
    "a recurrence's step": recurrent(lambda s, x: (0.9 * s + x, 0.9 * s[:, :1] + x)),
}
UNSOUND = {
    "a step without positions": lambda x, w, at, time: (
        x + jnp.sin(at)[..., None] if time > 1 else x
    ),
    "a step with other weights": lambda x, w, at, time: x @ (w if time > 1 else w @ w),
    "a step's other output": recurrent(lambda s, x: (0.9 * s + x, s[:, :1] + x)),
    "a step's other state": recurrent(lambda s, x: (s + x, 0.9 * s[:, :1] + x)),
    "a scale when long": lambda x, w, at, time: x * 2 if time > 31 else x,
    "interpolation": lambda x, w, at, time: x + jnp.sin(at // (2 if time > 31 else 1))[..., None],
    "a step's offset": lambda x, w, at, time: x + jnp.sin(at + int(time == 1))[..., None],
    "LongRoPE": lambda x, w, at, time: x * jnp.cos(at[..., None] * FREQUENCIES[[[int(time > 31)]]]),
    "another row of a table": lambda x, w, at, time: x * w[int(time > 31)][None, None],
    "dynamic NTK": lambda x, w, at, time: x * jnp.cos(at[..., None] / max(time / 31, 1.0)),
}
OTHERS = {name: lambda x, w, at, _, f=f: f(x, w, at) for name, f in pieces.SOUND.items()}
OTHERS["past 300"] = lambda x, w, at, time: x * 2 if time > 300 else x


class Model(nn.Module):
    case: str
    limit: int | None = None

    @nn.compact
    def __call__(self, tokens):
        x, w = nn.Embed(VOCABULARY, 8)(tokens), self.param("w", nn.initializers.normal(), (8, 8))
        time, rope = tokens.shape[1], fca.Rotary()
        if self.case == "the layer's rope":
            rope = fca.Rotary(1e4 if time < 32 else 1e6)
        else:
            x = (SOUND | UNSOUND | OTHERS)[self.case](
                x, w, fca.Positions(True, self.limit)(tokens), time
            )
        return nn.Dense(VOCABULARY)(x + fca.MultiHeadAttention(2, decode=True, rope=rope)(x))


@pytest.fixture(scope="module")
def variables():
    return random_variables(Model("mlp"), ids(1, 4))


@pytest.mark.parametrize("case", [*UNSOUND, "the layer's rope"])
def test_a_branch_that_changes_a_token_is_refused_with_its_line(case, variables):
    def generate(variables):
        return fca.generate(Model(case), variables, ids(1, 4), 40)

    for call in (generate, jax.jit(generate)):
        with pytest.raises(
            fca.ModelContractError, match=r"(a call of|`Recurrent`).*test_\w+.py:\d+"
        ):
            call(variables)


def test_a_model_is_checked_up_to_its_limit(variables):
    with pytest.raises(fca.ModelContractError, match="1 row of 48 tokens"):
        fca.generate(Model("LongRoPE", limit=48), variables, ids(1, 4), 40)


def test_the_helper_for_tests_finds_it_too(variables):
    with pytest.raises(AssertionError, match="1 row of 256 tokens"):
        fca.testing.assert_cache_consistent(Model("a scale when long"), variables, ids(1, 20))


@pytest.mark.parametrize("case", SOUND)
def test_a_branch_that_computes_the_same_equals_one_pass(case, variables):
    out = fca.generate(Model(case), variables, ids(1, 4), 28)
    tokens = np.hstack([ids(1, 4), out.tokens])
    cache = fca.init_cache(Model(case), variables, tokens, max_length=32)
    logits, _ = jax.jit(lambda x: Model(case).apply(x, tokens, mutable=["cache"]))(
        variables | {"cache": cache}
    )
    close(out.logprobs, jax.nn.log_softmax(logits[:, 3:-1]).max(-1), 1e-3)


def traced(case, variables, new):
    return jax.eval_shape(lambda x: fca.generate(Model(case), x, ids(1, 4), new), variables).tokens


@pytest.mark.parametrize("most, message", [(2**27, "of 1024 tokens"), (2**12, "too long to check")])
def test_a_longer_request_is_checked_anew(most, message, variables, monkeypatch):
    monkeypatch.setattr(dataflow, "_LARGE", most)
    assert traced("past 300", variables, 200).shape == (1, 200)
    with pytest.raises(fca.ModelContractError, match=message):
        traced("past 300", variables, 400)
    assert traced("past 300", variables, 100).shape == (1, 100)


@pytest.mark.parametrize("case", ["sorted experts", "an mlp in pieces"])
def test_a_pass_that_is_too_large_to_run_is_judged_by_a_shorter_one(case, variables, monkeypatch):
    lengths, judge = [], numbers.tokens_agree
    monkeypatch.setattr(dataflow, "_LARGE", 2**14)
    monkeypatch.setattr(numbers, "tokens_agree", lambda *x: lengths.append(x[1].time) or judge(*x))
    assert traced(case, variables, 600).shape == (1, 600)
    assert 256 <= max(lengths) < 1024


class Stretched(nn.Module):
    """Each of these changes only past 300 tokens, and so only in the reference."""

    case: str

    @nn.compact
    def __call__(self, tokens):
        factor, x = max(tokens.shape[1] / 300, 1.0), nn.Embed(VOCABULARY, 8)(tokens)
        fields = {
            "rope": fca.Rotary(1e4 * factor),
            "scale": factor,
            "window": 300 * (factor > 1) or None,
        }
        layer = fca.SelfAttention(
            2, decode=True, **{k: v for k, v in fields.items() if k == self.case}
        )
        bias = (lambda distances: -distances[None] / factor) if self.case == "bias" else None
        return nn.Dense(VOCABULARY)(layer(x * (factor if self.case == "x" else 1), bias=bias))


@pytest.mark.parametrize("case", ["rope", "scale", "window", "bias", "x"])
def test_what_changes_only_past_every_chunk_is_refused_in_a_first_request(case):
    shapes = jax.eval_shape(Stretched(case).init, jax.random.key(0), ids(1, 1))

    def traced(length):
        return jax.eval_shape(lambda v: fca.generate(Stretched(case), v, ids(1, length), 2), shapes)

    for _ in range(2):
        with pytest.raises(fca.ModelContractError, match="1024 tokens"):
            traced(400)


READ = ["mlp", "norm", "sinusoids", "feature roll", "flat rows", "time first", "vmap", "remat"]


@pytest.mark.parametrize("case", [*READ, "scan over depth", "feature iota", "gathered experts"])
def test_a_model_that_can_be_read_is_not_run(case, variables, monkeypatch):
    monkeypatch.delattr(numbers, "tokens_agree")
    out = jax.eval_shape(lambda x: fca.generate(Model(case), x, ids(8, 4), 40), variables)
    assert out.tokens.shape == (8, 40)

"""The function of a `Recurrent` must give the same wherever a sequence is split."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, close, ids


def at(x, places):
    return jnp.take_along_axis(x, places[..., None], axis=1)


def convolution(history, x, lengths, ahead=0):
    joined = jnp.concatenate([history, x], 1)
    y = sum(jnp.roll(joined, -i - ahead, 1)[:, : x.shape[1]] / (3 - i) for i in range(3))
    return at(joined, lengths[:, None] + jnp.arange(2)[None]), y


def decaying(state, x, lengths, gate=0.9):
    """`state = gate * state + x`, as a chunked linear attention has it."""
    decay = jnp.cumprod(gate + 0 * x, 1)
    states = decay * (state[:, :1] + jnp.cumsum(x / decay, 1))
    return at(states, lengths[:, None] - 1).repeat(2, 1), states


def ignoring_the_padding(history, x, lengths):
    return jnp.concatenate([history, x], 1)[:, -2:], convolution(history, x, lengths)[1]


SOUND = {
    "a convolution": lambda x: convolution,
    "a decay": lambda x: decaying,
    "a sum, which zeros leave alone": lambda _: (
        lambda state, x, _: (state + x.sum(1, keepdims=True), state[:, :1] + x.cumsum(1))
    ),
    "a gate from outside": lambda x: lambda *given: decaying(*given, nn.sigmoid(x + 3)),
}
UNSOUND = {
    "padding": lambda x: ignoring_the_padding,
    "decayed padding": lambda _: lambda state, x, n: decaying(state, x, 0 * n + x.shape[1]),
    "padding in long calls": lambda _: (
        lambda state, x, n: decaying(state, x, n if x.shape[1] < 8 else 0 * n + x.shape[1])
    ),
    "padding in middling calls": lambda _: (
        lambda state, x, n: decaying(state, x, 0 * n + x.shape[1] if 1 < x.shape[1] < 99 else n)
    ),
    "no state": lambda x: lambda state, x, lengths: decaying(0 * state, x, lengths),
    "a later token": lambda x: lambda *given: convolution(*given, ahead=1),
    "an index": lambda _: lambda state, x, _: (state, x * jnp.arange(x.shape[1])[None, :, None]),
}


class Block(nn.Module):
    case: str
    decode: bool
    dtype: type

    @nn.compact
    def __call__(self, x, _):
        inner = nn.Dense(8, dtype=self.dtype)(nn.LayerNorm()(x))
        function, initial = (
            (SOUND | UNSOUND)[self.case](inner),
            jnp.zeros((len(x), 2, 8), self.dtype),
        )
        return x + fca.Recurrent(self.decode).parallel(function, initial, inner), None


class Model(nn.Module):
    case: str
    decode: bool
    layers: int = 2
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, tokens):
        axes, rngs = {"params": 0, "cache": 0}, {"params": True}
        stack = nn.scan(Block, variable_axes=axes, split_rngs=rngs, length=self.layers)
        x, _ = stack(self.case, self.decode, self.dtype)(nn.Embed(VOCABULARY, 8)(tokens), None)
        return nn.Dense(VOCABULARY)(x)


def made(case, **fields):
    variables = jax.jit(Model(case, False, **fields).init)(jax.random.key(0), ids(1, 4))
    return Model(case, True, **fields), variables


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, jnp.float32) for case in UNSOUND), ("padding", jnp.bfloat16)]
)
def test_a_function_that_a_split_would_break_is_refused_with_its_line(case, dtype):
    with pytest.raises(fca.ModelContractError, match=r"`Recurrent` at \S+test_recurrences.py:\d+"):
        fca.generate(*made(case, dtype=dtype), ids(1, 4), 2)


@pytest.mark.parametrize("case", SOUND)
def test_the_rest_equals_the_uncached_pass(case):
    (model, variables), prompts = made(case), ids(2, 9)
    out = fca.generate(model, variables, prompts, 4)
    logits = jax.jit(Model(case, False).apply)(variables, np.hstack([prompts, out.tokens]))
    close(out.logprobs, jax.nn.log_softmax(logits[:, 8:-1]).max(-1), 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_step_may_not_look_at_other_rows_or_tokens(axis):
    class Stepping(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(VOCABULARY, 8)(tokens)

            def step(state, token):
                return state + token, state + (x if axis else token).mean(axis, keepdims=not axis)

            return fca.Recurrent(True)(step, jnp.zeros((len(x), 8)), x)

    with pytest.raises(fca.ModelContractError, match="no later token and no other row"):
        fca.generate(Stepping(), Stepping().init(jax.random.key(0), ids(1, 2)), [[1], [2]], 1)


@pytest.mark.parametrize(("separator", "table"), [(0, None), (700, None), (700, jnp.bfloat16)])
@pytest.mark.parametrize("sees_the_first", [True, False])
def test_a_separator_must_work_at_the_start_of_a_call(separator, table, sees_the_first):
    def is_separator(tokens):
        if table is None:
            return tokens == separator
        return jnp.asarray((np.arange(1000) == separator).astype(table))[tokens] > 0

    def shift(last, inputs, lengths):
        x, tokens = inputs
        is_new = is_separator(tokens) & ((jnp.arange(x.shape[1])[None] > 0) | sees_the_first)
        earlier = jnp.concatenate([last, x[:, :-1]], 1)
        return at(x, lengths[:, None] - 1), jnp.where(is_new[..., None], 0, earlier)

    class Shifting(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(1000, 8)(tokens)
            x += fca.Recurrent(True).parallel(shift, jnp.zeros((len(x), 1, 8)), (x, tokens))
            return nn.Dense(1000)(x)

    refused = pytest.raises(fca.ModelContractError, match="gives to `Recurrent`")
    with contextlib.nullcontext() if sees_the_first else refused:
        fca.generate(Shifting(), Shifting().init(jax.random.key(0), ids(1, 2)), [[1]], 2)


def test_rounding_in_a_deep_model_is_no_breach():
    model, variables = made("a decay", layers=48, dtype=jnp.bfloat16)
    assert fca.generate(model, variables, ids(1, 4), 1).lengths.tolist() == [1]


def test_in_nnx_and_under_jit():
    class Convolving(nnx.Module):
        def __init__(self, function):
            self.embed, self.function = nnx.Embed(VOCABULARY, 8, rngs=nnx.Rngs(0)), function
            self.recurrent = fca.nnx.Recurrent(decode=True)

        def __call__(self, tokens):
            x, initial = self.embed(tokens), jnp.zeros((len(tokens), 2, 8))
            return self.embed.attend(self.recurrent.parallel(self.function, initial, x))

    def generate(function):
        return jax.jit(lambda x: fca.generate(Convolving(function), x, 1))(ids(1, 3))

    assert generate(convolution).lengths.tolist() == [1]
    with pytest.raises(fca.ModelContractError, match="rest are padding"):
        generate(ignoring_the_padding)


class Gated(nn.Module):
    """Griffin's recurrence, whose state fades within a few tokens unless its rates are negative."""

    keeps_padding: bool
    dtype: type

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 8, dtype=self.dtype)(tokens)
        rate = nn.softplus(self.param("rate", nn.initializers.constant(-5.0), (8,)))[None, None]
        keep = jnp.exp(-8 * rate * nn.sigmoid(nn.Dense(8, dtype=self.dtype)(x)))

        def function(state, inputs, lengths):
            def one(state, token):
                return (state := token[0] * state + token[1]), state

            last, y = jax.lax.scan(one, state, jax.tree.map(lambda x: x.swapaxes(0, 1), inputs))
            y = y.swapaxes(0, 1)
            return last if self.keeps_padding else at(y, lengths[:, None] - 1)[:, 0], y

        inputs = keep, jnp.sqrt(1 - keep**2) * x
        return fca.Recurrent(True).parallel(function, jnp.zeros((len(x), 8)), inputs)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_state_that_fades_quickly_is_held_to_the_same_bound_in_any_type(dtype):
    variables = Gated(False, dtype).init(jax.random.key(0), ids(1, 2))
    assert fca.generate(Gated(False, dtype), variables, [[3, 1, 4]], 2).lengths.tolist() == [2]
    with pytest.raises(fca.ModelContractError, match="rest are padding"):
        fca.generate(Gated(True, dtype), variables, [[3, 1, 4]], 2)


@pytest.mark.parametrize("case", ["a decay", "decayed padding"])
def test_a_recurrence_within_a_while_loop_is_checked(case):
    class Looping(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, block = nn.Embed(VOCABULARY, 8)(tokens), Block(case, True, jnp.float32, name="block")
            if not self.has_variable("cache", "block"):  # Flax cannot make variables in the loop.
                return block(x, None)[0]
            loop = lambda _, c: c[1] < 1, lambda block, c: (block(c[0], None)[0], c[1] + 1)
            return nn.while_loop(*loop, block, (x, 0), carry_variables="cache")[0]

    variables = Looping().init(jax.random.key(0), ids(1, 2))
    with pytest.raises(fca.ModelContractError) if case in UNSOUND else contextlib.nullcontext():
        assert fca.generate(Looping(), variables, [[3, 1, 4]], 2).lengths.tolist() == [2]

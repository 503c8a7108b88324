"""Models put together from pieces, of which some cannot be cached. Each exists in both APIs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import flax_cached_attn as fca
from tests.toys import VOCABULARY, noise

LONGEST = 48


def experts(x, w, capacity=None):
    """Two of them, which take their tokens sorted, as with `ragged_dot`."""
    flat = x.reshape(-1, x.shape[-1])
    chosen = (flat @ w[:, :2]).argmax(-1)
    order = jnp.argsort(chosen)
    sizes = jnp.bincount(chosen, length=2).astype(jnp.int32)
    y = jax.lax.ragged_dot(flat[order], jnp.stack([w, -w.T]), sizes)[jnp.argsort(order)]
    if capacity:
        place = jnp.take_along_axis(jax.nn.one_hot(chosen, 2).cumsum(0), chosen[:, None], 1)
        y *= place <= capacity
    return x + jnp.tanh(y).reshape(x.shape)


def gathered_experts(x, w):
    weights, chosen = jax.lax.top_k(x @ w[:, :3], 2)
    each = jnp.einsum("btf,btkfg->btkg", x, jnp.stack([w, -w, w.T])[chosen])
    return x + jnp.tanh(jnp.einsum("btk,btkg->btg", jax.nn.softmax(weights), each))


def mixture_of_depths(x, w):
    """Only the half of the call's tokens that a router rates highest go through the layer."""
    rating = x @ w[:, 0]
    least = jax.lax.top_k(rating, (x.shape[1] + 1) // 2)[0][:, -1:]
    return x + jnp.where((rating >= least)[..., None], jnp.tanh(x @ w), 0)


def steps(x):
    return jnp.arange(x.shape[1])[None, :, None]


def table(w):
    return jnp.tile(w, (LONGEST, 1))[:LONGEST] * jnp.linspace(0, 1, LONGEST)[:, None]


def convolution(x, w):
    kernel = jnp.stack([w, w.T])
    return x + jax.lax.conv_general_dilated(
        x, kernel, (1,), [(1, 0)], None, None, ("NWC", "WIO", "NWC")
    )


def recurrence(x, w):
    def step(state, token):
        return (state := jnp.tanh(state @ w + token)), state

    return jax.lax.scan(step, x[:, 0] * 0, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def numbered(x, w, at):
    """The n-th token at an even position gets the n-th row of a matrix, as an image is merged."""

    def merge(x, at):
        (places,) = jnp.nonzero(at % 2 == 0, size=2, fill_value=len(at))
        return x.at[places].set(w[:2], mode="drop")

    return jax.vmap(merge)(x, at)


def routed_by_threshold(x, w, by_sorting):
    """Of the tokens that a router rates above a threshold, only the first few are changed."""
    is_chosen = nn.sigmoid(x @ w[:, :1]) > 0.999
    rank = jnp.argsort(jnp.argsort(~is_chosen, 1), 1) if by_sorting else is_chosen.cumsum(1) - 1
    return jnp.where(is_chosen & (rank < 8), -x, x)


def with_outliers_kept(x):
    """As in LLM.int8(): a column is not rounded if any token has a large value in it."""
    return jnp.where((abs(x) > 60).any((0, 1)), x, jnp.round(x * 32) / 32)


def dispatched_by_gates(x, w):
    """Two experts with room for all. Their tokens are those whose gate is above zero."""
    flat = x.reshape(-1, len(w))
    is_chosen = nn.relu(flat @ w[:, :2]) > 0
    dispatch = jax.nn.one_hot(is_chosen.cumsum(0) * is_chosen - 1, len(flat))
    results = jnp.einsum("nec,nd,edf->ecf", dispatch, flat, jnp.stack([w, w.T]))
    return x + jnp.tanh(jnp.einsum("nec,ecf->nf", dispatch, results)).reshape(x.shape)


def predicted(x, w, classes=VOCABULARY):
    return (x @ jnp.resize(w, (len(w), classes))).argmax(-1)


def skipped_if_idle(x, w):
    is_chosen = (predicted(x, w, 3) == 0)[..., None]
    return jax.lax.cond(is_chosen.any(), lambda: jnp.where(is_chosen, -x, x), lambda: x)


def halting(x, w):
    """Each token goes round a loop until it has gathered enough confidence."""

    def of_token(x):
        def body(state):
            return jnp.tanh(state[0] @ w), state[1] + 0.3 + nn.sigmoid(state[0] @ w[:, 0])

        return jax.lax.while_loop(lambda state: state[1] < 1, body, (x, 0.0))[0]

    return x + jax.vmap(jax.vmap(of_token))(x)


def in_pieces(x, w):
    return jnp.concatenate([jnp.tanh(x[:, i : i + 16] @ w) for i in range(0, x.shape[1], 16)], 1)


# Each is a function of the features, a square matrix and the tokens' positions.
SOUND = {
    "mlp": lambda x, w, at: x + nn.gelu(x @ w),
    "norm": lambda x, w, at: nn.standardize(x),
    "positions": lambda x, w, at: x + table(w)[at],
    "sinusoids": lambda x, w, at: x + jnp.sin(at[..., None] * w[None, :1]),
    "feature roll": lambda x, w, at: jnp.roll(x, 1, -1) + jnp.cumsum(x, -1) / 9,
    "flat rows": lambda x, w, at: jnp.tanh(x.reshape(-1, len(w)) @ w).reshape(x.shape),
    "time first": lambda x, w, at: jnp.tanh(x.swapaxes(0, 1) @ w).swapaxes(0, 1),
    "vmap": lambda x, w, at: jax.vmap(jax.vmap(lambda token: jnp.tanh(w @ token)))(x),
    "map over time": lambda x, w, at: jax.lax.map(jnp.tanh, x.swapaxes(0, 1)).swapaxes(0, 1),
    "scan over depth": lambda x, w, at: jax.lax.scan(
        lambda x, w: (jnp.tanh(x @ w), None), x, jnp.stack([w, w.T])
    )[0],
    "remat": lambda x, w, at: jax.checkpoint(lambda x: jnp.tanh(x @ w))(x),
    "feature iota": lambda x, w, at: x + jnp.arange(len(w))[None, None] / len(w),
    "a short cut": lambda x, w, at: jax.lax.cond((x < 0).any(), nn.relu, lambda x: x, x),
    "indexed by token": lambda x, w, at: (
        x + x.reshape(-1, len(w))[jnp.arange(at.size), at.ravel() % len(w)].reshape(*at.shape, 1)
    ),
    "the first position plus arange": lambda x, w, at: (
        x + table(w)[at[:, :1] + jnp.arange(x.shape[1])[None]]
    ),
    "an mlp in pieces": lambda x, w, at: in_pieces(x, w),
    "a guard against NaN": lambda x, w, at: jax.lax.cond(
        jnp.isnan(x).any(), jnp.nan_to_num, lambda x: x, x
    ),
    "experts with room for all": lambda x, w, at: experts(x, w, capacity=at.size),
    "experts chosen by their gates": lambda x, w, at: dispatched_by_gates(x, w),
    "an exit for each token": lambda x, w, at: jnp.where((predicted(x, w) == 2)[..., None], x, -x),
    "an expert that is skipped if idle": lambda x, w, at: skipped_if_idle(x, w),
    "a loop for each token": lambda x, w, at: halting(x, w),
    "sorted experts": lambda x, w, at: experts(x, w),
    "gathered experts": lambda x, w, at: gathered_experts(x, w),
}
UNSOUND = {
    "table[:time]": lambda x, w, at: x + table(w)[None, : x.shape[1]],
    "a table of zeros": lambda x, w, at: x + (0 * table(w))[None, : x.shape[1]],
    "a table as long as the call": lambda x, w, at: x + jnp.sin(steps(x))[0, at],
    "arange": lambda x, w, at: x + jnp.sin(steps(x)),
    "NumPy's arange": lambda x, w, at: x + np.sin(np.arange(x.shape[1], dtype="f"))[None, :, None],
    "the first row's positions": lambda x, w, at: x + table(w)[at[:1]],
    "convolution": lambda x, w, at: convolution(x, w),
    "a tiny convolution": lambda x, w, at: convolution(x, 1e-9 * w),
    "shift": lambda x, w, at: x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    "running mean": lambda x, w, at: jnp.cumsum(x, 1) / (at[..., None] + 1),
    "pooling": lambda x, w, at: x + x.max(1, keepdims=True),
    "batch norm": lambda x, w, at: x - x.mean(0, keepdims=True),
    "recurrence": lambda x, w, at: recurrence(x, w),
    "length": lambda x, w, at: x * x.shape[1] ** -0.5,
    "a function of the length": lambda x, w, at: x * float(np.log(x.shape[1] + 1)),
    "an integer from the length": lambda x, w, at: x + jnp.minimum(at, x.shape[1] - 1)[..., None],
    "one less than the length": lambda x, w, at: x / 16 + at[..., None] / max(x.shape[1] - 1, 1),
    "frequencies from the length": lambda x, w, at: jnp.sin(
        x * np.geomspace(1, x.shape[1] + 7, len(w), dtype="f")[None, None]
    ),
    "a mixture of depths": lambda x, w, at: mixture_of_depths(x, w),
    "a branch on all tokens": lambda x, w, at: jax.lax.cond(
        x[..., 0].mean() > x[..., 1].mean(), lambda: x, lambda: -x
    ),
    "experts with room for the request": lambda x, w, at: experts(x, w, capacity=20),
    "experts with room for half": lambda x, w, at: experts(x, w, capacity=-(-at.size // 2)),
    "a count of large activations": lambda x, w, at: jnp.where((x > 1e3).sum() > 2, x / 2, x),
    "an exit once all are sure": lambda x, w, at: jnp.where(
        (nn.softmax(x @ w).max(-1) > 0.999).all(), x, -x
    ),
    "an exit once two heads agree": lambda x, w, at: jnp.where(
        (predicted(x, w, 12) == predicted(x, -w, 12)).all(), x, -x
    ),
    "an exit once all predict an id": lambda x, w, at: jnp.where(
        (predicted(x, w) == 2).all(), x, -x
    ),
    "a change after an id is predicted": lambda x, w, at: jnp.where(
        jnp.isin(predicted(x, w), jnp.array([2, 3])).cumsum(1)[..., None] > 0, x, -x
    ),
    "a threshold with a capacity": lambda x, w, at: routed_by_threshold(x, w, by_sorting=False),
    "a threshold and a sort": lambda x, w, at: routed_by_threshold(x, w, by_sorting=True),
    "outliers that are not rounded": lambda x, w, at: with_outliers_kept(x),
    "numbered by nonzero": numbered,
    "the greatest position": lambda x, w, at: jax.lax.cond(at.max() > 40, lambda: -x, lambda: x),
    "the batch size": lambda x, w, at: x / len(x) ** 0.5,
    "a row's index": lambda x, w, at: x + jnp.arange(len(x))[:, None, None],
    "a branch for middling lengths": lambda x, w, at: x / 2 if 8 <= x.shape[1] <= 32 else x,
    "a step's transposed weights": lambda x, w, at: x @ (w if x.shape[1] > 1 else w.T),
    "a step's integer offset": lambda x, w, at: (
        x + jnp.sin(at + (1 if x.shape[1] == 1 else 2))[..., None]
    ),
    "experts with a capacity": lambda x, w, at: experts(x, w, capacity=3),
}
PIECES = SOUND | UNSOUND


def logits_of(names, weights, tokens, positions, attend):
    x = weights["embedding"][tokens]
    for name, w in zip(names, weights["pieces"], strict=True):
        x = PIECES[name](x, w, positions)
    x += attend(*[x[:, :, None]] * 3)[:, :, 0]
    return x @ weights["embedding"].T


def weights_for(names, width):
    pieces = [jnp.asarray(noise(width, width, seed=i) / 3) for i in range(len(names))]
    return {"embedding": jnp.asarray(noise(VOCABULARY, width, seed=99)), "pieces": pieces}


class Linen(nn.Module):
    names: tuple
    decode: bool = True

    @nn.compact
    def __call__(self, tokens):
        positions = fca.Positions(self.decode, LONGEST)(tokens)
        attend = fca.CachedAttention(self.decode, causal=True)
        return logits_of(self.names, self.get_variable("params", "all"), tokens, positions, attend)


class NNX(nnx.Module):
    def __init__(self, names, weights):
        self.names, self.weights = names, nnx.Param(weights)
        self.attend = fca.nnx.CachedAttention(decode=True, causal=True, max_length=LONGEST)

    def __call__(self, tokens, positions):
        return logits_of(self.names, self.weights.get_value(), tokens, positions, self.attend)

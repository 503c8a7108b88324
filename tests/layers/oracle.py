"""Attention over one whole sequence, in NumPy. It shares no code with the package."""

import numpy as np


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 10_000.0 ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def in_eight_bits(x):
    step = np.abs(x).max(-1, keepdims=True) / 127
    return np.round(x / step) * step


def attention(
    query,
    key,
    value,
    *,
    causal=True,
    window=None,
    prefix=0,
    block_ids=None,
    chunk_size=None,
    value_dim=None,
    mask=True,
    rope=False,
    int8=False,
    softcap=None,
    bias=None,
    sinks=None,
):
    """Takes `[time, heads, dim]` arrays. `bias` maps a matrix of distances to one for each head."""
    query, key, value = (np.asarray(x, np.float64) for x in (query, key, value))
    at_query, at_key = np.arange(len(query)), np.arange(len(key))
    if rope:
        query, key = rotated(query, at_query), rotated(key, at_key)
    if value_dim:
        value = key
    if int8:
        key, value = in_eight_bits(key), in_eight_bits(value)
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = np.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1])
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    distances = at_query[:, None] - at_key
    if bias:
        scores = scores + bias(distances)
    seen = (distances >= 0) | (not causal) | ((at_query[:, None] < prefix) & (at_key < prefix))
    if block_ids is not None:
        runs = np.cumsum(np.diff(block_ids, prepend=-1) != 0)
        seen |= (runs[:, None] == runs) & (block_ids > 0)
    if window:
        seen &= distances < window
    if chunk_size:
        seen &= at_query[:, None] // chunk_size == at_key // chunk_size
    weights = np.exp(scores) * (seen & mask)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("hqk,khd->qhd", weights / total, value)[..., :value_dim]


def multi_head(params, x, source=None, **options):
    """The same between the projections of a drop-in layer, for `[time, features]` inputs."""

    def projected(name, pattern, x):
        kernel, bias = (np.asarray(params[name][leaf], np.float64) for leaf in ("kernel", "bias"))
        return np.einsum(pattern, x, kernel) + bias

    inputs = {"query": x, "key": x if source is None else source}
    inputs["value"] = inputs["key"]
    heads = attention(*(projected(n, "tf,fhd->thd", x) for n, x in inputs.items()), **options)
    return projected("out", "thd,hdf->tf", heads)

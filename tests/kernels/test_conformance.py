"""One suite for every backend, against attention written out in NumPy."""

import contextlib
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_cached_attn.kernels import cudnn, dispatch, pallas, xla
from flax_cached_attn.kernels.call import Call, SharedPrompts, Stored, bias_distances
from flax_cached_attn.kernels.lowering import Target
from tests.kernels import emulation
from tests.toys import close, noise


@dataclasses.dataclass(frozen=True)
class Case:
    rows: tuple  # (offset, length) of each
    time: int
    capacity: int
    heads: tuple = (4, 2)
    dims: tuple = (16, 16)
    dtype: str = "float32"
    stored: str | None = None
    window: int | None = None
    softcap: float | None = None
    masked: bool = False
    sources: tuple | None = None  # of each row; a mask hides the later keys and some earlier ones
    bias: bool = False
    sinks: bool = False
    prefix: tuple | None = None  # of each row
    blocks: int = 0  # their length; every other run of so many queries is one
    segments: int = 0  # their length, from position 0
    unstored: bool = False
    uncached: bool = False
    prompts: tuple = ()  # the length of each; the offsets of its rows include it


TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
HALF = {"dtype": "bfloat16"}
BOTH = {"bias": True, "sinks": True}
CASES = {
    "decode": Case(((0, 1), (5, 0), (299, 1), (130, 1)), 1, 300),
    "mostly empty": Case(((0, 1), (5, 0), (299, 1)), 1, 1000),
    "mostly full": Case(((0, 2), (5, 0), (998, 2)), 2, 1000, **BOTH),
    "window in a long cache": Case(((600, 1), (850, 1)), 1, 1000, window=40, softcap=3.0),
    "odd sizes": Case(((3, 5), (0, 2), (0, 0)), 5, 11, heads=(3, 3), dims=(7, 19)),
    "wide tokens": Case(((41, 2), (6, 1)), 2, 50, heads=(9, 9), dims=(64, 64)),
    "one kv head": Case(((61, 3), (2, 1)), 3, 70, heads=(5, 1), dims=(40, 72), softcap=2.0),
    "long prefill": Case(((0, 150), (1000, 131)), 150, 1131, dims=(24, 33)),
    "padded past the end": Case(((5, 2), (0, 8)), 12, 8),
    "ring decode": Case(((0, 1), (8, 1), (9, 1), (10**6, 1)), 1, 9, window=6),
    "ring chunk": Case(((0, 40), (333, 35), (150, 0)), 40, 200, window=140),
    "banded": Case(((0, 300),), 300, 300, window=5, softcap=30.0),
    "int8 decode": Case(((1200, 2), (0, 1)), 2, 1300, dims=(64, 64), stored="int8"),
    "int8 ring prefill": Case(((77, 33), (0, 9)), 33, 50, dims=(10, 10), stored="int8", window=9),
    "bfloat16 storage": Case(((40, 30), (3, 1)), 30, 70, dims=(20, 48), stored="bfloat16"),
    "half decode": Case(((0, 1), (5, 0), (127, 1), (60, 1)), 1, 128, **HALF),
    "half from empty": Case(((0, 20), (0, 3), (4, 0)), 20, 32, **HALF),
    "half banded": Case(((0, 20), (0, 7)), 20, 32, window=4, **HALF),
    "half at an offset": Case(((9, 6), (0, 2)), 6, 32, **HALF),
    "float16": Case(((9, 6), (0, 2)), 6, 32, dtype="float16", softcap=9.0),
    "half ring": Case(((50, 1), (2, 1)), 1, 8, window=5, **HALF),
    "half masked": Case(((9, 6), (0, 2)), 6, 32, masked=True, **HALF),
    "masked": Case(((140, 4), (0, 3)), 4, 200, masked=True),
    "key mask": Case(((149, 1),) * 3, 1, 150, sources=(150, 37, 0), sinks=True),
    "key mask, int8 chunk": Case(((70, 20), (0, 9)), 20, 99, stored="int8", sources=(80, 99)),
    "key mask on a ring": Case(((200, 2), (3, 1)), 2, 70, window=60, sources=(50, 70), **HALF),
    "half deep": Case(((1500, 1), (3, 1), (700, 0)), 1, 1501, (8, 2), (64, 64), **HALF),
    "half draft": Case(((600, 5), (0, 2)), 5, 640, (8, 2), (128, 128), **HALF),
    "half long ring": Case(((2**31 - 9, 3), (70, 1)), 3, 700, (7, 1), (80, 48), window=650, **HALF),
    "half prefill": Case(((0, 130), (77, 101)), 130, 200, (6, 2), (64, 64), **HALF),
    "half long chunk": Case(((301, 75), (0, 33)), 75, 380, (4, 2), (96, 32), **BOTH, **HALF),
    "half ring chunk": Case(((1000, 41), (6, 40)), 41, 191, (2, 2), (32, 64), window=150, **HALF),
    "half int8": Case(((530, 1), (9, 1)), 1, 600, (4, 1), (64, 32), stored="int8", **HALF),
    "float16 int8": Case(((30, 20),), 20, 64, dims=(32, 16), dtype="float16", stored="int8"),
    "widest heads": Case(((70, 1), (2, 1)), 1, 80, (2, 1), (256, 256)),
    "float16 storage": Case(((40, 2), (3, 1)), 2, 70, dims=(48, 96), stored="float16"),
    "bias and sinks": Case(((0, 1), (5, 0), (299, 1), (130, 1)), 1, 300, **BOTH),
    "bias on a ring": Case(((10**6, 3), (1, 2)), 3, 150, window=140, softcap=2.0, bias=True),
    "biased prefill": Case(((0, 150), (50, 131)), 150, 200, (6, 2), stored="int8", **BOTH),
    "half sinks": Case(((600, 2), (0, 1)), 2, 640, sinks=True, **HALF),
    "prefix": Case(((0, 150), (0, 140), (7, 3)), 150, 170, prefix=(140, 140, 0), bias=True),
    "short prefix": Case(((0, 6), (0, 4)), 6, 32, prefix=(4, 9), **HALF),
    "prefix past the window": Case(((0, 300), (9, 5)), 300, 309, window=5, prefix=(270, 3), **BOTH),
    "blocks": Case(((0, 150), (31, 100)), 150, 190, blocks=70, bias=True),
    "chunks on a ring": Case(((1000, 3), (69, 2)), 3, 80, window=70, segments=70, blocks=2),
    "unstored": Case(((200, 40), (0, 7), (70, 0)), 40, 200, unstored=True, blocks=30, **BOTH),
    "unstored int8 ring": Case(((99, 2), (3, 1)), 2, 9, window=9, stored="int8", unstored=True),
    "segments": Case(((0, 140), (0, 30)), 140, 140, segments=25, uncached=True, **HALF),
    "samples": Case(((200, 1), (203, 0), (230, 1)) * 5, 1, 240, prompts=(200,)),
    "beams": Case(((70, 1),) * 2 + ((9, 1),) * 2, 1, 80, (3, 3), prompts=(69, 1), **BOTH),
    "answers": Case(((130, 70), (130, 0), (5, 3), (0, 9)), 70, 200, prompts=(130, 0), **BOTH),
    "int8 drafts": Case(((99, 3), (90, 2)), 3, 110, stored="int8", softcap=2.0, prompts=(90,)),
    "half samples": Case(((66, 1),) * 8, 1, 70, (8, 2), (64, 48), prompts=(64, 30), **HALF),
    "half answers": Case(((131, 9), (131, 4)), 9, 140, (4, 2), (32, 96), prompts=(131,), **HALF),
}


def build(case, stale_value=np.nan, nudge=(0, 0)):
    """A call with NaN wherever nothing may be read, and what it must give.

    `nudge` is added to head 1's bias for distance 2, and to its sink.
    """
    (heads, kv_heads), batch = case.heads, len(case.rows)
    # Unstored tokens are made as further slots.
    slots = case.capacity + case.time * case.unstored
    dtype, stored = jnp.dtype(case.dtype), jnp.dtype(case.stored or case.dtype)
    query = noise(batch, case.time, heads, case.dims[0]).astype(dtype)
    data = [noise(batch, slots, kv_heads, d, seed=1 + i) for i, d in enumerate(case.dims)]
    scales = [None, None]
    if stored == jnp.int8:
        data = [np.clip(x * 40, -127, 127) for x in data]
        scales = [0.02 + 0.01 * np.abs(noise(*data[0].shape[:-1], seed=3 + i)) for i in range(2)]
    data = [x.astype(stored) for x in data]
    prompts = _share_prompts(case, tuple(map(Stored, data, scales)), stale_value)
    key, value = (
        x.astype(np.float64) * (1 if s is None else s[..., None])
        for x, s in zip(data, scales, strict=True)
    )
    mask = noise(batch, heads, case.time, case.capacity, seed=5) > 0 if case.masked else None
    if case.masked:
        mask[0, :, 1] = False
    if case.sources:
        mask = (np.arange(case.capacity) < np.array(case.sources)[:, None])[:, None, None]
        mask = mask & (noise(*mask.shape, seed=5) > -1)
    shown = np.broadcast_to(True if mask is None else mask, (batch, heads, case.time, slots))

    # The bias of distance d is `by_distance[:, d]`, where a negative d counts from the end.
    by_distance = noise(heads, 2 * (case.capacity + case.time), seed=6) * case.bias
    sinks = noise(heads, seed=7) if case.sinks else np.full(heads, -np.inf)
    by_distance, sinks = by_distance.astype(np.float64), sinks.astype(np.float64)
    if any(nudge):
        by_distance[1, 2] += nudge[0]
        sinks[1] += nudge[1]
    ahead, behind = np.zeros((2, batch, case.time), np.int32)

    expected = np.zeros((batch, case.time, heads, case.dims[1]))
    for b, (offset, length) in enumerate(case.rows):
        unread, stale = np.ones((2, slots), bool)
        for t in range(length):
            oldest = max(0, offset + t + 1 - case.window) if case.window else 0
            newest = offset + t
            if case.segments:
                stale[np.arange(oldest, newest) % case.capacity] = False
            if case.prefix and t < case.prefix[b]:
                newest = offset + case.prefix[b] - 1
            if case.blocks and t // case.blocks % 2 == 0:
                newest = max(newest, offset + t - t % case.blocks + case.blocks - 1)
            if case.segments:
                behind[b, t] = (offset + t) % case.segments
                oldest = max(oldest, offset + t - behind[b, t])
            ahead[b, t] = newest - offset - t
            positions = np.arange(oldest, min(newest + 1, offset + length))
            reach = positions % case.capacity
            if case.unstored:
                reach = np.where(positions < offset, reach, case.capacity + positions - offset)
            unread[reach] = False
            for h in range(heads):
                seen, read = (x[shown[b, h, t, reach]] for x in (positions, reach))
                kv = h * kv_heads // heads
                scores = 0.3 * key[b, read, kv] @ query[b, t, h].astype(np.float64)
                scores = case.softcap * np.tanh(scores / case.softcap) if case.softcap else scores
                weights = np.exp(scores + by_distance[h, offset + t - seen])
                expected[b, t, h] = (
                    weights / (weights.sum() + np.exp(sinks[h])) @ value[b, read, kv]
                )
        query[b, length:] = np.nan
        if case.sources:  # a masked key may be anything, though its value must be finite
            (scales if stored == jnp.int8 else data)[0][b, ~mask[b, 0, 0]] = np.nan
        if stored == jnp.int8:
            scales[0][b, unread] = scales[1][b, unread] = np.nan
        else:
            data[0][b, unread], data[1][b, unread & stale] = np.nan, stale_value

    offsets, lengths = np.array(case.rows, np.int32).T
    sees_ahead = bool(case.prefix or case.blocks)
    sizes = case.time, slots + (prompts.slots if prompts else 0), case.window, sees_ahead
    both = tuple(map(Stored, data, scales))
    cached = jax.tree.map(lambda x: x[:, : case.capacity], both)
    if prompts:
        offsets = offsets - prompts.lengths
        later = (np.arange(case.capacity) + prompts.lengths[:, None]) % case.capacity
        cached = jax.tree.map(lambda x: x[np.arange(batch)[:, None], later], cached)
    call = Call(
        prompts=prompts,
        query=query,
        key=cached[0],
        value=cached[1],
        unstored=jax.tree.map(lambda x: x[:, case.capacity :], both) if case.unstored else None,
        offsets=offsets,
        lengths=lengths,
        mask=mask,
        bias=np.float32(by_distance[:, np.asarray(bias_distances(*sizes))]) if case.bias else None,
        sinks=np.float32(sinks) if case.sinks else None,
        ahead=ahead if sees_ahead else None,
        behind=behind if case.segments else None,
        window=case.window,
        scale=0.3,
        softcap=case.softcap,
        uncached=case.uncached,
    )
    return call, expected


def _share_prompts(case, both, stale_value):
    """Makes the rows of each prompt start alike, in place, and gives those starts."""
    if not case.prompts:
        return None
    copies = len(case.rows) // len(case.prompts)

    def shared(array, stale):
        prompts = array[::copies, : min(max(case.prompts) + 3, case.capacity)].copy()
        for number, length in enumerate(case.prompts):
            array[number * copies : (number + 1) * copies, :length] = prompts[number, :length]
            prompts[number, length:] = stale
        return prompts.swapaxes(1, 2)

    def of(stored, stale):
        if stored.scale is None:
            return Stored(shared(stored.data, stale))
        return Stored(shared(stored.data, 99), shared(stored.scale, np.nan))

    lengths = np.repeat(np.int32(case.prompts), copies)
    return SharedPrompts(of(both[0], np.nan), of(both[1], stale_value), lengths)


def _through(backend):
    return functools.partial(dispatch.attend, backend=backend)


def _as_on_a_gpu(capability):
    gpu = types.SimpleNamespace(compute_capability=capability)
    return functools.partial(xla.attend_on_gpu, target=Target("cuda", gpu=gpu))


def _why_not(backend):
    declared = dispatch.declaration(backend)
    return lambda call: declared.why_not(call) or declared.why_not_on(Target.default())


def _serves_all(call):
    return None


# The kernel, and why it cannot serve a call.
KERNELS = {
    "auto": (_through("auto"), _serves_all),
    "reference": (_through("reference"), _serves_all),
    "xla": (_through("xla"), _serves_all),
    "xla as on an accelerator": (xla.attend_on_accelerator, _serves_all),
    "xla as on a GPU": (_as_on_a_gpu("9.0"), _serves_all),
    "xla as on a GPU without bfloat16": (_as_on_a_gpu("7.5"), _serves_all),
    "cuda": (_through("cuda"), _why_not("cuda")),
    "emulated CUDA": (emulation.attend, emulation.why_not),
    "native": (_through("native"), _why_not("native")),
    "cudnn": (_through("cudnn"), _why_not("cudnn")),
    "xla given the arguments for cu-dnn": (
        functools.partial(cudnn.attend, implementation="xla"),
        cudnn.BACKEND.why_not,
    ),
    "pallas": (_through("pallas"), _why_not("pallas")),
}
SLOW = [name for name in KERNELS if name not in ("auto", *dispatch.BACKENDS)] + ["pallas"]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "kernel", [pytest.param(k, marks=pytest.mark.slow if k in SLOW else ()) for k in KERNELS]
)
def test_backend(kernel, name):
    # XLA's one pass relies on the cache to store only finite values; no other kernel does.
    in_one_pass = kernel in ("auto", "xla") or "as on a GPU" in kernel
    in_one_pass |= "xla" in kernel and bool(CASES[name].prompts)
    call, expected = build(CASES[name], 6e4 if in_one_pass else np.nan)
    attend, why_not = KERNELS[kernel]
    if reason := why_not(call):
        if kernel in dispatch.BACKENDS:
            with pytest.raises(ValueError, match="cannot serve this call"):
                attend(call)
        pytest.skip(reason)
    interpreted = kernel == "pallas" and jax.default_backend() != "tpu"
    with pallas.pltpu.force_tpu_interpret_mode() if interpreted else contextlib.nullcontext():
        output = attend(call) if "emulated" in kernel else jax.jit(attend)(call)
    assert output.dtype == call.query.dtype
    close(output, expected, TOLERANCES[str(output.dtype)])


def test_no_control_flow_in_an_accelerators_decode_step():
    call, _ = build(CASES["decode"])
    traced = jax.jit(_through("auto")).trace(call)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text
    assert "stablehlo.while" not in text and "custom_call" not in text

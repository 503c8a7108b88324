import os
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import flax_cached_attn as fca
from tests.toys import close, feed, noise

FIXTURE = Path(__file__).parent.parent / "data/cache_v1.safetensors"
X = (np.arange(2 * 9 * 2 * 4, dtype=np.float32) % 7 - 3).reshape(2, 9, 2, 4) / 4
LAYERS = {
    "line": fca.CachedAttention(decode=True, max_length=9, cache_dtype="bfloat16"),
    "ring/%": fca.CachedAttention(decode=True, window=3, rewind_slack=1, cache_dtype="int8"),
}


def fed(layer, x, cache=None, **kwargs):
    variables = {} if cache is None else {"cache": cache}
    run = jax.jit(lambda: layer.apply(variables, x, x, x, mode="prefill", mutable=True, **kwargs))
    output, state = run()
    return output, state["cache"]


def version_1_content():
    """What the fixture was saved from. The file itself must never be made again."""
    cache = {name: fed(layer, X, lengths=[6, 6])[1] for name, layer in LAYERS.items()}
    counter = fca.Positions(True, 50).apply({}, X[:, :6, 0], mode="prefill", mutable=True)
    return cache | {"counter": counter[1]["cache"]}


def test_a_version_1_file_continues():
    cache = fca.load_cache(FIXTURE)
    fca.check_cache(cache)
    for name, layer in LAYERS.items():
        close(fed(layer, X[:, 6:], cache[name])[0], fed(layer, X)[0][:, 6:])
    positions, _ = feed(fca.Positions(True, 50), {}, cache["counter"], noise(2, 1, 1))
    assert positions.tolist() == [[6], [6]]


def test_a_round_trip_is_exact_and_is_safetensors(tmp_path):
    cache, path = version_1_content(), tmp_path / "ma mémoire.safetensors"
    fca.save_cache(path, cache)
    chex.assert_trees_all_equal(fca.load_cache(path), cache, strict=True)
    tensors = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(tensors["line/cached_key"], cache["line"]["cached_key"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "too long"),
        (lambda data: data[:-1] + b"\x55", "checksum"),
        (lambda data: data.replace(b'"version": "1"', b'"version": "2"'), "version 2"),
        (lambda data: data.replace(b'"shape"', b'"shapy"'), "header is damaged"),
        (lambda data: data.replace(b"line/cache_fault", b"line/cache_faulx"), "lost its leaf"),
        (lambda data: b"some other kind of file", "not a safetensors file"),
        (lambda data: safetensors.numpy.save({"weight": X}), "not one that `save_cache` wrote"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, change, cause):
    (path := tmp_path / "bad.cache").write_bytes(change(FIXTURE.read_bytes()))
    with pytest.raises(fca.CacheError, match=f"bad.cache.*{cause}"):
        fca.load_cache(path)


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "cache").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fca.save_cache(path, fca.load_cache(FIXTURE))
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_killed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "cache").write_bytes(b"old")
    program = """
import os, signal, sys, flax_cached_attn as fca
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
fca.save_cache(sys.argv[1], fca.load_cache(sys.argv[2]))
"""
    run = subprocess.run([sys.executable, "-c", program, path, FIXTURE], check=False)
    assert run.returncode == -signal.SIGKILL and path.read_bytes() == b"old"

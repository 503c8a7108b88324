import json
import os
import signal
import subprocess
import sys
import zlib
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
        (lambda data: data + b"\n", "damaged"),
        (lambda data: data[:-1] + b"\x55", "checksum"),
        (lambda data: data.replace(b'"version": "1"', b'"version": "3"'), "version 3"),
        (lambda data: data.replace(b'"shape"', b'"shapy"'), "damaged"),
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


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "cache").write_bytes(b"old")
    program = """
import os, signal, sys, flax_cached_attn as fca
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
fca.save_cache(sys.argv[1], fca.load_cache(sys.argv[2]))
"""
    run = subprocess.run([sys.executable, "-c", program, path, FIXTURE], check=False)
    assert run.returncode == -signal.SIGKILL and path.read_bytes() == b"old"


def test_a_save_keeps_a_link_and_the_permissions(tmp_path):
    (target := tmp_path / "target").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    fca.save_cache(link, cache := fca.load_cache(FIXTURE))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert content(fca.load_cache(target)) == content(cache)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"])
def test_the_file_is_as_the_manual_describes_it(tmp_path, dtype):
    cache = {"a/b": fed(fca.CachedAttention(decode=True, max_length=9, cache_dtype=dtype), X)[1]}
    # A NumPy leaf need not lie in memory in the order of its axes.
    cache["a/b"]["cached_key"] = np.asfortranarray(cache["a/b"]["cached_key"])
    fca.save_cache(path := tmp_path / "cache", cache)
    assert content(fca.load_cache(path)) == content(cache)

    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    metadata = (header := json.loads(data[8:end])).pop("__metadata__")
    described = [[name, header[name]["dtype"], header[name]["shape"]] for name in sorted(header)]
    assert "a%2Fb/cached_key" in header
    assert metadata == {
        "format": "flax_cached_attn.cache",
        "version": "1",
        "crc32": str(zlib.crc32(data[end:])),
        "header_crc32": str(zlib.crc32(json.dumps(described).replace(" ", "").encode())),
    }


def content(cache):
    leaves = jax.tree.leaves_with_path(cache)
    return [(path, x.dtype, x.shape, np.asarray(x).tobytes()) for path, x in leaves]


def count_refusals(files, path, cache):
    """Each file must give a `CacheError` or this very cache."""
    expected, refused = content(cache), 0
    for data in files:
        path.write_bytes(data)
        try:
            assert content(fca.load_cache(path)) == expected, data
        except fca.CacheError:
            refused += 1
    return refused


@pytest.fixture
def saved(tmp_path):
    """A file's path, its cache, its bytes, and where its header ends."""
    cache, path = {"ring": fca.load_cache(FIXTURE)["ring/%"]}, tmp_path / "cache"
    fca.save_cache(path, cache)
    data = path.read_bytes()
    return path, cache, data, 8 + int.from_bytes(data[:8], "little")


def test_every_flipped_bit_of_a_header_is_noticed_or_harmless(saved):
    path, cache, data, end = saved
    flips = (
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(end)
        for bit in range(8)
    )
    assert count_refusals(flips, path, cache) > 7 * end


def test_wrong_offsets_are_noticed_in_a_file_of_the_first_release(tmp_path):
    data = FIXTURE.read_bytes()
    (path := tmp_path / "cache").write_bytes(data.replace(b"[0, ", b"[1, ", 1))
    with pytest.raises(fca.CacheError, match="damaged"):
        fca.load_cache(path)


def test_fuzzed_files_give_an_error_of_ours_or_the_right_content(saved):
    path, cache, data, end = saved
    random = np.random.default_rng(0)
    odd = [None, True, -1, 0, 1.5, 2**70, float("inf"), "", "F64", "a/b", [], {}, [[1]], [-1, -1]]
    odd += [[2**40, 2**40], [0, 2**63], [0.0, 8.0], {"shape": []}, "9" * 5000]

    def with_header(text):
        return len(text).to_bytes(8, "little") + text + data[end:]

    def changed_bytes():
        first, size = random.integers(len(data)), random.integers(9)
        return data[:first] + random.bytes(random.choice([0, size])) + data[first + size :]

    def changed_field():
        node = header = json.loads(data[8:end])
        if random.random() < 0.5:
            del header["__metadata__"]["header_crc32"]
        if random.random() < 0.8:
            node = header[random.choice(list(header))]
        name = random.choice(list(node))
        node[name] = odd[random.integers(len(odd))]
        if random.random() < 0.1:
            del node[name]
        return with_header(json.dumps(header).encode())

    files = [change() for change in (changed_bytes, changed_field) for _ in range(1000)]
    files += [data[:size] for size in range(0, len(data), 7)]
    files.append(with_header(b'{"a":' + b"[" * 100_000))
    assert count_refusals(files, path, cache) > 0.8 * len(files)

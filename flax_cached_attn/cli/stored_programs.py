"""Keeps the command's compiled programs on disk, so that a later run need not trace them.

JAX's own cache is keyed by the result of tracing. Here the key is all that goes into a trace: the
arguments' types and static values, the package's source, and the versions and settings around it.
That is complete only for the bundled models, which is why the library never does this.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import os
import pickle
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from flax_cached_attn.cache.atomic_write import replacing
from flax_cached_attn.core.trees import Static
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.kernels import native
from flax_cached_attn.model.programs import Program


class StoredPrograms:
    """A `model.programs.Store` in a folder. A file begins with the SHA-256 of its rest."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._loaded = folder, dict[Hashable, Any]()
        package = Path(__file__).parents[1]
        files = sorted([*package.rglob("*.py"), *package.rglob("*.so")])
        self._surroundings = hashlib.sha256(b"".join(map(Path.read_bytes, files)))
        settings = (
            [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax", "numpy")],
            sorted(jax.config.values.items()),
            os.environ.get("XLA_FLAGS"),
            np.show_config(mode="dicts")["SIMD Extensions"],
            native.status(),
            jax.devices(),
        )
        self._surroundings.update(repr(settings).encode())

    def find(self, program: Program, args: tuple[Any, ...]) -> Any:
        if (key := _key(program, args)) not in self._loaded:
            try:
                content = self._path(key).read_bytes()
            except OSError:
                return None
            if hashlib.sha256(content[32:]).digest() != content[:32]:
                return None
            code, results = pickle.loads(content[32:])
            arguments = jax.tree.structure((program.dynamic(args), {}))
            self._loaded[key] = serialize_executable.deserialize_and_load(
                code, arguments, results, execution_devices=jax.devices()[:1]
            )
        return self._loaded[key]

    def add(self, program: Program, args: tuple[Any, ...]) -> Any:
        key = _key(program, args)
        compiled = self._loaded[key] = program.lower(*args).compile()
        code, _, results = serialize_executable.serialize(compiled)
        content = pickle.dumps((code, results))
        with contextlib.suppress(OSError), replacing(self._path(key)) as new:
            new.write_bytes(hashlib.sha256(content).digest() + content)
        return compiled

    def _path(self, key: Hashable) -> Path:
        digest, content = self._surroundings.copy(), io.BytesIO()
        _ByContent(content).dump(key)
        digest.update(content.getvalue())
        return self._folder / f"{digest.hexdigest()}.program"


def _key(program: Program, args: tuple[Any, ...]) -> Hashable:
    leaves, structure = jax.tree.flatten(program.dynamic(args))
    types = tuple([(x.shape, str(x.dtype), x.weak_type) for x in map(jax.typeof, leaves)])
    return program.name, structure, types, program.static(args)


class _ByContent(pickle.Pickler):
    """Writes equal values alike, however they share their parts. The result is only hashed."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Static | ModelInfo):
            return list, ([value.value if isinstance(value, Static) else value.types],)
        return NotImplemented

"""Chooses how the CUDA attention kernel divides a call."""

import dataclasses
import functools
import math
from importlib import resources

import jax
import jax.numpy as jnp

from flax_cached_attn.kernels.call import SHORT_CHUNK, Call

TYPES = {"float32": "float", "bfloat16": "bfloat16", "float16": "float16", "int8": "signed char"}
# What every GPU of compute capability 8 or more gives a block.
_SHARED_LIMIT = 99 << 10
_TF32_PRECISIONS = (None, jax.lax.Precision.DEFAULT, "default", "bfloat16", "tensorfloat32")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The constants of `attention.cu`, which has their names in capitals.

    Attributes:
        operand: The type that the tensor cores are given.
        full_float32: Whether float32 matmuls keep all their bits, and not only those of TF32.
        unstored: Whether the queries' own keys and values are outside the cache.
        appends: Whether the kernel then writes them to it.
        row_warps: How many warps of a block divide its rows.
        key_warps: How many divide its keys.
        warp_tiles: A warp's rows, in tiles of 16.
        warp_keys: The keys that a warp takes from each stage.
        stages: How many blocks of keys are in shared memory, or on their way to it.
        splits: How many blocks divide a row's keys.
    """

    query: str
    stored: str
    operand: str
    batch: int
    time: int
    heads: int
    kv_heads: int
    capacity: int
    key_dim: int
    value_dim: int
    window: int
    scale: float
    softcap: float
    full_float32: bool
    unstored: bool
    appends: bool
    row_warps: int
    key_warps: int
    warp_tiles: int
    warp_keys: int
    stages: int = 3
    splits: int = 1

    @classmethod
    def of(cls, call: Call, multiprocessors: int, appends: bool = False) -> "Plan":
        batch, time, heads, key_dim = call.query.shape
        query, stored, value_dim = call.query.dtype, call.key.data.dtype, call.output_shape[-1]
        # int8 codes are exact in bfloat16. Their scaled weights would underflow float16.
        half = query == stored or (query, stored) == (jnp.bfloat16, jnp.int8)
        operand = query if half else jnp.dtype(jnp.float32)
        rows = time * heads // call.kv_heads
        # Registers hold the queries and the sums of two tiles only if heads are narrow.
        narrow = key_dim * operand.itemsize + 4 * value_dim <= 384
        row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
        full_float32 = time <= SHORT_CHUNK or call.precision not in _TF32_PRECISIONS
        # Full float32 holds each number as two parts, which leaves registers for fewer keys.
        most_keys = 16 if full_float32 and operand == jnp.float32 else 64
        plan = cls(
            query=query.name,
            stored=stored.name,
            operand=operand.name,
            batch=batch,
            time=time,
            heads=heads,
            kv_heads=call.kv_heads,
            capacity=call.capacity,
            key_dim=key_dim,
            value_dim=value_dim,
            window=min(call.window or 0, 2**30),
            scale=call.scale,
            softcap=float(call.softcap or 0),
            full_float32=full_float32,
            unstored=call.unstored is not None,
            appends=appends,
            row_warps=row_warps,
            key_warps=4 // row_warps,
            warp_tiles=2 if narrow and batch * time * heads >= 256 * multiprocessors else 1,
            warp_keys=min(16 * row_warps, most_keys),
        )
        while plan.shared_bytes > _SHARED_LIMIT:
            plan = plan._with_less_shared_memory()
        reach = min(call.capacity, time + (call.window or call.capacity))
        splits = min(2 * multiprocessors // plan.blocks, reach // 256, 32)
        return dataclasses.replace(plan, splits=max(splits, 1))

    def _with_less_shared_memory(self) -> "Plan":
        if self.stages > 2:
            return dataclasses.replace(self, stages=self.stages - 1)
        if self.warp_keys > 16:
            return dataclasses.replace(self, warp_keys=self.warp_keys // 2)
        if self.key_warps > 1:
            return dataclasses.replace(self, key_warps=self.key_warps // 2)
        return dataclasses.replace(self, row_warps=self.row_warps // 2)

    @property
    def packed(self) -> bool:
        """Whether a token's queries, keys and values lie in one array, which one kernel makes."""
        return self.unstored and self.query == self.stored

    @property
    def updated(self) -> int:
        """How many arrays the kernel changes in place: keys, values, and int8's scales."""
        return self.appends * (4 if self.stored == "int8" else 2)

    @property
    def may_spill(self) -> bool:
        """Whether heads are so wide that `ptxas` may spill registers to memory."""
        widest = 64 if self.operand == "float32" and self.full_float32 else 128
        return max(self.key_dim, self.value_dim) > widest

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    @property
    def blocks(self) -> int:
        rows = self.time * self.heads // self.kv_heads
        row_blocks = math.ceil(rows / (16 * self.warp_tiles * self.row_warps))
        return self.batch * self.kv_heads * row_blocks * self.splits

    @property
    def key_stride(self) -> int:
        size = self.key_dim * jnp.dtype(self.stored).itemsize
        return size + (64 - size) % 128

    @property
    def value_stride(self) -> int:
        size = self.value_dim * jnp.dtype(self.stored).itemsize
        return size + (16 - size) % 32

    @property
    def shared_bytes(self) -> int:
        stage = self.key_warps * self.warp_keys * (self.key_stride + self.value_stride + 8)
        # A `Partial` has its sums, their peak and weight, and padding.
        partials = self.threads // 2 * self.warp_tiles * 4 * (self.value_dim + 4)
        return max(self.stages * stage, partials)

    def source(self) -> str:
        """The kernel's whole source."""
        derived = "packed", "key_stride", "value_stride", "shared_bytes"
        sizes = {name: getattr(self, name) for name in derived}
        lines = [_read("hardware.cuh")]
        lines.append(f"#define UPDATED {', void*' * self.updated}")
        for name, value in (vars(self) | sizes).items():
            if isinstance(value, str):
                lines.append(f"using {name.title()} = {TYPES[value]};")
            elif isinstance(value, float):
                lines.append(f"constexpr float {name.upper()} = {float(value)!r};")
            else:
                lines.append(f"constexpr int {name.upper()} = {int(value)};")
        return "\n".join([*lines, _read("fragments.cuh"), _read("attention.cu")])


@functools.cache
def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

"""A step's matmul with one layer of a stack of weights, which XLA may first copy out."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from flax_cached_attn.kernels.cuda import launch
from flax_cached_attn.kernels.cuda.source import source_of

# The sums of more rows would not fit in registers.
_MOST_ROWS = 64
_WIDTH = 64
_BLOCKS_FOR_A_MULTIPROCESSOR = 2
_BYTES_IN_FLIGHT_FOR_A_WARP = 8192


def serves(rows: int, depth: int, columns: int, stored: Any, operand: Any) -> bool:
    """Whether the kernel takes these sizes, with weights that it must convert to `operand`."""
    mixes_halves = {jnp.dtype(stored).name, jnp.dtype(operand).name} == {"bfloat16", "float16"}
    return rows <= _MOST_ROWS and not (depth % 16 or columns % _WIDTH or mixes_halves)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulPlan:
    """The constants of `matmul.cu`, which has their names in capitals.

    Attributes:
        operand: The type of the input, and that which the tensor cores are given.
        steps: How many products' weights a warp asks for at once.
        splits: How many blocks divide the depth.
    """

    operand: str
    stored: str
    rows: int
    depth: int
    columns: int
    layers: int
    steps: int
    warps: int = 8
    splits: int = 1

    @classmethod
    def of(
        cls,
        x: Float[Array, "rows depth"],
        stack: Shaped[Array, "layers*depth columns"],
        multiprocessors: int,
    ) -> "MatmulPlan":
        (rows, depth), columns = x.shape, stack.shape[1]
        step = 32 // x.dtype.itemsize
        most = max(_BYTES_IN_FLIGHT_FOR_A_WARP // (step * _WIDTH * stack.dtype.itemsize), 1)
        plan = cls(
            operand=x.dtype.name,
            stored=stack.dtype.name,
            rows=rows,
            depth=depth,
            columns=columns,
            layers=len(stack) // depth,
            steps=math.gcd(depth // step, most, 8),
        )
        rounds = depth // (step * plan.steps * plan.warps)
        splits = min(_BLOCKS_FOR_A_MULTIPROCESSOR * multiprocessors // plan.blocks, rounds, 16)
        return dataclasses.replace(plan, splits=max(splits, 1))

    @property
    def blocks(self) -> int:
        return self.columns // _WIDTH * self.splits

    @property
    def shared_bytes(self) -> int:
        return self.warps * 16 * (_WIDTH + 1) * 4

    def source(self, hardware: str | None = None) -> str:
        return source_of(
            "matmul.cu", vars(self) | {"width": _WIDTH, "full_float32": True}, hardware
        )


def run(
    plan: MatmulPlan,
    x: Float[Array, "rows depth"],
    stack: Shaped[Array, "layers*depth columns"],
    layer: Int[Array, ""],
) -> Float[Array, "rows columns"]:
    """In float32. XLA adds up the splits, as a part of whichever kernel reads them."""
    parts = jax.ShapeDtypeStruct((plan.splits, plan.rows, plan.columns), jnp.float32)
    sizes = {"blocks": plan.blocks, "threads": 32 * plan.warps, "shared_bytes": plan.shared_bytes}
    arguments = x, stack, layer.astype(jnp.int32)
    return launch.launch(plan.source(), "multiply", parts, *arguments, **sizes).sum(0)

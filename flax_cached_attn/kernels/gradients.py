"""Gives a kernel that cannot be differentiated the derivatives of one that can."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array


def differentiated_as(
    plain: Callable[..., Array], fast: Callable[..., Array]
) -> Callable[..., Array]:
    """`fast`, except under differentiation, forward or reverse, where `plain` runs instead."""

    @jax.custom_jvp
    def kernel(*args: Any) -> Array:
        return fast(*args)

    kernel.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return kernel

"""cuDNN's flash attention, through `jax.nn.dot_product_attention`.

cuDNN aligns its causal mask with the first key, so it is used as such only for a chunk into an
empty cache. One token needs no causal mask, just the number of keys. Anything else is given a
dense mask, one for all heads, which costs memory of `time x capacity` for each row.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from flax_cached_attn.kernels.backend import BASIC, MASKS, SPANS, Backend
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.kernels.reference import real_queries


def _check_device(target: Target) -> str | None:
    if target.is_before_ampere:
        return f"it needs an NVIDIA GPU of compute capability 8 or more, not {target.capability}"
    return None


def _check_arrays(call: Call) -> str | None:
    dtypes = {str(x.dtype) for x in (call.query, call.key.data, call.value.data)}
    if dtypes not in ({"bfloat16"}, {"float16"}):
        return f"it takes only bfloat16 or only float16, not {' with '.join(sorted(dtypes))}"
    size = call.query.shape[-1]
    if size % 8 or size > 256 or size != call.output_shape[-1]:
        return "keys and values need one head size, a multiple of 8 up to 256"
    if size > 128 and (target := Target.default()).gpu is not None and target.capability < 9:
        return "heads of more than 128 dimensions need compute capability 9"
    return None


def attend(
    call: Call, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Float[Array, "batch time heads value_dim"]:
    attention = functools.partial(
        jax.nn.dot_product_attention, scale=call.scale, implementation=implementation
    )
    time, slots = call.query.shape[1], jnp.arange(call.capacity)
    query = jnp.where(real_queries(call), call.query, 0)
    # A row with nothing to do is given one query and one key, and its output is dropped.
    lengths = {
        "query_seq_lengths": jnp.maximum(call.lengths, 1),
        "key_value_seq_lengths": jnp.clip(call.offsets + call.lengths, 1, call.capacity),
    }

    def cleaned(live: Bool[Array, "batch capacity"] | None = None) -> list[Array]:
        live = call.positions(slots) >= 0 if live is None else live
        return [jnp.where(live[..., None, None], x.data, 0) for x in (call.key, call.value)]

    def with_mask() -> Array:
        visible = call.visible(jnp.arange(time), slots)
        # cuDNN adds its mask to the scores, which does not hide a NaN.
        output = attention(query, *cleaned(visible.any((1, 2))), mask=visible)
        return jnp.where(visible.any(-1).swapaxes(1, 2)[..., None], output, 0)

    def from_empty() -> Array:
        window = None if call.window is None else (call.window - 1, 0)
        key, value = (x[:, :time] for x in cleaned())
        held = jnp.minimum(lengths["key_value_seq_lengths"], time)
        sizes = lengths | {"key_value_seq_lengths": held}
        return attention(query, key, value, is_causal=True, local_window_size=window, **sizes)

    def one_token() -> Array:
        output = attention(query, call.key.data, call.value.data, **lengths)
        # A stale NaN may leak through a weight of zero. That is rare, and clearing such slots
        # copies the cache, so it is done only when it has happened.
        leaked = (jnp.isnan(output) & real_queries(call)).any()
        return lax.cond(leaked, lambda: attention(query, *cleaned(), **lengths), lambda: output)

    is_causal = call.mask is None and call.ahead is None and call.behind is None
    if is_causal and 1 < time <= call.capacity:
        output = lax.cond(((call.offsets == 0) | (call.lengths == 0)).all(), from_empty, with_mask)
    elif is_causal and call.window is None and time == 1:
        output = one_token()
    else:
        output = with_mask()
    return jnp.where(real_queries(call), output, 0)


BACKEND = Backend(
    attend=attend,
    platforms=("cuda",),
    features=BASIC | MASKS | SPANS,
    follows_length_on=(),  # a chunk at an offset, such as a draft, takes a mask over every slot
    check_arrays=_check_arrays,
    check_device=_check_device,
)

"""What a backend declares about itself. Whatever it does not declare, it is never given."""

import abc
import dataclasses
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from flax_cached_attn.kernels import mapped
from flax_cached_attn.kernels.call import SHORT_CHUNK, Call, Stored
from flax_cached_attn.kernels.lowering import Target, by_target

# The features that a layer's user knows by another name than `Call` does.
_PUBLIC_NAMES = {
    "softcap": "`logit_softcap`",
    "mask_is_over_new_tokens": "`mask`",
    "key_mask": "`mask`",
    "ahead": "`block_ids` or `prefix_lengths`",
    "behind": "`chunk_size` or `segment_ids`",
    "unstored": "mode='peek'",
    "key.scale": "int8 cache",
    "value.scale": "int8 cache",
}
_DEVICES = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "accelerator": "a TPU"}
EVERY_PLATFORM = tuple(_DEVICES)
# A model whose attention layers name these backends is also multiplied and sampled in XLA.
XLA_ONLY = frozenset({"xla", "reference"})

# Groups of the names that `Call.features` gives. They are written out, not read from the class, so
# that a new field of `Call` is refused by every backend until that backend lists it.
BASIC = frozenset({"window", "scale", "precision", "uncached"})
INT8 = frozenset({"key.scale", "value.scale"})
MASKS = frozenset({"mask", "key_mask", "mask_is_over_new_tokens"})
SPANS = frozenset({"ahead", "behind"})

# Gives the output, and the keys and values with the new tokens in them.
Appending = Callable[[Call], tuple[Array, tuple[Stored, Stored]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """An attention kernel, and what it can do.

    Attributes:
        attend: The kernel.
        platforms: Where it runs, as values of `Target.platform`.
        features: The features of a `Call` that it serves.
        follows_length_on: The platforms on which a decode step costs in proportion to the filled
            length. On the others it costs the whole capacity.
        check_arrays: Gives the reason why it cannot take a call's shapes or dtypes, or `None`.
        check_device: Gives the reason why it cannot run on a device of its platform, or `None`.
        compiles_anywhere: Whether it may be chosen whatever the default device is, in order to be
            compiled for another device or to be interpreted.
    """

    attend: Callable[[Call], Array]
    platforms: tuple[str, ...]
    features: frozenset[str]
    follows_length_on: tuple[str, ...]
    check_arrays: Callable[[Call], str | None] = lambda call: None
    check_device: Callable[[Target], str | None] = lambda target: None
    compiles_anywhere: bool = False

    def why_not(self, call: Call) -> str | None:
        """Why no device lets it serve this call, or `None`."""
        if missing := call.features() - self.features:
            names = sorted({_PUBLIC_NAMES.get(name, f"`{name}`") for name in missing})
            return f"it takes no {' and no '.join(names)}"
        return self.check_arrays(call)

    def why_not_on(self, target: Target) -> str | None:
        """Why it cannot run on this target, or `None`."""
        if target.platform in self.platforms:
            return self.check_device(target)
        if self.compiles_anywhere:
            return None
        devices = " or ".join(_DEVICES[platform] for platform in self.platforms)
        return f"it runs on {devices}, and the default device is not one"


class Attend(abc.ABC):
    """Chooses an attention kernel when it is lowered. Under `vmap`, it joins the calls into one."""

    @abc.abstractmethod
    def __call__(self, target: Target) -> Callable[[Call], Array]: ...

    def appending(self, target: Target, call: Call) -> Appending | None:
        """A kernel that also writes the call's `unstored` tokens to its cache, if there is one."""
        return None

    def under_vmap(
        self, target: Target, call: Call
    ) -> Float[Array, "calls batch time heads value_dim"] | None:
        calls, (batch, time) = mapped.count(call), call.query.shape[1:3]
        terms = {"bias": call.bias, "sinks": call.sinks}
        if not mapped.is_shared(terms):  # A kernel has one bias and one set of sinks for all rows.
            return None
        if call.prompts is not None:
            return None
        # Each call would need its own copy of a shared cache or of a large shared mask, whereas
        # XLA reads them once for all the calls.
        has_large_mask = call.mask is not None and time > SHORT_CHUNK and call.mask.shape[-2] > 1
        if calls > 1 and (
            mapped.is_shared(call.key, call.value, call.unstored)
            or (has_large_mask and mapped.is_shared(call.mask))
        ):
            return None
        rows = jax.tree.map(
            lambda leaf: mapped.as_rows(leaf, calls, batch),
            dataclasses.replace(call, bias=None, sinks=None),
        )
        output = by_target(self, dataclasses.replace(rows, **mapped.shared(terms)))
        return output.reshape(calls, batch, *output.shape[1:])

"""What every cached layer does with its entry, whichever framework holds the arrays."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

from jaxtyping import Array, Int

from flax_cached_attn.attention import agreement
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Entry
from flax_cached_attn.cache.leaves import leaves_of, read_entry
from flax_cached_attn.cache.operations import check_kind
from flax_cached_attn.errors import Breach, CacheError, ModelContractError
from flax_cached_attn.model.protocol import LayerCall, PassFlags

Mode = Literal["full", "prefill", "decode", "peek"] | None
AnyEntry = TypeVar("AnyEntry", bound=Entry)


class LayerCache(abc.ABC):
    """One layer's access to its part of the cache, during one call. Each framework has its own.

    Attributes:
        layer_name: The name of the layer's class.
        path: Where the layer is in its model, such as `"block/attention/"`, if that is known.
        decode: Whether a call with no `mode` uses the cache.
        flags: What the caller of the model wants from this pass.
        only_allocates: Whether this pass makes an empty cache and stores nothing in it.
        peeks: Whether this call only reads the cache. `is_used` sets it.
    """

    layer_name: str
    path: str
    decode: bool
    flags: PassFlags
    only_allocates: bool
    peeks = False
    # Whether Flax's own layer takes a call with no cache as a request to allocate an empty one.
    flax_allocates_in_a_call = False

    @abc.abstractmethod
    def read_leaves(self) -> Mapping[str, Any]:
        """The layer's arrays by name, which are none if it has no cache yet."""

    @abc.abstractmethod
    def has_entry(self) -> bool:
        """Whether it has arrays. It need not be allowed to change them."""

    @abc.abstractmethod
    def write_leaves(self, leaves: Mapping[str, Array]) -> None:
        """Replaces or adds these arrays."""

    @abc.abstractmethod
    def surroundings(self) -> agreement.Surroundings:
        """What the other layers have done so far in a direct call of the model."""

    @abc.abstractmethod
    def change_attention_faults(self, change: Callable[[Array], Array]) -> None:
        """Replaces the `fault` of each self-attention layer of the model that it can reach."""

    def before_appending(self, entry: Entry, lengths: Int[Array, "*batch"], time: int) -> None:
        """A chance to look at the rest of the model, as attention is about to append to `entry`."""
        return

    def checked_against_others(self, entry: AnyEntry) -> AnyEntry:
        """A new, empty entry, with a fault if other layers held tokens before this pass."""
        return entry

    @property
    def place(self) -> str:
        """Words that follow a name in an error, to say where the layer is."""
        return counters.place(self.path)

    def is_used(self, mode: Mode, time: int) -> bool:
        """Whether a call of `time` tokens in this mode goes through the cache."""
        if mode not in (None, "full", "prefill", "decode", "peek"):
            raise ValueError(
                f"Unknown mode {mode!r}; use 'full', 'prefill', 'decode', 'peek' or None."
            )
        if mode == "peek" and self.flags.audit:
            raise ModelContractError(
                f"{self.layer_name}{self.place} is called with mode='peek', and stores nothing, so "
                "a later step would not see these tokens. Generate with another mode."
            )
        self.peeks = mode == "peek" and not self.only_allocates
        if mode == "decode" and time != 1:
            raise ValueError(f"mode='decode' takes one token, got {time}; use mode='prefill'.")
        cached = self.decode if mode is None else mode != "full"
        if cached and time == 0:
            raise ValueError("The input has no tokens. To feed a row nothing, give it `lengths=0`.")
        return cached

    def read(
        self, kind: type[AnyEntry], batch: tuple[int, ...], time: int, **fields: Any
    ) -> AnyEntry | None:
        """The layer's entry if it has one, which must have this kind, batch shape and `fields`."""
        entry = read_entry(self.read_leaves(), self.path)
        if self.flags.audit:
            self._audit(entry, time)
        if entry is not None:
            check_kind(entry, self.path, batch, kind, **fields)
        elif self.peeks:
            raise CacheError(
                f"mode='peek' reads a cache, and {self.layer_name}{self.place} was given none. "
                "Pass the one that a prefill returned, or make one with `init_cache`."
            )
        return cast("AnyEntry | None", entry)

    def write(self, entry: Entry) -> None:
        if not self.peeks:
            self.write_leaves(leaves_of(entry))

    def misfit(self, reason: str) -> CacheError:
        return CacheError(
            f"The cache does not fit{self.place}: {reason}. Make one for this model with "
            "`init_cache`."
        )

    def begin(
        self,
        entry: AnyEntry | None,
        shape: tuple[int, ...],
        cached: bool,
        mode: Mode,
        lengths: Any = None,
        segment_ids: Any = None,
        is_cross: bool = False,
    ) -> AnyEntry | None:
        """Checks a call on the model's tokens against the rest of the pass. Returns the entry.

        Args:
            entry: What `read` gave, or `None` if the call is not `cached`.
            shape: The `[*batch, time]` of its tokens.
            cached: What `is_used` gave.
            mode: The call's, like the next two.
            lengths: Only whether there are any matters.
            segment_ids: Likewise.
            is_cross: Whether the layer has `static_kv`.
        """
        if self.peeks or not (cached or mode is None):
            return entry
        given = None if is_cross else lengths is not None, segment_ids is not None
        call = LayerCall(self.layer_name, self.path, shape, cached, *given)
        if self.flags.log is not None:
            self.flags.log.calls.append(call)
        if self.flags.audit and not cached and shape[-1] == 1:
            raise keeps_no_cache(call)
        # Several tokens with no cache may be an encoder's, but one token is that of a step.
        if self.is_direct and (cached or shape[-1] == 1 or self.has_entry()):
            around = self.surroundings()
            has_segments = call.has_segments and shape[-1] != 1
            agreement.check_arguments(around, call._replace(has_segments=has_segments))
            return agreement.checked(around, call, entry) if cached and not is_cross else entry
        return entry

    @property
    def is_direct(self) -> bool:
        """Whether the user feeds the model, with nothing of ours around the call."""
        return self.flags.is_direct and not self.only_allocates

    def _audit(self, entry: Entry | None, time: int) -> None:
        """In generation's trial pass of one token, raises on a breach of the model contract."""
        if entry is not None:
            raise ModelContractError(
                f"{self.layer_name}{self.place} is called twice in one pass, so both calls would "
                "write to one cache. To share a block between depths in linen, repeat it with "
                '`nn.scan(variable_broadcast="params")` and `variable_axes={"cache": 0}`. Or share '
                "the projections, and give each depth its own `CachedAttention`.",
                Breach.CALLED_TWICE,
            )
        if time != 1:
            raise ModelContractError(
                f"{self.layer_name}{self.place} sees {time} tokens when the model is given one. "
                "Tokens that the model adds would be added at every step: put them in the prompt "
                "with `prompt_kwargs`, or prefill them once and pass that `cache`. An encoder's "
                "layers need `decode=False` or mode='full'. Inputs and queries must start with "
                "`[batch, time]`. For several tokens at each position, call `apply` yourself."
            )


def keeps_no_cache(call: LayerCall) -> ModelContractError:
    return ModelContractError(
        f"{call.name}{counters.place(call.path)} keeps no cache, so it would start again at every "
        "step. Build it with `decode=True`. If it does not work on the tokens being generated, "
        "call it with mode='full'."
    )

"""What every cached layer does with its entry, whichever framework holds the arrays."""

import abc
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, cast

from jaxtyping import Array, Int

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Entry
from flax_cached_attn.cache.leaves import leaves_of, read_entry
from flax_cached_attn.cache.operations import check_kind
from flax_cached_attn.core.checks import integers, per_row
from flax_cached_attn.errors import CacheError, ModelContractError
from flax_cached_attn.model.protocol import PassFlags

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
    # Whether a layer with no cache and no `max_length` takes its input as the size of one.
    input_gives_size = False

    @abc.abstractmethod
    def read_leaves(self) -> Mapping[str, Any]:
        """The layer's arrays by name, which are none if it has no cache yet."""

    @abc.abstractmethod
    def has_entry(self) -> bool:
        """Whether it has arrays. It need not be allowed to change them."""

    @abc.abstractmethod
    def write_leaves(self, leaves: Mapping[str, Array]) -> None:
        """Replaces or adds these arrays."""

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

    def require_entry(self, entry: Entry | None, mode: Mode) -> None:
        """For a layer whose entry has no size: it starts one by itself only in a prefill."""
        if entry is None and not self.only_allocates and mode != "prefill":
            raise CacheError(
                f"`{self.layer_name}` has no cache{self.place}, and cannot know whether the "
                "attention layers will store this input. Make the cache with `init_cache`, or "
                "pass mode='prefill'."
            )

    def audit_uncached(self, mode: Mode, time: int) -> None:
        """In generation's trial pass, raises if a layer that follows the tokens has no cache."""
        if self.flags.audit and mode is None and time == 1:
            raise ModelContractError(
                f"{self.layer_name}{self.place} keeps no cache, so it would start again at every "
                "step. Build it with `decode=True`. If it does not work on the tokens being "
                "generated, call it with mode='full'."
            )

    def _audit(self, entry: Entry | None, time: int) -> None:
        """In generation's trial pass of one token, raises on a breach of the model contract."""
        if entry is not None:
            raise ModelContractError(
                f"{self.layer_name}{self.place} is called twice in one pass, so both calls would "
                "write to one cache. To share weights between depths, share the projections and "
                "give each depth its own `CachedAttention`."
            )
        if time != 1:
            raise ModelContractError(
                f"{self.layer_name}{self.place} sees {time} tokens when the model is given one. "
                "Tokens that the model adds would be added at every step: put them in the prompt "
                "with `prompt_kwargs`, or prefill them once and pass that `cache`. An encoder's "
                "layers need `decode=False` or mode='full'."
            )


def call_lengths(
    entry: Entry | None, lengths: Any, batch: tuple[int, ...], time: int
) -> Int[Array, "*batch"]:
    """Each row's real tokens in a call: its `lengths`, else those of `with_lengths`, else all."""
    if lengths is not None:
        lengths = per_row("lengths", integers("lengths", lengths), batch)
    return counters.lengths_of_call(entry, lengths, batch, time)

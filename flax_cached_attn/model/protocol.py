"""The model protocol: all that generation knows about a model, whatever its framework.

`linen/adapter.py` and `nnx/adapter.py` implement it. A cache here is a plain nested dict.
"""

import abc
import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.core.fingerprint import framework_of as framework_of
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.core.trees import PackedTree, Static

Method = Callable[..., Any] | str | None
Variables = Mapping[str, Any]


class LayerCall(NamedTuple):
    """One call of a layer that can have a cache.

    Attributes:
        shape: The `[*batch, time]` of its tokens.
        is_cached: Whether it stores them.
        has_lengths: `None` for cross-attention, which may count padding and still be right.
    """

    name: str
    path: str
    shape: tuple[int, ...]
    is_cached: bool
    has_lengths: bool | None
    has_segments: bool


@dataclasses.dataclass(eq=False)
class CallLog:
    """The calls that a pass makes, but for those whose `mode` keeps them out of the cache."""

    calls: list[LayerCall] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PassFlags:
    """What the caller of a model wants from the layers deep inside it, for one pass.

    Attributes:
        allocate: Make an empty cache and store nothing in it.
        max_length: Overrides the layers' field.
        audit: This is generation's trial pass of one token. Layers raise if they see a breach
            of the model contract.
        unsized: Layers with no `max_length` give a capacity of 0, for generation to choose.
        continues: No row is fed its first token in this pass, as in a decode step. Layers with
            `static_kv` then ignore their source, so the compiler drops all that computes it.
        is_scored: With `continues`, the tokens are given and not drawn, so none is taken back.
        split: Where the cache goes on a mesh.
        marks: The proof will read this trace, so cached layers mark it. See `attention.stand_ins`.
        slot_masks: The paths of the layers whose masks are over the slots of the cache. Any other
            mask of cached self-attention is proved to add nothing to the layer's own rule, and is
            dropped. `None` if the model's masks are not proved.
        watches_masks: A layer flags a row if a mask hides one of its real tokens from every query.
        is_direct: The user calls the model, so nothing else sees to it that its layers agree.
        keeps_initial_state: The model may write state of its own. In the cache, that keeps the
            value that it is made with.
        log: Where the layers note their calls.
    """

    allocate: bool = False
    max_length: int | None = None
    audit: bool = False
    unsized: bool = False
    continues: bool = False
    is_scored: bool = False
    split: Split | None = None
    marks: bool = False
    slot_masks: frozenset[str] | None = None
    watches_masks: bool = True
    is_direct: bool = True
    keeps_initial_state: bool = False
    log: CallLog | None = None


@dataclasses.dataclass
class AttentionLog:
    """What the attention layers did in one pass.

    Attributes:
        keys: By the path of one of Flax's own layers, how many keys it was given.
        backend: That of our layers, or `"auto"` unless all have the same.
    """

    keys: dict[str, int] = dataclasses.field(default_factory=dict)
    backend: str | None = None

    def note_backend(self, backend: str) -> None:
        self.backend = backend if self.backend in (None, backend) else "auto"


@dataclasses.dataclass(frozen=True)
class Model(abc.ABC):
    """A model as a pytree, so that its weights are inputs of a program and not constants.

    Attributes:
        weights: Every array that it reads, other than its cache.
        code: Everything else that decides what it computes, the method to call included.
    """

    weights: PackedTree
    code: Static = dataclasses.field(metadata={"static": True})

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What to call it in an error."""

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Its method's parameters."""

    @abc.abstractmethod
    def apply(
        self,
        cache: Cache,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        flags: PassFlags,
        log: AttentionLog | None = None,
    ) -> tuple[Any, Cache]:
        """One pure call. Returns the output and the new cache; to allocate one, pass `{}`."""

    @abc.abstractmethod
    def other_state(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """By path, the arrays outside its cache that a call would change. It is only traced."""

    @abc.abstractmethod
    def explain_other_state(self, path: str) -> str:
        """Says why generation loses that state, and what to do instead."""

    @property
    def is_bundled(self) -> bool:
        """Whether it is one of this package's own models, called as it is, which needs no check."""
        return False

    def export_cache(self, cache: Cache) -> Any:
        """A plain cache in the form that the framework's users hold."""
        return cache

    @abc.abstractmethod
    def import_cache(self, cache: Any) -> Cache:
        """The inverse of `export_cache`."""


def adapt(model: Any, variables: Variables | None, method: Method = None) -> Model:
    """A linen module with its variables, or an NNX module with `None`, as a `Model`."""
    if (framework := framework_of(model)) is None:
        raise TypeError(
            f"`model` must be an instance of a flax.linen or flax.nnx module, got {model!r:.80}."
        )
    return adapter_of(framework).adapt(model, variables, method)


def adapter_of(framework: str) -> Any:
    """The module that adapts `"linen"` or `"nnx"`, which is imported when it is first needed."""
    return importlib.import_module(f"flax_cached_attn.{framework}.adapter")

"""The one place where generation calls a model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flax_cached_attn.cache import stacks
from flax_cached_attn.cache.entry import Cache
from flax_cached_attn.cache.leaves import entries
from flax_cached_attn.cache.lockstep import Lockstep
from flax_cached_attn.cache.operations import cache_lengths, with_lengths
from flax_cached_attn.core.explicit_axes import ExplicitAxes
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.core.trees import Mixed
from flax_cached_attn.decoding.columns import read_columns
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.errors import ModelContractError
from flax_cached_attn.model.protocol import AttentionLog, Model, PassFlags
from flax_cached_attn.rewriting.accelerate import rewritten


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner:
    """A model with its arguments for one batch, as a pytree.

    Attributes:
        kwargs: Those that all rows share.
        row_kwargs: Arrays of `[batch, ...]`.
        prompt_kwargs: Arrays of `[batch, time, ...]`. Outside a prefill, `time` is 0.
        prefix_lengths: In a prefill, how many of a row's first tokens all see one another.
        split: Where the cache goes on a mesh.
        explicit: The layouts that the model expects, if it names explicit mesh axes.
    """

    model: Model
    kwargs: Mixed
    row_kwargs: Mixed
    prompt_kwargs: Mixed
    prefix_lengths: Int[Array, " batch"] | None = None
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})
    explicit: ExplicitAxes | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, model: Model, batch: int, options: Mapping[str, Any]) -> "Runner":
        """With the `model_kwargs`, `row_kwargs` and `prompt_kwargs` among a caller's options."""
        names = "model_kwargs", "row_kwargs", "prompt_kwargs"
        shared, rows, tokens = (dict(options.get(name) or {}) for name in names)
        if both := shared.keys() & rows.keys() | (shared.keys() | rows.keys()) & tokens.keys():
            raise ValueError(
                f"{sorted(both)} cannot be in both of any two of `model_kwargs`, `row_kwargs` and "
                "`prompt_kwargs`."
            )
        for path, leaf in jax.tree.leaves_with_path(rows):
            if getattr(leaf, "shape", ())[:1] != (batch,):
                raise ValueError(
                    f"row_kwargs{jax.tree_util.keystr(path)} must be an array with one row for "
                    f"each of the {batch} prompts; its shape is {getattr(leaf, 'shape', None)}. "
                    "What all rows share goes in `model_kwargs`."
                )
        tokens = jax.tree.map(lambda leaf: leaf[:, :0], tokens)
        return cls(model, Mixed.pack(shared), Mixed.pack(rows), Mixed.pack(tokens))

    def replace(self, **changes: Any) -> "Runner":
        return dataclasses.replace(self, **changes)

    def with_prompts(self, prompts: Prompts) -> "Runner":
        """For the prefill of these prompts."""
        kwargs = Mixed.pack(prompts.kwargs)
        return self.replace(prompt_kwargs=kwargs, prefix_lengths=prompts.prefix_lengths)

    def select(self, rows: Any) -> "Runner":
        """For a batch of the rows with these numbers."""
        names = "row_kwargs", "prompt_kwargs", "prefix_lengths"
        per_row = {name: getattr(self, name) for name in names}
        return self.replace(**jax.tree.map(lambda leaf: leaf[rows], per_row))

    @property
    def takes_logits_at(self) -> bool:
        return "logits_at" in self.model.parameters

    def feed(
        self,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, " batch"],
        *,
        last_only: bool = True,
        in_prompt: Int[Array, " batch"] | None = None,
    ) -> tuple[Float[Array, "batch #time vocab"], Any]:
        """Appends each row's first `lengths` tokens. Returns float32 logits and the cache.

        Args:
            cache: If it is unstacked, the scan over its layers is unrolled to update them in place.
            tokens: Padded on the right.
            lengths: The real ones among them.
            last_only: Whether only each row's last logits are wanted.
            in_prompt: Where these tokens begin in each row's prompt, if they are a part of it.
        """
        time, last = tokens.shape[1], jnp.maximum(lengths - 1, 0)
        steps = jnp.arange(time, dtype=jnp.int32)[None]
        tokens = jnp.where(steps < lengths[:, None], tokens, 0)
        at = last if last_only and time > 1 else None
        positions = None
        if "positions" in self.model.parameters:
            # Padding repeats the last position, so that it cannot run off a table.
            positions = cache_lengths(cache)[:, None] + jnp.minimum(steps, last[:, None])
        keywords = self.row_keywords(tokens, at, positions, in_prompt)
        flags = PassFlags(split=None if self.explicit else self.split, continues=in_prompt is None)

        def call(model: Model) -> tuple[Array, Any]:
            runner = self.replace(model=model)
            apply = functools.partial(runner.apply, flags, tokens=tokens, keywords=keywords)
            return stacks.by_layers(apply, cache) if stacks.is_unstacked(cache) else apply(cache)

        cache = with_lengths(cache, lengths)
        logits, cache = call(self.model) if self.explicit else rewritten(call, self.model)
        if at is not None and logits.shape[1] > 1:
            logits = jnp.take_along_axis(logits, at[:, None, None], axis=1)
        for entry in entries(cache).values():
            # A failed attention layer gives NaN by itself, but a table lookup may just clamp.
            if not entry.holds_keys:
                failed = entry.fault.reshape(-1, len(tokens)).any(0)
                logits = jnp.where(failed[:, None, None], jnp.nan, logits)
        return logits.astype(jnp.float32), cache

    def feed_in_lockstep(
        self, held: Lockstep, *args: Any, **options: Any
    ) -> tuple[Float[Array, "batch #time vocab"], Lockstep]:
        """`feed`, for a cache that a loop carries."""
        logits, cache = self.feed(held.cache, *args, **options)
        return logits, Lockstep.of(cache)

    def row_keywords(
        self,
        tokens: Int[Array, "batch time"],
        at: Int[Array, " batch"] | None = None,
        positions: Int[Array, "batch time"] | None = None,
        in_prompt: Int[Array, " batch"] | None = None,
    ) -> dict[str, Any]:
        """The arguments of one call that have a batch axis. Positions default to a first call's."""

        def part(array: Array) -> Array:
            if in_prompt is None:
                return jnp.zeros((*tokens.shape, *array.shape[2:]), array.dtype)
            return read_columns(array, in_prompt, tokens.shape[1])

        keywords = self.row_kwargs.unpack() | jax.tree.map(part, self.prompt_kwargs.unpack())
        if self.takes_logits_at:
            keywords["logits_at"] = at
        if "positions" in self.model.parameters and "positions" not in self.kwargs.unpack():
            first_call = jax.lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
            keywords.setdefault("positions", first_call if positions is None else positions)
        return keywords

    def apply(
        self,
        flags: PassFlags,
        cache: Cache,
        tokens: Int[Array, "batch time"],
        keywords: dict[str, Any],
        log: AttentionLog | None = None,
    ) -> tuple[Float[Array, "batch #time vocab"], Any]:
        """One call of the model, with what `row_keywords` gave. Returns its logits and cache."""

        def call(model: Model, shared: Mixed, cache: Cache, rows: Any) -> tuple[Any, Cache]:
            tokens, keywords = rows
            return model.apply(cache, (tokens,), shared.unpack() | keywords, flags, log)

        run = call if self.explicit is None else functools.partial(self.explicit.run, call)
        logits, cache = run(self.model, self.kwargs, cache, (tokens, keywords))
        is_last_only = self.takes_logits_at and keywords["logits_at"] is not None
        expected = (len(tokens), 1 if is_last_only else tokens.shape[1])
        if getattr(logits, "shape", ())[:-1] != expected:
            found = jax.tree.map(jnp.shape, logits)
            raise ModelContractError(
                f"For tokens of shape {tokens.shape}, {self.model.name} must return one array "
                f"of logits, [{expected[0]}, {expected[1]}, vocab]; it returned {found}. Pass a "
                "`method` that returns only the logits."
            )
        return logits, cache


def unrolls_scans() -> bool:
    """A CPU's compiler would hold a copy of every layer's weights at once, which is slower."""
    return jax.default_backend() == "gpu"

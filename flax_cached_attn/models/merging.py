"""Checks an adapter against a checkpoint, and merges the two a tensor at a time."""

from collections.abc import Sequence

import numpy as np

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.adapter import Adapter
from flax_cached_attn.models.tensors import Tensors
from flax_cached_attn.models.weights import HEAD, Weight


class MergedTensors:
    """A checkpoint's tensors with an adapter merged into them, in float32.

    A head that is tied to the embedding becomes a tensor of its own if the adapter changes either
    of the two, since PEFT leaves the other as it was.

    Attributes:
        vocabulary: The rows of the embedding, to which an adapter may have added.
    """

    def __init__(self, base: Tensors, weights: Sequence[Weight], adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._replacements = dict(adapter.replacements)
        self._changed = {*adapter.updates, *adapter.replacements}
        self._shapes = {k: v for weight in weights for k, v in weight.stored_shapes().items()}
        # Most of torch's matrices are `[outputs, inputs]`. Tables and GPT-2's layers are not.
        self._inputs_first = {
            name for weight in weights if not weight.transposed for name in weight.names
        } - {HEAD}
        # The base's tensor from which a tied head starts.
        self._origins: dict[str, str] = {}
        embedding = next(weight for weight in weights if weight.path == ("embedding",))
        if all(weight.path != ("head",) for weight in weights):
            self._untie(embedding)
        self._check_embedding_has_one_name(embedding)

        table = self._replacements.get(embedding.names[0])
        self.vocabulary = len(table) if table is not None and table.ndim else embedding.shape[0]
        if self.vocabulary != embedding.shape[0]:
            if HEAD not in self._replacements:
                raise self._misfit(f"its embedding has {self.vocabulary} rows, and it has no head")
            for name in (embedding.names[0], HEAD):
                self._shapes[name] = (self.vocabulary, embedding.shape[1])
        self._check_fit()
        adapter.check_base(base)

    def __contains__(self, name: str) -> bool:
        return name in self._base or name in self._origins

    def read(self, name: str) -> np.ndarray:
        if name not in self._shapes:
            return self._base.read(name)
        array = self._replacements.get(name)
        if array is None:
            array = self._base.read_floats(self._origins.get(name, name), self._shapes[name])
        if (update := self._adapter.updates.get(name)) is None:
            return array
        up, down = update.up.astype(np.float32) * update.scale, update.down.astype(np.float32)
        change = down.T @ up.T if name in self._inputs_first else up @ down
        return np.add(change, array, out=change)

    def take(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        is_changed = name in self._changed or name in self._origins or name in self._replacements
        return self.read(name) if is_changed else self._base.take(name, shape)

    def _untie(self, embedding: Weight) -> None:
        twins = embedding.names[0], HEAD
        if self._changed.isdisjoint(twins):
            return
        self._origins[HEAD], self._shapes[HEAD] = twins[0], embedding.shape
        # A matrix that PEFT saved untrained is shared by both modules, and may have added rows.
        for frozen in self._adapter.frozen.intersection(twins):
            for name in twins:
                self._replacements.setdefault(name, self._replacements[frozen])

    def _check_embedding_has_one_name(self, embedding: Weight) -> None:
        """T5 uses its embedding in three modules, of which PEFT may change any."""
        names = {*embedding.names, *embedding.copies} - {HEAD}
        is_shared = "shared.weight" in names or len(names) != 1
        for name in sorted(self._changed) if is_shared else ():
            if name in (names or {HEAD}) or name.endswith("embed_tokens.weight"):
                raise CheckpointError(
                    f"The adapter '{self._adapter.source.name}' changes '{name}', which the base "
                    "stores for several modules at once, so it cannot be merged here. Merge it "
                    "with PEFT's `merge_and_unload`, and load the result."
                )

    def _check_fit(self) -> None:
        adapter = self._adapter
        # Those parts of the base that `load` leaves out, such as a vision tower.
        unused = {_top_module(name) for name in self._base} - set(map(_top_module, self._shapes))
        for name in sorted(self._changed.difference(self._shapes)):
            if _top_module(name) not in unused:
                raise self._misfit(f"it has weights for '{name}', which the base does not have")
        for name, shape in self._shapes.items():
            if name not in self._changed and len(shape) == 2 and adapter.should_change(name):
                raise self._misfit(f"its `target_modules` match '{name}', for which it has nothing")
            found = [self._replacements[name].shape] if name in self._replacements else []
            if (update := adapter.updates.get(name)) is not None:
                sides = len(update.up), update.down.shape[1]
                found.append(sides[::-1] if name in self._inputs_first else sides)
            if wrong := [own for own in found if own != shape]:
                raise self._misfit(f"'{name}' has shape {wrong[0]} in it, and {shape} in the base")

    def _misfit(self, cause: str) -> CheckpointError:
        adapter = self._adapter
        recorded = f" Its config names '{adapter.base_name}'." if adapter.base_name else ""
        return CheckpointError(
            f"The adapter '{adapter.source.name}' was made for another base than "
            f"'{self._base.source.name}', or is incomplete: {cause}.{recorded}"
        )


def _top_module(name: str) -> str:
    return name.partition(".")[0]

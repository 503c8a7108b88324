"""Typed access to config.json, with errors that name the setting."""

from collections.abc import Collection, Mapping
from typing import Any

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.parts import ACTIVATIONS

# Ids and positions are int32.
LARGEST_SIZE = 2**31 - 1
_MOST_LAYERS = 10_000


class Settings:
    """A config. A setting that is absent or null has the default that transformers gives it."""

    def __init__(self, values: Mapping[str, Any], owner: str) -> None:
        self.values, self.owner = values, owner

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < minimum:
            raise self.refusal(name, f"it must be a whole number, {minimum} or more")
        if value > LARGEST_SIZE:
            raise self.refusal(name, f"it must be at most {LARGEST_SIZE:,}")
        return value

    def layers(self, name: str, default: int) -> int:
        if (value := self.size(name, default)) > _MOST_LAYERS:
            raise self.refusal(name, f"a model may have at most {_MOST_LAYERS:,} layers")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.refusal(name, "it must be a positive number that float32 can hold")
        return float(value)

    def number_or_null(self, name: str, default: float | None) -> float | None:
        """For a setting that null turns off."""
        return None if self.values.get(name, default) is None else self.number(name, default)

    def flag(self, name: str, default: bool) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            raise self.refusal(name, "it must be true or false")
        return bool(value)

    def choice(self, name: str, default: str | None, known: Collection[str]) -> str:
        value = self._get(name, default)
        if not isinstance(value, str) or value not in known:
            raise self.refusal(name, f"the supported values are {', '.join(known)}")
        return value

    def activation(self, name: str, default: str) -> str:
        return self.choice(name, default, ACTIVATIONS)

    def divisor(self, name: str, of: int, default: int | None = None) -> int:
        if of % (value := self.size(name, default)):
            raise self.refusal(name, f"it must divide {of}")
        return value

    def section(self, name: str) -> "Settings":
        """An object within the config, which is empty if it is absent."""
        if not isinstance(values := self.values.get(name) or {}, dict):
            raise self.refusal(name, "it must be an object")
        return Settings(values, self.owner)

    def updated(self, **values: Any) -> "Settings":
        return Settings({**self.values, **values}, self.owner)

    def with_defaults(self, **defaults: Any) -> "Settings":
        return self.updated(**{name: self._get(name, value) for name, value in defaults.items()})

    def only(self, name: str, supported: Any, why: str = "that is not supported") -> None:
        """Refuses any other value of a setting that would change the mathematics."""
        if self._get(name, supported) != supported:
            raise self.refusal(name, why)

    def refusal(self, name: str, why: str) -> CheckpointError:
        found = f"is {self.values[name]!r:.120}" if name in self.values else "is missing"
        return CheckpointError(f"`{name}` {found} in the config of '{self.owner}'; {why}.")

    def _get(self, name: str, default: Any) -> Any:
        return default if self.values.get(name) is None else self.values[name]

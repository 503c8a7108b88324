"""The exceptions that callers may want to tell apart. All of them are `ValueError`s."""

import enum
from collections.abc import Sequence
from typing import Any


class CacheError(ValueError):
    """A cache is damaged, foreign or does not fit the model that it was given to."""


class CacheOverflowError(CacheError):
    """More tokens than a cache or a position table has room for.

    Attributes:
        needed: The capacity that would have been enough.
    """

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class Breach(enum.Flag):
    """What a model has been shown to do wrong. Where the cause is not known, it is several."""

    POSITIONS = enum.auto()
    MIXING = enum.auto()
    UNCACHED = enum.auto()
    CALLED_TWICE = enum.auto()


class ModelContractError(ValueError):
    """A model does something that generation cannot drive correctly."""

    def __init__(self, message: str, breach: Breach | None = None) -> None:
        super().__init__(message)
        # `init_cache` goes by this. It is `None` if the model only cannot be checked or driven.
        self.breach = breach


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or uses a setting that is not implemented."""


class UnfinishedAnswerError(ValueError):
    """The limit of tokens cut an answer short before it satisfied its grammar.

    Attributes:
        answers: Every answer of the call, finished or not, in order. It is always a list.
        unfinished: The indices in `answers` of the answers that do not satisfy their grammar.
    """

    def __init__(
        self, message: str, answers: Sequence[Any] = (), unfinished: Sequence[int] = ()
    ) -> None:
        super().__init__(message)
        self.answers, self.unfinished = list(answers), list(unfinished)

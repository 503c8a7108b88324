"""The exceptions that callers may want to tell apart. All of them are `ValueError`s."""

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


class ModelContractError(ValueError):
    """A model does something that generation cannot drive correctly."""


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

"""Says why a row had no token to choose. The device reports only that the row failed."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from flax_cached_attn.core.checks import to_host
from flax_cached_attn.sampling import penalties
from flax_cached_attn.sampling.sampler import Sampler
from flax_cached_attn.text import generation_config
from flax_cached_attn.text.grammars.matcher import Matcher

Tokens = Bool[np.ndarray, " vocab"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeadEnd:
    """A row at the step at which it failed.

    Attributes:
        sampler: The options of this row alone.
        vocabulary: How many logits the model gives.
        prompt: The ids that came before the answer.
        answer: The ids that were generated.
        matcher: The grammar, if there is one, after `answer`.
        settings: The checkpoint's `generation_config`, from which some options may have come.
    """

    sampler: Sampler
    vocabulary: int
    prompt: Sequence[int]
    answer: Sequence[int]
    matcher: Matcher | None
    settings: Mapping[str, Any]

    def error(self) -> Exception:
        """Names the options that ruled out every token, if the host can tell that they did."""
        left, options, settings = self._allowed(), list[str](), list[str]()
        for name, is_setting, banned in self._bans():
            if (left & banned).any():
                (settings if is_setting else options).append(name)
                left = left & ~banned
        tokens = "every token" + (f" that `{self.matcher.kind}` allows" if self.matcher else "")
        place = f"after {len(self.answer)} tokens"
        causes = [f"`{name}`" for name in options]
        causes += [f"the checkpoint's `{name}`" for name in settings]
        if causes and not left.any():
            remedies = [f"Loosen or leave out `{name}`." for name in options]
            remedies += [generation_config.how_to_drop(name) for name in settings]
            return ValueError(
                f"The answer cannot go on {place}: {tokens} is ruled out by "
                f"{' and '.join(causes)}. {' '.join(remedies)}"
            )
        if self.sampler.processors.unpack():
            # What a processor does may depend on the logits and the batch, so it is not run again.
            return FloatingPointError(
                f"The logits were not finite {place}. Check whether one of the `processors` gives "
                f"NaN, or whether {tokens} is ruled out by {' and '.join(['them', *causes])}. If "
                "not, the model's own logits are at fault."
            )
        return FloatingPointError(
            f"The model's logits were not finite {place}. Try `dtype='float32'`."
        )

    def _allowed(self) -> Tokens:
        if self.matcher is None:
            return np.ones(self.vocabulary, bool)
        bits = np.unpackbits(self.matcher.masks([])[0].view(np.uint8), bitorder="little")
        return self._among(self.matcher.forced()[:1] or np.flatnonzero(bits))

    def _bans(self) -> Iterator[tuple[str, bool, Tokens]]:
        """For each option that can ban: its name, whether the checkpoint set it, and its bans."""
        rows = self.sampler.rows
        if rows.bias_ids is not None and rows.bias_values is not None:
            banned = self._among(to_host(rows.bias_ids)[to_host(rows.bias_values) == -np.inf])
            for name, ids in generation_config.banned_ids(self.settings).items():
                yield name, True, banned & self._among(ids)
            yield "logit_bias", False, banned
        if size := self._number(name := "no_repeat_ngram_size"):
            ids = [*self.prompt, *self.answer]
            logits = penalties.ban_repeated_ngrams(
                jnp.zeros((1, self.vocabulary)),
                jnp.array([ids]),
                jnp.array([len(ids)]),
                jnp.array([[size]]),
            )
            yield name, self.settings.get(name) == size, to_host(logits)[0] < 0
        if (least := self._number(name := "min_new_tokens")) > len(self.answer):
            yield name, self.settings.get(name) == least, self._among(to_host(rows.eos_ids))

    def _number(self, name: str) -> int:
        numbers = self.sampler.rows.numbers
        return int(numbers[name][0, 0]) if name in numbers else 0

    def _among(self, ids: Any) -> Tokens:
        return np.isin(np.arange(self.vocabulary), ids)

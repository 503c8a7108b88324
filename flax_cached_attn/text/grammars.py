"""Constrains an answer to a JSON schema, a regular expression, choices or a grammar.

llguidance does the parsing. `Matcher` adapts it to the protocol of `generation/constraints.py`.
"""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from flax_cached_attn.core.checks import is_list, warn
from flax_cached_attn.core.extras import require
from flax_cached_attn.text.vocabulary import Vocabulary

KINDS = ("json_schema", "regex", "choices", "grammar")

# The layout of `json.dumps`. Fixed whitespace lets the schema force more tokens, and leaves a model
# no way to fill its answer with spaces.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEPT_GRAMMARS = 64


def is_one_for_each(kind: str, value: Any) -> bool:
    """Whether an option's value is a list with a grammar, or `None`, for each prompt."""
    if not is_list(value):
        return False
    return kind != "choices" or (bool(value) and all(x is None or is_list(x) for x in value))


def definition(options: Mapping[str, Any]) -> tuple[str, str] | None:
    """The name of the option that constrains an answer, and its grammar in llguidance's form.

    This needs no tokenizer, and does not yet find every fault: see `check` and `Compiler`.
    """
    given = [kind for kind in KINDS if options.get(kind) is not None]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError(f"An answer follows one grammar. Pass `{given[0]}` or `{given[1]}`.")
    if options.get("stop"):
        raise ValueError(
            f"`stop` could cut an answer short of its `{given[0]}`. Leave it out: the answer ends "
            "where the grammar does."
        )
    kind, value, llguidance = given[0], options[given[0]], _llguidance()
    if kind == "json_schema":
        return kind, llguidance.LLMatcher.grammar_from_json_schema(_schema(value), _JSON_LAYOUT)
    if kind == "choices":
        if not is_list(value) or not value or not all(isinstance(x, str) for x in value):
            raise TypeError(f"`choices` must be a non-empty list of strings, got {value!r:.80}.")
        # As one expression, since the parser could not follow thousands of alternatives at once.
        value = f"({'|'.join(map(_escaped, value))})"
    if not isinstance(value, str):
        raise TypeError(f"`{kind}` must be a string, got {value!r:.80}.")
    try:
        return kind, llguidance.grammar_from("grammar" if kind == "grammar" else "regex", value)
    except ValueError as error:
        raise _invalid(kind, str(error)) from None


def check(options: Mapping[str, Any]) -> None:
    """Raises for an invalid grammar among `options`, as far as that shows without a tokenizer."""
    # In a Lark grammar, `<name>` is a special token, which only a tokenizer can know.
    if (found := definition(options)) and not (found[0] == "grammar" and "<" in found[1]):
        failed, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(found[1])
        if failed:
            raise _invalid(found[0], messages[0])


class Compiler:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, llguidance = vocabulary, _llguidance()
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(vocabulary)))
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)

    def matcher(self, kind: str, grammar: str, eos_ids: Collection[int]) -> "Matcher":
        """A matcher for one answer, from what `definition` returned."""
        return Matcher(kind, self._compile(kind, grammar), len(self.vocabulary.tokens), eos_ids)

    def _compile_anew(self, kind: str, grammar: str) -> Any:
        compiled = _llguidance().LLMatcher(self._tokenizer, grammar, log_level=0)
        compiled.compute_bitmask()  # a grammar that allows no text at all fails only here
        if compiled.is_error():
            raise _invalid(kind, compiled.get_error())
        for warning in compiled.get_grammar_warnings():
            warn(f"`{kind}` is not enforced in full: {warning}")
        return compiled


class Matcher:
    """How far one answer has come in its grammar.

    Args:
        kind: The option that gave the grammar.
        compiled: llguidance's matcher at the start. It is shared, and so never advanced.
        size: The size of the vocabulary. llguidance's EOS is the id after its last.
        eos_ids: The answer's own, which are allowed exactly where the grammar may end.
    """

    def __init__(self, kind: str, compiled: Any, size: int, eos_ids: Collection[int]) -> None:
        self.kind, self._state, self._is_shared = kind, compiled, True
        self._size, self._eos_ids = size, frozenset(eos_ids)
        self._next: np.ndarray | None = None

    @property
    def is_satisfied(self) -> bool:
        """Whether the text so far is a whole text of the grammar."""
        return not self._state.is_error() and self._state.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self.is_satisfied and not self._next_tokens().any()

    @property
    def error(self) -> str | None:
        """Why the answer cannot go on, if it cannot."""
        if self.is_satisfied or self._next_tokens().any():
            return None
        if self._state.is_error():
            return _cause(self._state.get_error())
        return "the only token that it allows next is an EOS id"

    def forced(self) -> list[int]:
        tokens = [] if self._state.is_error() else self._own_state().compute_ff_tokens()
        return self._before_eos(tokens)

    def masks(self, proposed: Sequence[int]) -> UInt32[np.ndarray, "positions words"]:
        masks = [self._with_eos(self._next_tokens(), self.is_satisfied)]
        state = self._state.deep_copy() if len(proposed) else None
        for token in map(int, proposed):
            word, bit = divmod(token, 32)
            if not (0 <= word < len(masks[-1]) and masks[-1][word] >> bit & 1):
                break
            assert state is not None
            if token in self._eos_ids:
                masks.append(self._with_eos(np.zeros_like(masks[0]), True))
                break
            state.consume_token(token)
            tokens = self._text_tokens(state)
            masks.append(self._with_eos(tokens, not state.is_error() and state.is_accepting()))
        return np.stack(masks)

    def advance(self, tokens: Sequence[int]) -> None:
        if text := self._before_eos(tokens):
            self._own_state().consume_tokens(text)
            self._next = None

    def _own_state(self) -> Any:
        """Copied only when it is needed, so that a long queue of requests costs no memory."""
        if self._is_shared:
            self._state, self._is_shared = self._state.deep_copy(), False
        return self._state

    def _before_eos(self, tokens: Sequence[int]) -> list[int]:
        ids = [int(token) for token in tokens]
        return ids[: next((i for i, token in enumerate(ids) if token in self._eos_ids), None)]

    def _next_tokens(self) -> UInt32[np.ndarray, " words"]:
        if self._next is None:
            self._next = self._text_tokens(self._own_state())
        return self._next

    def _text_tokens(self, state: Any) -> UInt32[np.ndarray, " words"]:
        """The tokens that may come next, other than an EOS."""
        mask = np.zeros(max([self._size, *self._eos_ids]) // 32 + 1, np.uint32)
        allowed = np.frombuffer(state.compute_bitmask(), np.uint32)[: len(mask)]
        if not state.is_error():
            mask[: len(allowed)] = allowed
        for token in (self._size, *self._eos_ids):
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask

    def _with_eos(self, mask: np.ndarray, may_end: bool) -> UInt32[np.ndarray, " words"]:
        if may_end:
            mask = mask.copy()
            for token in self._eos_ids:
                mask[token // 32] |= np.uint32(1 << token % 32)
        return mask


class _Tokens:
    """A vocabulary in the form that `llguidance.TokenizerWrapper` reads.

    llguidance can read `tokenizer.json` itself, but it then forces tokens that do not spell the
    forced text if the tokenizer adds a space, strips one or normalizes.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # An EOS of its own lets one compiled grammar serve answers with any EOS ids, or none.
        self.eos_token_id = len(vocabulary.tokens)
        self.tokens = [*vocabulary.tokens, b"<end of the grammar>"]
        self.special_token_ids = [*sorted(vocabulary.special), self.eos_token_id]
        self._encode = vocabulary.encode

    def __call__(self, text: str | bytes) -> list[int]:
        return self._encode(text.encode() if isinstance(text, str) else text)


def _schema(value: Any) -> str:
    """A JSON schema as text, from a mapping, JSON text or a pydantic class."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(dict(schema), allow_nan=False) if isinstance(schema, Mapping) else None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"`json_schema` is not valid JSON: {error}.") from None
    if text is None:
        raise TypeError(
            "`json_schema` must be a schema such as {'type': 'object'}, its JSON text or a "
            f"pydantic class; got {value!r:.80}."
        )
    return text


def _escaped(text: str) -> str:
    """A regular expression that matches just this text."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _invalid(kind: str, message: str) -> ValueError:
    return ValueError(f"`{kind}` is invalid, or uses what is not supported: {_cause(message)}")


def _cause(message: str) -> str:
    """llguidance's message, without its dump of the parser's state."""
    message = message.partition("<state>")[0].strip()
    return "no tokens of this vocabulary can go on" if "NoExtension" in message else message


def _llguidance() -> Any:
    return require("llguidance", "Grammars", "grammars")

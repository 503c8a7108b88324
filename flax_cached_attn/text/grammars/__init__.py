"""Constrains an answer to a JSON schema, a regular expression, choices or a grammar.

llguidance does the parsing. No answer counts as finished until its matcher has judged it whole.
"""

import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from flax_cached_attn.core.checks import is_list
from flax_cached_attn.core.extras import require
from flax_cached_attn.text.grammars import schemas
from flax_cached_attn.text.grammars.matcher import Matcher, Start, cause, mask_of
from flax_cached_attn.text.grammars.vocabulary import Vocabulary

KINDS = ("json_schema", "regex", "choices", "grammar")

_KEPT_GRAMMARS, _KEPT_TOKENIZERS = 64, 4
_LARK_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"')


class Grammar(NamedTuple):
    """The option that gave a grammar, its source for llguidance, and any JSON schema."""

    kind: str
    source: str
    schema: str | None = None

    def fault(self, answer: str) -> str | None:
        return schemas.fault(self.schema, answer) if self.schema else None


def is_one_for_each(kind: str, value: Any) -> bool:
    """Whether an option's value is a list with a grammar, or `None`, for each prompt."""
    if not is_list(value):
        return False
    return kind != "choices" or (bool(value) and all(x is None or is_list(x) for x in value))


def definition(options: Mapping[str, Any]) -> Grammar | None:
    """The grammar among these options, if there is one.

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
        schema = schemas.as_text(value)
        try:
            return Grammar(kind, schemas.to_grammar(schema), schema)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise _invalid(kind, str(error)) from None
    if kind == "choices":
        if not is_list(value) or not value or not all(isinstance(x, str) for x in value):
            raise TypeError(f"`choices` must be a non-empty list of strings, got {value!r:.80}.")
        # As one expression, since the parser could not follow thousands of alternatives at once.
        value = f"({'|'.join(map(_escaped, value))})"
    if not isinstance(value, str):
        raise TypeError(f"`{kind}` must be a string, got {value!r:.80}.")
    try:
        return Grammar(kind, llguidance.grammar_from(kind if kind == "grammar" else "regex", value))
    except ValueError as error:
        raise _invalid(kind, str(error)) from None


def check(options: Mapping[str, Any]) -> None:
    """Raises for an invalid grammar among `options`, as far as that shows without a tokenizer."""
    # In a Lark grammar, `<name>` is a special token, which only a tokenizer can know.
    if (found := definition(options)) and not (found.kind == "grammar" and "<" in found.source):
        failed, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(found.source)
        if failed:
            raise _invalid(found.kind, messages[0])


class Compiler:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)
        self._tokenizer = functools.lru_cache(_KEPT_TOKENIZERS)(self._tokenizer_anew)

    def matcher(self, grammar: Grammar, eos_ids: Collection[int], opens: bool = False) -> Matcher:
        """A matcher for one answer. It `opens` a text if no text is decoded before it."""
        plain = self._compile(grammar, False)
        spaced = self._compile(grammar, True) if opens and self.vocabulary.strips_space else None
        return Matcher(grammar.kind, self.vocabulary, eos_ids, plain, spaced, grammar.fault)

    def _compile_anew(self, grammar: Grammar, after_space: bool) -> Start:
        # A Lark grammar names a token as `<think>`, which llguidance allows only for special ones.
        code = _LARK_STRING.sub("", grammar.source) if grammar.kind == "grammar" else ""
        named = frozenset(i for text, i in self.vocabulary.markers.items() if text in code)
        source = _after_space(grammar.source) if after_space else grammar.source
        state = _llguidance().LLMatcher(self._tokenizer(named), source, log_level=0)
        mask = mask_of(state)  # a grammar that allows no text at all fails only here
        if state.is_error():
            raise _invalid(grammar.kind, state.get_error())
        for unenforced in state.get_grammar_warnings():
            raise _invalid(grammar.kind, unenforced)
        return Start(state, mask)

    def _tokenizer_anew(self, named: frozenset[int]) -> Any:
        tokens = _Tokens(self.vocabulary, self.vocabulary.special | named)
        return _llguidance().LLTokenizer(_llguidance().TokenizerWrapper(tokens))


class _Tokens:
    """A vocabulary in the form that `llguidance.TokenizerWrapper` reads.

    llguidance can read `tokenizer.json` itself, but it then forces tokens that do not spell the
    forced text if the tokenizer adds a space, strips one or normalizes.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, special: set[int]) -> None:
        # An EOS of its own lets one compiled grammar serve answers with any EOS ids, or none.
        self.eos_token_id = len(vocabulary.tokens)
        self.tokens = [*vocabulary.tokens, b"<end of the grammar>"]
        self.special_token_ids = [*sorted(special), self.eos_token_id]
        self._encode = functools.partial(vocabulary.encode, avoided=special)

    def __call__(self, text: str | bytes) -> list[int]:
        return self._encode(text.encode() if isinstance(text, str) else text)


def _after_space(source: str) -> str:
    """llguidance's list of grammars, in which the first refers to the given one."""
    is_list_already = source.lstrip().startswith("{")
    given = json.loads(source)["grammars"] if is_list_already else [{"lark_grammar": source}]
    name = given[0]["name"] = given[0].get("name") or "answer"
    return json.dumps({"grammars": [{"lark_grammar": f'start: " " @{name}'}, *given]})


def _escaped(text: str) -> str:
    """A regular expression that matches just this text."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def _invalid(kind: str, message: str) -> ValueError:
    return ValueError(f"`{kind}` is invalid, or uses what is not supported: {cause(message)}")


def _llguidance() -> Any:
    return require("llguidance", "Grammars", "grammars")

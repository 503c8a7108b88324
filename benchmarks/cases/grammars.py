"""What a grammar saves where it forces tokens, and costs where it forces none."""

import functools
from collections.abc import Sequence

from benchmarks.checkpoints import SMOL, folder, load
from benchmarks.harness import Report, size, speedup

TABLE, FREE, CONSTRAINED = "Grammars", "No grammar", "With the grammar"
PROMPT = "Ada, 36, lives in London and has paid for 2 seats by card. As JSON:"
_FIELDS = {
    "first_name": {"type": "string", "pattern": "^[A-Z][a-z]{1,9}$"},
    "age_in_years": {"type": "integer", "minimum": 0, "maximum": 99},
    "city_of_residence": {"type": "string", "pattern": "^[A-Z][a-z]{1,9}$"},
    "number_of_seats": {"type": "integer", "minimum": 0, "maximum": 9},
    "card_number": {"type": "string", "pattern": "^[0-9]{16}$"},
    "has_paid": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


def _forced(tokens: Sequence[int]) -> int:
    """How many of an answer's tokens the schema left no choice in, as llguidance counts them."""
    from llguidance import LLMatcher, LLTokenizer

    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    tokenizer = LLTokenizer(str(folder(SMOL) / "tokenizer.json"))
    matcher, forced = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(SCHEMA, layout)), 0
    for token in tokens:
        forced += matcher.compute_ff_tokens()[:1] == [token]
        assert matcher.consume_token(token)
    return forced


def json_answer(report: Report) -> None:
    """Beside decoding as many tokens freely. Both times include the prompt."""
    generate = functools.partial(load(SMOL).generate, PROMPT)
    constrained = functools.partial(generate, json_schema=SCHEMA, max_new_tokens=100)
    tokens = constrained().tokens
    free = functools.partial(generate, max_new_tokens=len(tokens), eos_id=None)
    timings = report.race({FREE: free, CONSTRAINED: constrained}, rounds=5)
    column = f"JSON, {_forced(tokens)} of {len(tokens)} tokens forced"
    report.rates(TABLE, column, timings, tokens=len(tokens))
    report.target(f"{column}, over free decoding", speedup(timings, CONSTRAINED, FREE), at_least=2)


def nothing_forced(report: Report) -> None:
    new = size(48, 4)
    free = functools.partial(load(SMOL).generate, PROMPT, max_new_tokens=new, eos_id=None)
    constrained = functools.partial(free, regex=r"(.|\n)*")
    timings = report.race({FREE: free, CONSTRAINED: constrained}, rounds=5)
    assert len(constrained().tokens) == new
    report.rates(TABLE, "Nothing forced", timings, tokens=new)
    ratio = speedup(timings, CONSTRAINED, FREE)
    report.target("A grammar that forces nothing, over free decoding", ratio, at_least=0.9)


CASES = (json_answer, nothing_forced)

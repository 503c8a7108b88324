"""A JSON schema as a grammar for llguidance, and an independent check of a finished answer.

llguidance holds a schema's numbers as float64, which rounds integers beyond 2**53.
"""

import contextlib
import decimal
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from flax_cached_attn.core.extras import require

# The layout of `json.dumps`. Fixed whitespace lets the schema force more tokens, and leaves a model
# no way to fill its answer with spaces.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT = 2**53
# The last float64 that fits in int64, which is the end of llguidance's ranges.
_LARGEST = 2**63 - 1024
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "definitions"}


def as_text(value: Any) -> str:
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
    unknown = [name for name in schema if name not in _ANNOTATIONS and not re.match(r"\$|x-", name)]
    if unknown and schema.keys().isdisjoint(_jsonschema().Draft202012Validator.VALIDATORS):
        raise ValueError(
            f"`json_schema` would allow any JSON, since {unknown!r:.60} are not keywords of JSON "
            "Schema. If it wraps a schema, as under 'schema' or 'parameters', pass that one."
        )
    return text


def to_grammar(text: str) -> str:
    """The grammar, which is llguidance's own but for the way down to a large integer."""
    root = _with_exact_bounds(json.loads(text))
    shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
    shared["x-guidance"] = _LAYOUT | dict(root.get("x-guidance") or {})

    def resolved(reference: str) -> Any:
        _, *path = reference.split("/")
        return shared.get(path[0], {}).get(path[1]) if len(path) == 2 else None

    def is_large(value: Any, seen: frozenset[str] = frozenset()) -> bool:
        """Whether an `enum` or a `const` in it, or in what it refers to, would be rounded."""
        if not isinstance(value, dict):
            return isinstance(value, list) and any(is_large(item, seen) for item in value)
        if isinstance(reference := value.get("$ref"), str) and reference not in seen:
            return is_large([resolved(reference), value], seen | {reference})
        inside = [member for name, member in value.items() if name not in shared]
        return _holds_large([value.get("enum"), value.get("const")]) or is_large(inside, seen)

    def rule(schema: Any, seen: frozenset[str] = frozenset()) -> str:
        if not is_large(schema):
            whole = schema | shared if isinstance(schema, dict) else schema
            return f"%json {json.dumps(whole)}"
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return f"({' | '.join(map(_literal, values))})"
        if "$ref" in schema and schema["$ref"] not in seen and resolved(schema["$ref"]):
            return rule(resolved(schema["$ref"]), seen | {schema["$ref"]})
        if "anyOf" in schema:
            return f"({' | '.join(rule(option, seen) for option in schema['anyOf'])})"
        if "properties" in schema:
            members = {
                name: f'{_literal(name)} ": " {rule(member, seen)}'
                for name, member in schema["properties"].items()
            }
            return _object(members, schema.get("required", ()))
        if "items" in schema and "prefixItems" not in schema and schema.get("maxItems") != 0:
            item, least = rule(schema["items"], seen), schema.get("minItems", 0)
            most = schema["maxItems"] - 1 if "maxItems" in schema else ""
            items = f'({item} (", " {item}){{{max(least - 1, 0)},{most}}})'
            return f'"[" {items}{"" if least else "?"} "]"'
        raise ValueError(
            "an integer beyond 2**53 in `enum` or `const` can be enforced only under `properties`, "
            "`items`, `anyOf` and a `$ref` that is not recursive. Make it a string."
        )

    if is_large(root):
        return f"start: {rule(root)}"
    return json.dumps({"grammars": [{"json_schema": root | shared}]})


def fault(text: str, answer: str) -> str | None:
    """What is wrong with an answer under a schema, if anything."""
    # As floats, 0.07 is no multiple of 0.01.
    schema = json.loads(text, parse_float=_number)
    # llguidance also takes a list as `items`, which the latest draft calls `prefixItems`.
    draft = "Draft201909Validator" if '"items": [' in text else "Draft202012Validator"
    kind = _jsonschema().validators.validator_for(schema, getattr(_jsonschema(), draft))
    # With a registry of its own, the validator fetches no `$ref`.
    validator = kind(schema, registry=require("referencing", "Grammars", "grammars").Registry())
    try:
        value = json.loads(answer, parse_float=_number)
    except (ValueError, ArithmeticError) as error:
        return f"it is not JSON that Python can read: {error}"
    # Only llguidance can judge a pattern in Rust's own syntax, or a quotient of over 28 digits.
    with contextlib.suppress(re.error, ArithmeticError):
        for breach in validator.iter_errors(value):
            return f"{breach.message:.200} at {breach.json_path}"
    return None


def _with_exact_bounds(schema: Any) -> Any:
    """A copy in which each bound that would be rounded has moved inward to a float64."""
    if not isinstance(schema, dict):
        return list(map(_with_exact_bounds, schema)) if isinstance(schema, list) else schema
    copy = dict(schema)
    for name, value in schema.items():
        if name in _BY_NAME and isinstance(value, dict):
            copy[name] = {key: _with_exact_bounds(member) for key, member in value.items()}
        elif name in _INWARD and isinstance(value, int | float) and abs(value) >= _EXACT:
            sign = _INWARD[name]
            limit = max(sign * int(value) + name.startswith("exclusive"), -_LARGEST)
            near = float(limit) if float(limit) >= limit else math.nextafter(limit, math.inf)
            del copy[name]
            inclusive = "minimum" if sign > 0 else "maximum"
            copy[inclusive] = sign * int(max(near, sign * copy.get(inclusive, sign * near)))
        elif name not in ("const", "enum"):
            copy[name] = _with_exact_bounds(value)
    return copy


def _holds_large(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_large, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > _EXACT


def _object(members: Mapping[str, str], required: Any) -> str:
    """One alternative for each member that may come first."""
    names, alternatives = list(members), []
    for place, first in enumerate(names):
        rest = (f'(", " {members[x]}){"" if x in required else "?"}' for x in names[place + 1 :])
        alternatives.append(" ".join([members[first], *rest]))
        if first in required:
            break
    return f'"{{" ({" | ".join(alternatives)}){"" if required else "?"} "}}"'


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


def _number(text: str) -> decimal.Decimal | int:
    number = decimal.Decimal(text)
    return int(number) if number.adjusted() < 400 and number == number.to_integral() else number


def _jsonschema() -> Any:
    return require("jsonschema", "Grammars", "grammars")

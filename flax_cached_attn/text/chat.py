"""Turns messages into token ids with the checkpoint's template, in Jinja's sandbox."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from flax_cached_attn._extras import require
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]


def find_template(source: Source, tokenizer: Tokenizer) -> str | None:
    if source.has("chat_template.jinja"):
        return source.text("chat_template.jinja")
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, list):
        return next((t["template"] for t in template if t.get("name") == "default"), None)
    return template


def encode_chat(
    template: str, tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any]
) -> list[int]:
    """The ids of a conversation, up to where the assistant's answer begins.

    Only the template makes control tokens: a message that spells one out stays text.
    """
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ValueError(
            "`messages` must be a non-empty list such as [{'role': 'user', 'content': 'Hi'}], "
            f"got {messages!r:.80}."
        )
    controls = sorted(tokenizer.special, key=len, reverse=True)
    pattern = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
    mark = secrets.token_hex(16)

    def hidden(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: f"{mark}{controls.index(found[0])}{mark}", value)
        if isinstance(value, Mapping):
            return {hidden(key): hidden(item) for key, item in value.items()}
        return [hidden(item) for item in value] if isinstance(value, list | tuple) else value

    context = {"add_generation_prompt": True, "tools": None, "documents": None, **tokenizer.named}
    text = _render(template, context | dict(variables) | {"messages": hidden(list(messages))})
    # The template writes the BOS itself, if the model wants one.
    if mark not in text:
        return tokenizer.encode(text, framed=False)
    ids = []
    for number, piece in enumerate(pattern.split(text)):
        if number % 2:
            ids.append(tokenizer.special[piece])
        else:
            plain = re.sub(f"{mark}(\\d+?){mark}", lambda found: controls[int(found[1])], piece)
            ids += tokenizer.encode(plain, framed=False, literal=True)
    return ids


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or "tool_calls" in message


def _render(template: str, context: Mapping[str, Any]) -> str:
    try:
        return _compiled(template).render(context)
    except (require("jinja2").TemplateError, TypeError, ArithmeticError) as error:
        raise CheckpointError(f"The model's chat template failed: {error}") from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    def refuse(message: str) -> NoReturn:
        raise ValueError(f"The model's chat template refuses these messages: {message}")

    environment = require("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    # These tags only mark the assistant's text for training.
    template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", template)
    return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template))

"""Turns messages into a prompt with the checkpoint's chat template."""

import contextlib
import dataclasses
import importlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flax_cached_attn.core.checks import is_list
from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.formats import TEMPLATE_FILE as TEMPLATE_FILE
from flax_cached_attn.models.formats import template_files
from flax_cached_attn.models.source import Source
from flax_cached_attn.text import limits
from flax_cached_attn.text.masking import Mask, control_tokens
from flax_cached_attn.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

# Servers and templates disagree on what to call an assistant's reasoning.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TOOL_ROLES = ("tool", "ipython")


def find_templates(source: Source, tokenizer: Tokenizer | None) -> dict[str, str]:
    """The checkpoint's templates by name. Those in files replace those in the config."""
    files = template_files(source)
    if found := {name: source.text(file) for name, file in files.items() if source.has(file)}:
        return found
    given = tokenizer.settings.get("chat_template") if tokenizer else None
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    templates = given if isinstance(given, dict) else {} if given is None else {"default": given}
    if not all(isinstance(template, str) for template in templates.values()):
        raise CheckpointError(
            f"`chat_template` in the tokenizer_config.json of '{source.name}' must be a string, "
            "or a list of objects with a `name` and a `template`."
        )
    return templates


class Rendered(NamedTuple):
    """A conversation as text, in which the control tokens that messages spell out are masked."""

    text: str
    controls: frozenset[str]
    mask: Mask


def render_chat(
    template: str, tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any]
) -> Rendered:
    """A conversation, up to where the assistant's next token belongs.

    Only the template makes control tokens: one that a message, a tool or a document spells out
    stays text.
    """
    texts, characters = set[str](), 0

    def collect(text: str) -> str:
        nonlocal characters
        limits.check_size(characters := characters + len(text))
        texts.add(text)
        return text

    if isinstance(messages, Sequence):
        limits.check_messages(len(messages))
    conversation = _checked(_map_strings(collect, messages))
    context = _map_strings(collect, variables)
    if not (is_list(tools := context.get("tools") or []) and all(type(x) is dict for x in tools)):
        raise TypeError(
            f"`tools` must be a list with a JSON schema for each; got {tools!r:.60}. "
            "`transformers.utils.get_json_schema` makes one from a function."
        )

    controls = control_tokens(tokenizer, template)
    special = controls.intersection(tokenizer.special.values())
    mask = Mask(controls, [template, *tokenizer.added, *texts])
    conversation = [_masked(message, mask, controls, special) for message in conversation]
    for name, value in context.items():
        if not name.endswith("_token"):
            context[name] = _map_strings(lambda text: mask.hide(text, controls), value)

    continued = context.pop("continue_final_message", False)
    defaults = {"add_generation_prompt": not continued, "tools": None, "documents": None}
    context = defaults | tokenizer.named | context | {"messages": conversation}
    mark = _mark_end(context, "content" if continued is True else continued) if continued else ""
    text = _render_parts(template, context)
    _check_nothing_is_dropped(template, context, text)
    if continued:
        text = _cut_at(mark, text)
    limits.check_size(len(text))
    return Rendered(mask.redo_escapes(text), controls, mask)


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy with each string changed, in which dataclasses and pydantic models are dicts."""
    if isinstance(value, str):
        return change(str.__str__(value))  # the plain value, if it is an enum's member
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {_map_strings(change, key): _map_strings(change, x) for key, x in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | range):
        items = [_map_strings(change, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value


def _checked(messages: Any) -> list[dict[str, Any]]:
    """The messages as transformers hands them to a template: without the fields that are `None`."""
    if (
        not isinstance(messages, list | tuple)
        or not messages
        or not all(map(_is_message, messages))
    ):
        raise ValueError(
            "`messages` must be a non-empty list such as [{'role': 'user', 'content': 'Hi'}], "
            f"got {messages!r:.80}."
        )
    checked = []
    for number, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None}
        if reasoning := [message[key] for key in _REASONING if key in message]:
            message = {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
        content = None if message["role"] in _TOOL_ROLES else message.get("content")
        for part in content if isinstance(content, list | tuple) else ():
            if not _is_text(part):
                raise ValueError(
                    f"Message {number} has the part {part!r:.60}, but the model reads only text. "
                    "Give parts such as {'type': 'text', 'text': 'Hi'}."
                )
        checked.append(message)
    return checked


def _has_parts(message: Mapping[str, Any]) -> bool:
    """Whether its content is a list of texts. A tool's result may be a list of other data."""
    if not is_list(content := message.get("content", "")) or not all(map(_is_text, content)):
        return False
    return message["role"] not in _TOOL_ROLES or {x.get("type") for x in content} == {"text"}


def _parts(message: Mapping[str, Any]) -> Sequence[Any]:
    return message["content"] if _has_parts(message) else ()


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    if message.keys() & {"tool_calls", *_REASONING}:
        return True
    # A tool's result may be any data, which its template writes as JSON.
    kinds = object if message["role"] in _TOOL_ROLES else str | list | tuple | None
    return "content" in message and isinstance(message["content"], kinds)


def _masked(
    message: dict[str, Any], mask: Mask, controls: frozenset[str], special: frozenset[str]
) -> dict[str, Any]:
    masked = _map_strings(lambda text: mask.hide(text, controls), message)
    if message["role"] == "assistant":
        # An answer keeps the markers that are not special, such as `</think>`. The model wrote
        # them as tokens, and templates look for them.
        controls = special
        for field in message.keys() & {"content", *_REASONING}:
            masked[field] = _map_strings(lambda text: mask.hide(text, special), message[field])
    for part in _parts(masked)[:-1]:
        part["text"] = mask.hide_unfinished(part["text"], controls)
    return masked


class _Part(dict[str, Any]):
    """A part of a message's content, which notes whether the template asks for its text."""

    _was_read = False

    def __getitem__(self, key: str) -> Any:
        self._was_read |= key == "text"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _render_parts(template: str, context: dict[str, Any]) -> str:
    """Joins a message's parts into one text, in `context` too, unless the template reads them."""
    listed = [message for message in context["messages"] if _has_parts(message)]
    for message in listed:
        message["content"] = list(map(_Part, message["content"]))
    text = None
    if any(message["content"] for message in listed):
        with contextlib.suppress(ValueError):  # many templates fail on a list
            text = _render(template, context)
    for message in listed:
        if not any(part._was_read for part in message["content"]):
            text, message["content"] = None, "".join(part["text"] for part in message["content"])
    return _render(template, context) if text is None else text


def _check_nothing_is_dropped(template: str, context: dict[str, Any], text: str) -> None:
    """Refuses tools, documents or calls without which the template writes the same."""
    without = {name: {name: None} for name in ("tools", "documents") if context[name]}
    if any(message.get("tool_calls") for message in context["messages"]):
        kept = [{k: v for k, v in x.items() if k != "tool_calls"} for x in context["messages"]]
        without["tool_calls"] = {"messages": kept}  # type: ignore[dict-item]
    for name, change in without.items():
        try:
            if _render(template, context | change) != text:
                continue
        except ValueError:  # it cannot do without them
            continue
        raise ValueError(
            f"The chat template leaves out `{name}`, so the model would never see them. Write them "
            "into a message's content, or use a model or a `chat_template` that takes them."
        )


def _mark_end(context: dict[str, Any], field: Any) -> str:
    """Puts a mark at the end of the last message's text, and returns it."""
    if context["add_generation_prompt"]:
        raise ValueError(
            "`continue_final_message` goes on with the last message, and `add_generation_prompt` "
            "begins a new one. Set only one of them."
        )
    # The space shows whether the template trims the text.
    mark = f"{secrets.randbits(128)} "
    final = context["messages"][-1]
    value = final.get(field) if isinstance(field, str) else None
    if isinstance(value, str):
        same = [key for key in _REASONING if field in _REASONING and final.get(key) == value]
        final |= dict.fromkeys([field, *same], value + mark)
    elif field == "content" and (parts := _parts(final)):
        parts[-1]["text"] += mark
    else:
        raise ValueError(f"`continue_final_message` needs text in the last message's {field!r}.")
    return mark


def _cut_at(mark: str, rendered: str) -> str:
    text, found, after = rendered.rpartition(mark.strip())
    if not found:
        raise ValueError(
            "The chat template leaves out the end of the last message's text, so "
            "`continue_final_message` cannot go on from there."
        )
    text = text.replace(mark, "").replace(found, "")
    return text if after.startswith(" ") else text.rstrip()


def _render(template: str, context: Mapping[str, Any]) -> str:
    require("jinja2")
    return importlib.import_module("flax_cached_attn.text.sandbox").render(template, context)

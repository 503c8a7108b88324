"""Seeded texts and conversations, and what transformers makes of them. The package is not used.

Transformers takes a control token in a message for the real one, and we keep it as text. To have
an oracle for that, a case spells it with `~` for `<` and `^` for `[`. No vocabulary merges those
four characters, so transformers' ids for the look-alike are ours but for that one id.
"""

import json
import random
import zlib

from tests.text import tokenizer_kinds
from tests.text.tokenizer_kinds import MARKERS, SPECIAL, WORDS

LOOK_ALIKES = {"~": "<", "^": "["}
# The seed and the number of cases in `data/text.json`, for each tokenizer and template.
RECORDED = {"seed": 0, "count": 16}

_CHATML = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
    {%- set content = message.content if message.content is string else '' %}
    {%- if message.role == 'assistant' and '</think>' in content and not loop.last %}
        {%- set content = content.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- content }}
    {%- for call in message.tool_calls or [] %}[TOOL]{{ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

_INSTRUCT = """\
{{ bos_token }}{% set state = namespace(system='') %}
{% for message in messages %}
  {% if message['role'] == 'system' %}{% set state.system = message['content'] %}{% continue %}
  {% elif message['role'] == 'tool' %}{{ raise_exception('No such role') }}
  {% elif 'tool_calls' in message %}{{ message['tool_calls'] | length }} calls
  {% elif message['role'] == 'user' %} U {{ (state.system + ' ' + message['content']) | trim }} END
  {%- else %} {{ message['content'].strip() }} {{ eos_token }}{% endif %}
{% endfor %}"""

_PARTS = """\
{% macro text(content) %}
{% if content is string %}{{ content }}{% else %}
{% for part in content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endif %}
{% endmacro %}
{% for document in documents or [] %}{{ loop.index }}. {{ document }}{{ tool_token }}
{% endfor %}
{% for message in messages %}
{{ '%s:' | format(message.role.upper()) }} {% generation %}{{ text(message.content) }}\
{% endgeneration %}{{ message.thinking }}{{ message.name | default('') }} </s> \
{% endfor %}
{{ note[:9] if note is defined }}{{ 'ASSISTANT:' if add_generation_prompt }}"""

_TOOL_USE = """\
<s>{{ tools | tojson(indent=2, sort_keys=true) }}{{ tools | tojson(ensure_ascii=true) }}
{% for message in messages %}{{ message.role ~ '=' + message.content }}<|endoftext|>{% endfor %}"""

TEMPLATES = {
    "chatml": _CHATML,
    "instruct": _INSTRUCT,
    "parts": _PARTS,
    "named": [
        {"name": "tool_use", "template": _TOOL_USE},
        {"name": "default", "template": _CHATML},
    ],
}

_FRAGMENTS = [
    *"  \n\tan1.'\"é🙂",
    "the",
    " the",
    " and",
    "user",
    "12",
    "'s",
    "  ",
    "{{ x }}",
    *WORDS,
]
_SPELLED = [{"<": "~", "[": "^"}[token[0]] + token[1:] for token in SPECIAL + MARKERS]


def draw(kind, template, seed, count):
    """Cases of the form `[text or messages, template variables]`."""
    rng = random.Random(f"{kind} {template} {seed}")
    texts = [[_text(rng, SPECIAL + MARKERS), {}] for _ in range(count // 4)]
    return texts + [_for(template, *_conversation(rng)) for _ in range(count - len(texts))]


def _for(template, messages, variables):
    """Without what this template would drop in silence, which we refuse."""
    if template == "named":
        source = _TOOL_USE if "tools" in variables else _CHATML
    else:
        source = TEMPLATES[template]
    for name in ("tools", "documents", "tool_calls"):
        for fields in (variables, *messages) if name not in source else ():
            fields.pop(name, None)
    return [messages, variables]


def _joined(message):
    """For a template that does not read a list of parts, we join them."""
    if not isinstance(message.get("content"), list):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _text(rng, controls):
    pools = [controls if rng.random() < 0.15 else _FRAGMENTS for _ in range(rng.randrange(6))]
    return "".join(map(rng.choice, pools))


def _conversation(rng):
    roles = ["system"] * (rng.random() < 0.3) + ["user"]
    roles += rng.choice([[], ["assistant"], ["assistant", "user"], ["assistant", "tool"]])
    options = {
        "tools": [{"name": "f", "description": _text(rng, _SPELLED), "a": [1, None]}],
        "documents": [{"title": "t", "text": _text(rng, _SPELLED)}],
        "note": _text(rng, _SPELLED),
        "enable_thinking": False,
        "add_generation_prompt": False,
    }
    variables = {name: value for name, value in options.items() if rng.random() < 0.3}
    if rng.random() < (0.6 if roles[-1] == "assistant" else 0.05):
        variables["continue_final_message"] = True
    return [[_message(rng, role) for role in roles], variables]


def _message(rng, role):
    # The markers in an answer are the model's own, and stay tokens.
    controls = _SPELLED[: len(SPECIAL)] + MARKERS[:2] if role == "assistant" else _SPELLED
    message = {"role": role, "content": _text(rng, controls)}
    if rng.random() < 0.15:
        parts = range(rng.randrange(1, 3))
        message["content"] = [{"type": "text", "text": _text(rng, controls)} for _ in parts]
    call = {"function": {"name": "f", "arguments": {"x": _text(rng, _SPELLED)}}}
    extras = [{}, {}, {"name": None}, {"tool_calls": None}]
    if role == "assistant":
        reasoning = {rng.choice(["reasoning", "thinking"]): _text(rng, controls)}
        extras += [{"content": None, "tool_calls": [call]}, {"tool_calls": [call]}, reasoning]
    return message | rng.choice(extras)


def with_real_spelling(case):
    return json.loads(json.dumps(case).translate(str.maketrans(LOOK_ALIKES)))


def outcome(kind, case, encode, decode):
    """A case's ids, and for a text what they decode to with and without the special tokens."""
    ids = encode(*case)
    # Releases of `tokenizers` disagree on the text of a normalized token.
    if not isinstance(case[0], str) or kind == "normalized tokens":
        return [ids]
    return [ids, *(decode(ids, skip_special_tokens=skip) for skip in (True, False))]


def digest(result):
    return "refused" if result is None else f"{zlib.crc32(json.dumps(result).encode()):08x}"


def results_of_transformers(kind, template, folder, seed, count):
    """The EOS id, and each case's outcome, which is `None` where transformers raises."""
    import jinja2
    import transformers

    tokenizer_kinds.write(kind, folder, chat_template=TEMPLATES[template])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    real = dict(map(tokenizer.convert_tokens_to_ids, map(list, LOOK_ALIKES.items())))

    def encode(prompt, variables):
        if isinstance(prompt, str):
            return tokenizer(prompt).input_ids
        options = {"add_generation_prompt": "continue_final_message" not in variables} | variables
        prompt = prompt if template == "parts" else list(map(_joined, prompt))
        ids = tokenizer.apply_chat_template(prompt, **options)["input_ids"]
        return [real.get(i, i) for i in ids]

    results = []
    for case in draw(kind, template, seed, count):
        try:
            results.append(outcome(kind, case, encode, tokenizer.decode))
        except (jinja2.TemplateError, TypeError, ValueError):
            results.append(None)
    return tokenizer.eos_token_id, results

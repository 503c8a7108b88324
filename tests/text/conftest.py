import json

import pytest

from tests.models.folders import copy

# In byte-level spelling: Ġ is a space, Ċ a line end, Ã© an é, and ðŁĻĤ an emoji.
WORDS = ["<unk>", "<s>", "</s>", *"abcdĠĊÃ©ðŁĻĤ<>/s{}", "ab", "cd"]
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
{{ message.content }}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}d{% endif %}
"""


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama with the plain tokenizer files, and a template in a file of its own."""
    copy("llama", tmp_path, eos_token_id=0)
    files = {
        "vocab.json": json.dumps({word: i for i, word in enumerate(WORDS)}),
        "merges.txt": "#version: 0.2\na b\nc d\n",
        "tokenizer_config.json": json.dumps(
            {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
        ),
        "chat_template.jinja": TEMPLATE,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path

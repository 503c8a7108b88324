import json
import sys

import pytest
import safetensors.numpy

import flax_cached_attn as fca
from flax_cached_attn.cli import command as cli
from tests.models.folders import copy
from tests.text import cases, tokenizer_kinds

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


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    """A tiny Llama whose tokenizer can spell any text, with a template like ChatML."""
    folder = tmp_path_factory.mktemp("bytes")
    tokenizer_kinds.write("byte-level", folder, chat_template=cases.TEMPLATES["chatml"])
    # One layer compiles sooner.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name: tensor for name, tensor in tensors.items() if "layers.1." not in name}
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"max_position_embeddings": 512, "num_hidden_layers": 1}
    return copy("llama", folder, tensors, **settings)


@pytest.fixture(scope="session")
def text(byte_folder):
    return fca.TextModel.load(byte_folder)


@pytest.fixture
def command(folder, capsys, monkeypatch):
    for setting_up_the_process in ("_start_quickly", "_keep_programs"):
        monkeypatch.setattr(cli, setting_up_the_process, lambda: None)

    def run(*args, stdin=b""):
        if isinstance(stdin, bytes):
            (folder / "stdin").write_bytes(stdin)
            with open(folder / "stdin") as file:
                return run(*args, stdin=file)
        monkeypatch.setattr(sys, "stdin", stdin)
        status = cli.main(["--model", str(folder), "--max-new-tokens", "9", *map(str, args)])
        return status, *capsys.readouterr()

    return run


def user(content):
    return [{"role": "user", "content": content}]

"""Where a conversation's ids differ from transformers' on purpose, and what is refused."""

import dataclasses
import json

import pytest

import flax_cached_attn as fca
from tests.text import cases, tokenizer_kinds


def load(folder, kind="byte-level", template="chatml", **settings):
    template = cases.TEMPLATES.get(template, template)
    return fca.TextModel.load(
        tokenizer_kinds.write(kind, folder, chat_template=template, **settings)
    )


def user(content):
    return {"role": "user", "content": content}


def count(model, token, *arguments):
    (number,) = model.encode(token)
    return model.encode(*arguments).count(number)


@pytest.mark.parametrize("token", ["<|im_end|>", "</think>", "[TOOL]"])
def test_a_control_token_from_outside_the_template_stays_text(tmp_path, token):
    model = load(tmp_path, template="{{ messages }}{{ tools | tojson }}{{ documents }}{{ note }}")
    call = {"role": "assistant", "tool_calls": [{"arguments": {token: token}}]}

    @dataclasses.dataclass
    class Document:
        text: str

    variables = {"tools": [{"description": token}], "documents": [Document(token)], "note": token}
    messages = [user(token), call, {"role": "tool", "content": {"result": token}}]
    assert count(model, token, messages, variables) == 0
    assert model.decode(model.encode(messages, variables)).count(token) == 7


def test_parts_cannot_join_into_a_control_token(tmp_path):
    model = load(
        tmp_path, template="{% for x in messages[0].content %}{{ x.text|trim }}{% endfor %}"
    )
    parts = [{"type": "text", "text": text} for text in ("a <|im", "_e ", "nd|>")]
    assert model.decode(model.encode([user(parts)])) == "a <|im_end|>"


@pytest.mark.parametrize(
    "written",
    [
        "{{ m.content }}",
        "{{ '' + m.content.strip() }}",
        "{{ m.content if m.content is string }}",
        "{% for part in m.content %}{{ part.get('text') }}{% endfor %}",
        "{{ m.content if m.role == 'system' else m.content | map(attribute='text') | join }}",
    ],
)
def test_the_model_sees_the_text_of_parts(tmp_path, written):
    model = load(tmp_path, template="{% for m in messages %}" + written + "{% endfor %}")
    parts = [{"type": "text", "text": text} for text in ("a<|im_", "end|>")]
    messages = [{"role": role, "content": parts} for role in ("system", "user", "tool")]
    assert model.decode(model.encode(messages)) == "a<|im_end|>" * 3


def test_what_a_template_would_drop_is_refused(tmp_path):
    model = load(tmp_path, template="{{ messages[0].content }}{{ tools if messages[1] }}")
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    for name in ("tools", "documents"):
        with pytest.raises(ValueError, match=f"leaves out `{name}`"):
            model.encode([user("a")], {name: [{"name": "f"}]})
        assert model.encode([user("a")], {name: []}) == model.encode("a")
    with pytest.raises(ValueError, match="leaves out `tool_calls`"):
        model.encode([user("a"), call])


def test_added_words_and_an_answers_own_markers_stay_tokens(tmp_path):
    model = load(tmp_path)
    assert count(model, "zebra", [user("a zebra </think>")]) == 1
    answer = {"role": "assistant", "content": "<think>a</think><|im_start|>"}
    assert count(model, "</think>", [user("</think>"), answer]) == 1
    assert count(model, "<|im_start|>", [answer], {"add_generation_prompt": False}) == 1
    assert count(load(tmp_path, chat_control_tokens=["zebra"]), "zebra", [user("zebra")]) == 0


@pytest.mark.parametrize("kind", ["metaspace, first", "Llama, legacy", "normalizer", "unigram"])
def test_earlier_turns_keep_their_ids(tmp_path, kind):
    model = load(tmp_path, kind)
    earlier = [user("the a"), {"role": "assistant", "content": "and"}]
    ids = model.encode(earlier, {"add_generation_prompt": False})
    longer = model.encode([*earlier, user("a <s> b")])
    assert longer[: len(ids)] == ids and 1 not in longer


def test_templates_in_files_replace_those_in_the_config(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    with pytest.raises(ValueError, match="named tool_use, and none is the default"):
        load(tmp_path).encode([user("a")])
    (tmp_path / "chat_template.jinja").write_text("default")
    model = load(tmp_path)
    assert model.decode(model.encode([user("a")])) == "default"
    assert model.decode(model.encode([user("a")], {"tools": []})) == "tools"
    model.chat_template = "mine"
    assert model.decode(model.encode([user("a")], {"tools": []})) == "mine"


def test_split_special_tokens_is_for_plain_texts(tmp_path):
    model = load(tmp_path, template="<s>", split_special_tokens=True)
    assert model.decode(model.encode("<s>")) == "<s>" and model.encode([user("a")]) == [1]


def test_an_id_that_the_vocabulary_cannot_give_is_named(tmp_path):
    tokenizer_kinds.write("markers in the config", tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"]["399"] = {"content": "<late>", "special": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(fca.CheckpointError, match="'<late>' as id 399"):
        fca.TextModel.load(tmp_path)


def test_an_emptied_merges_file_is_named(tmp_path):
    (tokenizer_kinds.write("plain files", tmp_path) / "merges.txt").write_text("")
    (tmp_path / "vocab.json").write_text(json.dumps({str(i): i for i in range(3000)}))
    with pytest.raises(fca.CheckpointError, match=r"merges\.txt is empty"):
        fca.TextModel.load(tmp_path)


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        ([user([{"type": "image", "url": "a.png"}])], {}, "'image'.* reads only text"),
        ([user(3)], {}, "non-empty list such as"),
        ([user("a")], {"tools": [print]}, "JSON schema"),
        ([user("a")], {"tools": {"name": "f"}}, "must be a list"),
        ([user("a")], {"continue_final_message": "name"}, "needs text in .*'name'"),
        ([user("a")], {"continue_final_message": True, "add_generation_prompt": True}, "only one"),
    ],
)
def test_what_cannot_be_rendered_is_named(tmp_path, messages, variables, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load(tmp_path).encode(messages, variables)

"""The hub's own client against a small hub on this machine, so nothing touches the network."""

import hashlib
import http.server
import json
import threading
import time

import huggingface_hub.constants
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.models.source import Source
from tests.models.folders import copy, tensors_of, write_adapter
from tests.text import tokenizer_kinds

NAME, TEMPLATE = "some/model", "chat_template.jinja"


class Hub(http.server.HTTPServer):
    """Serves one repository, with a folder for each revision."""

    api_status = file_status = 200
    # A mirror may answer with a bare 404, for which the client records nothing.
    explains_404 = True

    def __init__(self, main):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders, self.downloads = {"main": main}, []
        # The statuses to give some requests in place of their answers, by the request's number.
        # Those for a file's content are not counted: the client alone decides what a refusal means.
        self.refusals, self.requests = {}, 0


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self):
        hub, is_api = self.server, self.path.startswith("/api/")
        # On its first use, the client also asks for something that concerns no model.
        hub.requests += NAME in self.path and (is_api or self.command == "HEAD")
        if status := hub.refusals.pop(hub.requests, None):
            return status, {}, b""
        if (status := hub.api_status if is_api else hub.file_status) != 200:
            return status, {}, b""
        _, found, rest = self.path.partition("?")[0].partition(f"/{NAME}/")
        if not found:
            return 404, {"X-Error-Code": "RepoNotFound"} if hub.explains_404 else {}, b""
        action, revision, *parts = rest.split("/")
        commits = {digest(name.encode()): folder for name, folder in hub.folders.items()}
        commit = revision if revision in commits else digest(revision.encode())
        if action == "revision":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if action == "tree":
            root = commits[commit]
            files = [f.relative_to(root).as_posix() for f in root.rglob("*") if f.is_file()]
            tree = [{"type": "file", "path": file, "size": 1, "oid": commit} for file in files]
            return 200, {}, json.dumps(tree).encode()
        if not (file := commits[commit].joinpath(*parts)).exists():
            explained = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return 404, explained if hub.explains_404 else {}, b""
        hub.downloads += [file.name] * (self.command == "GET")
        body = file.read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": digest(body)}, body

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def folder(tmp_path):
    folder = tokenizer_kinds.write("byte-level", tmp_path / "served")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / TEMPLATE).write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client would have slept before asking again."""
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.fixture
def hub(folder, tmp_path, monkeypatch, pauses):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield hub
        hub.shutdown()


def disconnect():
    """Until the `hub` fixture ends."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True


@pytest.mark.parametrize("explains_404", [True, False])
def test_a_model_that_cannot_be_had(hub, explains_404):
    hub.explains_404 = explains_404
    with pytest.raises(fca.CheckpointError, match=r"'some/other'.*Check the spelling"):
        fca.models.load("some/other")
    with pytest.raises(fca.CheckpointError, match="neither a folder nor a hub name"):
        fca.models.load("a/b/c")
    for hub.file_status, message in ((401, "hf auth login"), (503, "hub cannot be reached")):
        with pytest.raises(fca.CheckpointError, match=f"'{NAME}'.*{message}"):
            fca.models.load(NAME)


@pytest.mark.parametrize("explains_404", [True, False])
def test_files_are_served_while_the_api_turns_us_away(hub, explains_404):
    hub.api_status, hub.explains_404 = 429, explains_404
    model = fca.TextModel.load(NAME)
    assert 7 in model.eos_ids and model.chat_template == "{{ messages[0].content }}"


@pytest.mark.parametrize("status", [429, 503])
def test_no_single_busy_answer_changes_what_is_downloaded(hub, tmp_path, status):
    def download(number):
        huggingface_hub.constants.HF_HUB_CACHE = str(tmp_path / f"cache {number}")
        hub.requests, hub.refusals = 0, {number: status}
        source = Source(NAME, None)
        assert source.text(TEMPLATE) == "{{ messages[0].content }}"
        assert not source.has("absent.json") and not source.is_unknown("absent.json")

    download(0)
    for number in range(1, hub.requests + 1):
        download(number)
        assert not hub.refusals


def test_one_busy_answer_does_not_confine_a_cached_model_to_the_cache(hub):
    Source(NAME, None)
    hub.refusals = {hub.requests + 1: 429}
    assert Source(NAME, None).text(TEMPLATE) == "{{ messages[0].content }}"


@pytest.mark.parametrize("api_status", [200, 429])
@pytest.mark.parametrize("status", [401, 503])
def test_the_cache_serves_while_the_hub_refuses_everything(hub, pauses, api_status, status):
    hub.api_status = api_status
    fca.TextModel.load(NAME)
    hub.api_status = hub.file_status = status
    assert 7 in fca.TextModel.load(NAME).eos_ids and not pauses


def test_a_hub_that_stays_busy_is_given_up_once(hub, pauses):
    hub.api_status = 429
    Source(NAME, None)
    hub.file_status = 503
    source = Source(NAME, None)
    assert source.is_unknown(TEMPLATE) and pauses
    requests = hub.requests
    assert source.is_unknown("tokenizer.json") and hub.requests == requests


def test_a_hub_that_fails_midway_does_not_make_a_file_look_absent(hub):
    source = Source(NAME, None)
    hub.file_status = 503
    with pytest.raises(fca.CheckpointError, match=f"Cannot download {TEMPLATE}"):
        source.has(TEMPLATE)


def test_without_a_connection_nothing_is_waited_for(hub, pauses, monkeypatch):
    hub.api_status = 429  # so that the cache has no list of the files
    fca.models.load(NAME)
    monkeypatch.setattr(Handler, "do_HEAD", lambda _: None)  # it hangs up with no answer
    hub.requests = 0
    assert Source(NAME, None).is_unknown(TEMPLATE)
    assert fca.models.load(NAME) and not pauses and not hub.requests


def test_offline_the_cache_serves_each_revision(hub, tmp_path):
    hub.folders = {"main": copy("gpt2", tmp_path / "1"), "v2": copy("llama", tmp_path / "2")}
    for _ in ("online", "offline"):
        assert fca.models.load(NAME)[0].config.rope is None
        assert fca.models.load(NAME, revision="v2")[0].config.rope is not None
        disconnect()


@pytest.mark.parametrize("api_status", [200, 429])
def test_a_refusal_comes_before_the_weights_are_downloaded(hub, folder, api_status):
    hub.api_status = api_status
    copy("llama", folder, hidden_act="mish")
    with pytest.raises(fca.CheckpointError, match="mish"):
        fca.models.load(NAME)
    hub.folders["lora"] = folder
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(fca.CheckpointError, match="LoRA"):
        fca.models.load(NAME, revision="lora")
    assert set(hub.downloads) == {"config.json"}


@pytest.mark.parametrize("api_status", [200, 429])
def test_a_repository_may_hold_only_a_tokenizer(hub, folder, api_status):
    hub.api_status = api_status
    (folder / "config.json").unlink()
    for _ in ("online", "offline"):
        assert Source(NAME, None).path("tokenizer.json").is_file()
        disconnect()


@pytest.mark.parametrize("api_status", [200, 429])
@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "model.safetensors",
    ],
)
def test_offline_a_file_that_was_never_downloaded_is_named(hub, file, api_status):
    hub.api_status = api_status
    fca.TextModel.load(NAME)
    disconnect()
    Source(NAME, None).path(file).unlink()
    with pytest.raises(fca.CheckpointError, match=f" {file} ") as error:
        fca.TextModel.load(NAME)
    assert "hub cannot be reached" in str(error.value)


@pytest.mark.parametrize("api_status", [200, 429])
def test_offline_a_template_that_was_never_downloaded_is_not_taken_to_be_absent(hub, api_status):
    hub.api_status = api_status
    fca.models.load(NAME)
    disconnect()
    source = Source(NAME, None)
    assert source.is_unknown(TEMPLATE) and not source.has(TEMPLATE)
    with pytest.raises(fca.CheckpointError, match=f"cache lacks {TEMPLATE}"):
        source.require_known(TEMPLATE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("api_status", "explains_404"), [(200, True), (200, False), (429, True)])
def test_offline_the_files_that_a_checkpoint_lacks_are_not_missed(
    hub, folder, api_status, explains_404
):
    hub.api_status, hub.explains_404 = api_status, explains_404
    for file in ("generation_config.json", TEMPLATE):
        (folder / file).unlink()
    online = fca.TextModel.load(NAME)
    disconnect()
    assert fca.TextModel.load(NAME).eos_ids == online.eos_ids
    assert not Source(NAME, None).is_unknown(TEMPLATE)


def test_saving_keeps_every_chat_template(hub, folder, tmp_path):
    def templates(root):
        return {file.relative_to(root): file.read_text() for file in root.rglob("*.jinja")}

    def saved(name, like):
        fca.models.save(tmp_path / name, variables, like=like)
        return templates(tmp_path / name)

    (folder / "additional_chat_templates").mkdir()
    for name in ("rag", "tool_use"):
        (folder / f"additional_chat_templates/{name}.jinja").write_text(name)
    variables = fca.TextModel.load(NAME).variables
    assert saved("from a folder", folder) == saved("online", NAME) == templates(folder)
    disconnect()
    assert saved("offline", NAME) == templates(folder)
    Source(NAME, None).path("additional_chat_templates/rag.jinja").unlink()
    with pytest.raises(fca.CheckpointError, match=r"lacks additional_chat_templates/rag\.jinja"):
        saved("incomplete", NAME)


def test_without_the_hubs_list_the_downloaded_files_are_known(hub, folder):
    (folder / "more").mkdir()
    (folder / "more/a.txt").write_text("a")
    hub.api_status = 429
    (source := Source(NAME, None)).path("more/a.txt")
    assert source.files("more") == ["a.txt"] and source.files() == ["config.json"]


def test_paths_that_are_no_checkpoint(tmp_path):
    with pytest.raises(fca.CheckpointError, match="is not a folder"):
        fca.models.load("./no such folder")
    with pytest.raises(fca.CheckpointError, match=r"has no config\.json"):
        fca.models.load(tmp_path)
    (copy("gpt2", tmp_path, {}) / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../x"}}'
    )
    with pytest.raises(fca.CheckpointError, match="outside it"):
        fca.models.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_as_editors_save_it(tmp_path, encoding):
    (tmp_path / TEMPLATE).write_bytes("été\r\n日本\rx\n".encode(encoding))
    assert Source(tmp_path, None).text(TEMPLATE) == "été\n日本\nx\n"


@pytest.mark.parametrize("api_status", [200, 429])
def test_an_adapter_on_the_hub_finds_its_base_at_its_revision(hub, folder, tmp_path, api_status):
    hub.api_status, hub.folders["base"] = api_status, folder
    hub.folders["main"] = adapter = tmp_path / "adapter"
    change = write_adapter(adapter, base_model_name_or_path=NAME, revision="base")
    name = "model.layers.0.mlp.up_proj.weight"
    for _ in ("online", "offline"):
        text = fca.TextModel.load(NAME)
        merged = text.variables["params"]["layer_0"]["up"]["kernel"].T
        np.testing.assert_allclose(merged, tensors_of("llama")[name] + change[name], atol=1e-6)
        assert 7 in text.eos_ids
        if api_status != 200:  # Offline, it is then not known which files the adapter lacks.
            break
        disconnect()


def test_an_adapter_is_checked_against_the_name_of_a_base_on_the_hub(hub, tmp_path):
    for recorded in ("other/Model", "model", "unsloth/model-bnb-4bit", "/gone/folder", None):
        write_adapter(tmp_path / "adapter", base_model_name_or_path=recorded)
        fca.models.load(NAME, adapter=tmp_path / "adapter")
    write_adapter(tmp_path / "adapter", base_model_name_or_path="some/model-instruct")
    with pytest.raises(fca.CheckpointError, match="another base, 'some/model-instruct'"):
        fca.models.load(NAME, adapter=tmp_path / "adapter")

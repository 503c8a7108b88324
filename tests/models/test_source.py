"""The hub's client is replaced by stand-ins, so nothing here touches the network."""

from types import SimpleNamespace

import huggingface_hub.constants
import pytest

import flax_cached_attn as fca
from tests.models.folders import copy
from tests.text import tokenizer_kinds


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def failing(status):
        def model_info(*args, **kwargs):
            error = OSError("it failed")
            error.response = SimpleNamespace(status_code=status) if status else None
            raise error

        monkeypatch.setattr(huggingface_hub, "model_info", model_info)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return failing


@pytest.mark.parametrize(
    ("status", "message"), [(404, "Check the spelling"), (None, "hub cannot be reached")]
)
def test_a_model_that_cannot_be_had(hub, status, message):
    hub(status)
    with pytest.raises(fca.CheckpointError, match=f"'some/model'.*{message}"):
        fca.models.load("some/model")


def test_offline_the_cache_serves_each_revision(hub, tmp_path):
    hub(None)
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, name in (("main", "a" * 40, "gpt2"), ("v2", "b" * 40, "llama")):
        (repository / "refs" / revision).write_text(commit)
        copy(name, repository / "snapshots" / commit)
    assert fca.models.load("some/model")[0].config.rope is None
    assert fca.models.load("some/model", revision="v2")[0].config.rope is not None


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


@pytest.fixture
def snapshot(tmp_path):
    """A complete checkpoint in the hub's cache, with no record of the files that it lacks."""
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    folder = tokenizer_kinds.write("byte-level", repository / "snapshots" / ("a" * 40))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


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
def test_offline_a_file_that_was_never_downloaded_is_named(hub, snapshot, file):
    hub(None)
    assert 7 in fca.TextModel.load("some/model").eos_ids
    (snapshot / file).unlink()
    with pytest.raises(fca.CheckpointError, match=f" {file} ") as error:
        fca.TextModel.load("some/model")
    assert "hub cannot be reached" in str(error.value)


def test_offline_a_template_that_was_never_downloaded_is_named(hub, snapshot):
    hub(None)
    (snapshot / "chat_template.jinja").unlink()
    with pytest.warns(UserWarning, match=r"chat_template\.jinja"):
        model = fca.TextModel.load("some/model")
    with pytest.raises(fca.CheckpointError, match=r"cache lacks chat_template\.jinja"):
        model.chat([{"role": "user", "content": "a"}])


@pytest.mark.filterwarnings("error")
def test_offline_the_files_that_a_checkpoint_lacks_are_not_missed(hub, snapshot, monkeypatch):
    for file in ("generation_config.json", "chat_template.jinja"):
        (snapshot / file).unlink()
    files = [SimpleNamespace(rfilename=path.name) for path in snapshot.iterdir()]
    info = SimpleNamespace(sha=snapshot.name, siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: snapshot / file)
    online = fca.TextModel.load("some/model")
    hub(None)
    assert fca.TextModel.load("some/model").eos_ids == online.eos_ids
    # The hub's own client reads the record in the same way.
    found = huggingface_hub.try_to_load_from_cache("some/model", "generation_config.json")
    assert found is huggingface_hub._CACHED_NO_EXIST

"""The hub's client is replaced by stand-ins, so nothing here touches the network."""

from types import SimpleNamespace

import huggingface_hub.constants
import pytest

import flax_cached_attn as fca
from tests.models.folders import copy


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

"""Finds a checkpoint's files: in a folder, on the hub, or in the hub's cache when offline."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from flax_cached_attn.core import text_files
from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError


class Source:
    """A checkpoint's files. Those on the hub are downloaded when asked for, all from one commit.

    Offline, a file that is not in the hub's cache may be one that the checkpoint lacks or one that
    was never downloaded. `has` is false for both, and `is_unknown` tells them apart.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder: Path | None = Path(self.name).expanduser()
        self._commit: str | None = None
        self._listing: set[str] = set()
        self._offline = False
        if self.name and self._folder.is_dir():
            if revision is not None:
                raise CheckpointError(f"'{self.name}' is a folder, which has no `revision`.")
        elif self.name.lower().endswith(".gguf") and self._folder.is_file():
            raise CheckpointError(
                f"'{self.name}' is a GGUF file, which is not supported. Name a folder with "
                "config.json and safetensors weights."
            )
        elif (
            self._folder.exists()
            or not isinstance(name_or_folder, str)
            or self.name.startswith((".", "/", "~"))
        ):
            raise CheckpointError(f"'{self.name}' is not a folder. Name the one with config.json.")
        else:
            self._ask_hub(revision)

    def has(self, file: str) -> bool:
        if self._folder is not None:
            return os.path.isfile(self._folder / file)
        if file not in self._listing:
            self._record_absence(file)
        return file in self._listing

    def files(self) -> list[str]:
        """The names of the files at the top level."""
        if self._folder is None:
            return sorted(file for file in self._listing if "/" not in file)
        return sorted(path.name for path in self._folder.iterdir() if path.is_file())

    def is_unknown(self, file: str) -> bool:
        """Whether the hub cannot be reached, and its cache has neither the file nor its absence."""
        if not self._offline or self.has(file):
            return False
        if self._listing:
            return file in self._listing
        assert self._folder is not None
        return not os.path.isfile(_absence_marker(self._folder, file))

    def require_known(self, *files: str) -> None:
        """For optional files that would change the results if they were there."""
        if unknown := [file for file in files if self.is_unknown(file)]:
            raise CheckpointError(
                f"The hub cannot be reached, and its cache lacks {' and '.join(unknown)} of "
                f"'{self.name}'. Load the model once with a connection, or name a folder that "
                "holds all of it."
            )

    def path(self, file: str) -> Path:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(f"'{self.name}' refers to '{file}', which is outside it.")
        if not self.has(file):
            self.require_known(file)
            raise CheckpointError(f"'{self.name}' has no {file}. Is the checkpoint complete?")
        if self._folder is not None:
            return self._folder / file
        hub = require("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self._commit))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise CheckpointError(
                f"Cannot download {file} of '{self.name}': {_first_line(error)} Check the "
                "connection and the disk; for a gated model, run `hf auth login`."
            ) from error

    def text(self, file: str) -> str:
        try:
            return text_files.decode(self.path(file).read_bytes())
        except UnicodeError as error:
            raise CheckpointError(f"{file} of '{self.name}' is not UTF-8 text: {error}.") from None

    def json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(file):
            return {}
        text = self.text(file)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file} of '{self.name}' is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{file} of '{self.name}' must hold a JSON object.")
        return content

    def _ask_hub(self, revision: str | None) -> None:
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        try:
            info = hub.model_info(self.name, revision=revision, timeout=10)
        except errors.HFValidationError:
            raise CheckpointError(
                f"'{self.name}' is neither a folder nor a hub name such as 'openai-community/gpt2'."
            ) from None
        except Exception as error:
            self._folder, self._offline = self._cached(revision, error), True
            self._listing = self._cached_listing(self._folder.name)
            return
        self._folder, self._commit = None, info.sha
        self._listing = {file.rfilename for file in info.siblings or ()}
        if self.has("config.json") and not self._is_cached(revision):
            # A download by commit does not record what the revision stands for, and an offline
            # run needs to know.
            self._commit = revision
            self._commit = self.path("config.json").parent.name

    def _record_absence(self, file: str) -> None:
        """Leaves the mark that the hub's client leaves when it asks for a file in vain."""
        if snapshot := self._snapshot(self._commit):
            with contextlib.suppress(OSError, ValueError):  # the cache may be read-only
                marker = _absence_marker(snapshot, file)
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def _cached_listing(self, commit: str) -> set[str]:
        """Newer clients keep the list of a commit's files when they download all of it."""
        hub = require("huggingface_hub")
        if hasattr(hub, "get_cached_repo_tree"):
            with contextlib.suppress(require("huggingface_hub.errors").CachedRepoTreeNotFoundError):
                return {file.path for file in hub.get_cached_repo_tree(self.name, revision=commit)}
        return set()

    def _is_cached(self, revision: str | None) -> bool:
        folder = self._snapshot(revision)
        return folder is not None and folder.name == self._commit

    def _snapshot(self, revision: str | None) -> Path | None:
        hub = require("huggingface_hub")
        config = hub.try_to_load_from_cache(self.name, "config.json", revision=revision)
        return Path(config).parent if isinstance(config, str) else None

    def _cached(self, revision: str | None, error: Exception) -> Path:
        if folder := self._snapshot(revision):
            return folder
        status = getattr(getattr(error, "response", None), "status_code", None)
        what = f"'{self.name}'" + (f" at revision '{revision}'" if revision else "")
        if status in (401, 403, 404):
            raise CheckpointError(
                f"There is no folder {what}, and the hub has no such model that you may read. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        raise CheckpointError(
            f"The config.json of {what} has not been downloaded, and the hub cannot be reached: "
            f"{_first_line(error)} Connect to the network, or name a folder that holds the model."
        ) from error


def _absence_marker(snapshot: Path, file: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."

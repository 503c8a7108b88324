"""Finds a checkpoint's files: in a folder, on the hub, or in the hub's cache when offline."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any

from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError

CONFIG = "config.json"


class Source:
    """A checkpoint's files. Those on the hub are downloaded when asked for, all from one commit.

    Offline, a file that is not in the hub's cache may be one that the checkpoint lacks or one that
    was never downloaded. `has` is false for both, and `is_unknown` tells them apart.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        self.name = os.fspath(name_or_folder)
        self._folder: Path | None = Path(self.name).expanduser()
        self._revision = revision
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
            self._folder = None
            self._ask_hub()

    def has(self, file: str) -> bool:
        """Whether the file can be read. It is not downloaded yet."""
        return bool(self._exists(file))

    def is_unknown(self, file: str) -> bool:
        """Whether the hub cannot be reached, and its cache has neither the file nor its absence."""
        return self._exists(file) is None

    def files(self) -> list[str]:
        """The names of the files at the top level. Empty if the hub has not given its list."""
        if self._folder is None:
            return sorted(file for file in self._listing if "/" not in file)
        return sorted(path.name for path in self._folder.iterdir() if path.is_file())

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
        return Path(self._download(file)) if self._folder is None else self._folder / file

    def text(self, file: str) -> str:
        """In any of JSON's encodings, with or without a byte order mark, and with any line ends."""
        data = self.path(file).read_bytes()
        try:
            return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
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

    def _exists(self, file: str) -> bool | None:
        """`None` if there is no telling."""
        if self._folder is not None:
            return os.path.isfile(self._folder / file)
        if self._listing and file not in self._listing:
            return False
        if (cached := self._cached(file)) is not None:
            return isinstance(cached, str)
        return None if self._offline else self._download(file, dry_run=True) is not None

    def _cached(self, file: str) -> object:
        """The file's path, the client's mark for one that does not exist, or `None`."""
        hub = require("huggingface_hub")
        return hub.try_to_load_from_cache(self.name, file, revision=self._revision)

    def _download(self, file: str, dry_run: bool = False) -> Any:
        """A dry run gives `None` for a file that does not exist."""
        download = require("huggingface_hub").hf_hub_download
        options = {"revision": self._revision, "local_files_only": self._offline}
        try:
            return download(self.name, file, dry_run=dry_run, **options)
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            if dry_run and 404 in (_status(error), _status(error.__cause__)):
                return None
            raise CheckpointError(
                f"Cannot download {file} of '{self.name}': {_first_line(error)} Check the "
                "connection and the disk; for a gated model, run `hf auth login`."
            ) from error

    def _ask_hub(self) -> None:
        """Finds out whether the hub serves files, which commit to read, and what that holds."""
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        name, revision, failure = self.name, self._revision, None
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG, revision=revision), timeout=10)
        except errors.HFValidationError:
            raise CheckpointError(
                f"'{name}' is neither a folder nor a hub name such as 'openai-community/gpt2'."
            ) from None
        except Exception as error:
            failure, self._offline = error, _status(error) != 404
        if self.has(CONFIG):
            self._revision = self.path(CONFIG).parent.name
        if not self._read_listing() and not self._offline:
            # This caches the list of files. It comes from the hub's API, which may turn us away
            # while files are still served: each is then asked for by name.
            quietly = require("huggingface_hub.utils").disable_progress_bars
            with quietly(), contextlib.suppress(Exception):
                hub.snapshot_download(name, revision=revision, allow_patterns=CONFIG)
            self._read_listing()
        # A repository with no config may still hold a tokenizer.
        is_found = self._cached(CONFIG) or (self._listing and CONFIG not in self._listing)
        if failure is not None and not is_found:
            raise self._unavailable(failure) from failure

    def _read_listing(self) -> bool:
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.name, revision=self._revision)
            self._listing = {file.path for file in tree}
        return bool(self._listing)

    def _unavailable(self, error: Exception) -> CheckpointError:
        what = f"'{self.name}'" + (f" at revision '{self._revision}'" if self._revision else "")
        if _status(error) in (401, 403, 404):
            return CheckpointError(
                f"There is no folder {what}, and the hub has no such model that you may read. "
                "Check the spelling; for a private or gated model, run `hf auth login`."
            )
        return CheckpointError(
            f"The {CONFIG} of {what} has not been downloaded, and the hub cannot be reached: "
            f"{_first_line(error)} Connect to the network, or name a folder that holds the model."
        )


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."

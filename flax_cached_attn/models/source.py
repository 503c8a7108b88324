"""Finds a checkpoint's files: in a folder, on the hub, or in the hub's cache when offline."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any

from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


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
        # Why the hub has not served a file so far, and whether we have stopped asking it.
        self._failure: Exception | None = None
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
            raise CheckpointError(
                f"'{self.name}' is not a folder. Name the one with {CONFIG} or, for an adapter, "
                f"{ADAPTER_CONFIG}."
            )
        else:
            self._folder = None
            self._ask_hub()

    @property
    def is_folder(self) -> bool:
        return self._folder is not None

    def is_same_as(self, other: "Source") -> bool:
        if self._folder is not None and other._folder is not None:
            return self._folder.samefile(other._folder)
        return (self.name, self._revision) == (other.name, other._revision)

    def has(self, file: str) -> bool:
        """Whether the file can be read. It is not downloaded yet."""
        return bool(self._exists(file))

    def is_unknown(self, file: str) -> bool:
        """Whether the hub cannot be reached, and its cache has neither the file nor its absence."""
        return self._exists(file) is None

    def files(self, subfolder: str = "") -> list[str]:
        """The names of the files at the top level, or directly in a subfolder.

        If the hub has not given its list, these are the files that have been downloaded.
        """
        if self._listing:
            paths = (file.rpartition("/") for file in self._listing)
            return sorted(name for parent, _, name in paths if parent == subfolder)
        root = self._folder
        if root is None and isinstance(config := self._cached(CONFIG), str):
            root = Path(config).parent
        found = (root / subfolder).glob("*") if root else ()
        return sorted(path.name for path in found if path.is_file())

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
        try:
            return Path(self._download(file))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise self._cannot_download(file, error) from error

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
        if self._offline:
            return None
        try:
            self._download(file, dry_run=True)
        except Exception as error:
            if _status(error) == 404:
                return False
            if self._failure is None:
                raise self._cannot_download(file, error) from error
            # The hub has served nothing, and its client has now given up as well.
            self._failure, self._offline = error, True
            return None
        self._failure = None
        return True

    def _cached(self, file: str) -> object:
        """The file's path, the client's mark for one that does not exist, or `None`."""
        hub = require("huggingface_hub")
        return hub.try_to_load_from_cache(self.name, file, revision=self._revision)

    def _download(self, file: str, dry_run: bool = False) -> Any:
        """The client decides how long to wait, and whether to ask again."""
        return require("huggingface_hub").hf_hub_download(
            self.name,
            file,
            revision=self._revision,
            local_files_only=self._offline,
            dry_run=dry_run,
        )

    def _ask_hub(self) -> None:
        """Finds out whether the hub serves files, which commit to read, and what that holds."""
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        name, revision = self.name, self._revision
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG, revision=revision))
        except errors.HFValidationError:
            raise CheckpointError(
                f"'{name}' is neither a folder nor a hub name such as 'openai-community/gpt2'."
            ) from None
        except Exception as error:
            # Without a connection, the client would try at length for each optional file that its
            # cache lacks. A hub that answers, even that it is busy, is left to the client.
            self._failure = None if _status(error) == 404 else error
            self._offline = _status(error) is None and self._is_in_cache()
        if config := next(filter(self.has, (CONFIG, ADAPTER_CONFIG)), None):
            self._revision = self.path(config).parent.name
        if not self._cached_listing() and not self._offline:
            # This caches the list of files. It comes from the hub's API, which may turn us away
            # while files are still served: each is then asked for by name.
            quietly = require("huggingface_hub.utils").disable_progress_bars
            with quietly(), contextlib.suppress(Exception):
                hub.snapshot_download(name, revision=revision, allow_patterns=CONFIG)
        self._listing = self._cached_listing()
        if not self._is_in_cache():
            raise self._unavailable() from self._failure

    def _is_in_cache(self) -> bool:
        """Whether the config is cached, or known to be absent, as beside a lone tokenizer."""
        listing = self._cached_listing()
        is_adapter = isinstance(self._cached(ADAPTER_CONFIG), str)
        return bool(self._cached(CONFIG) or is_adapter or (listing and CONFIG not in listing))

    def _cached_listing(self) -> set[str]:
        hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
        try:
            tree = hub.get_cached_repo_tree(self.name, revision=self._revision)
        except errors.CachedRepoTreeNotFoundError:
            return set()
        return {file.path for file in tree}

    def _cannot_download(self, file: str, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"Cannot download {file} of '{self.name}': {_first_line(error)} Check the "
            "connection and the disk; for a gated model, run `hf auth login`."
        )

    def _unavailable(self) -> CheckpointError:
        what = f"'{self.name}'" + (f" at revision '{self._revision}'" if self._revision else "")
        if self._failure is None or not self._offline or _status(self._failure) in (401, 403):
            return CheckpointError(
                f"There is no folder {what}, and the hub has no such model that you may read. "
                "Check the spelling; for a private or gated model, run `hf auth login`."
            )
        return CheckpointError(
            f"The {CONFIG} of {what} has not been downloaded, and the hub cannot be reached: "
            f"{_first_line(self._failure.__cause__ or self._failure)} Connect to the network, or "
            "name a folder that holds the model."
        )


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, or `None` if the hub did not answer."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _status(error.__cause__) if response is None else response.status_code


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."

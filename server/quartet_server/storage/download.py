"""Turning a model's source into a folder on this pod, by downloading it from the hub if need be."""

import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from quartet_server.contract.settings import FolderSource, HubSource
from quartet_server.storage.companions import codec_source
from quartet_server.wire.errors import ServingError

log = logging.getLogger(__name__)
logging.getLogger(
    "huggingface_hub"
).handlers.clear()  # the hub's own handler would repeat each warning, and not as JSON

WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
# Subfolders hold the same weights for other runtimes, and are skipped. The exceptions are sentence-transformers'
# modules, whose names begin with a digit, and a talker's voices, whose folder begins with "vo".
UNWANTED = ["[!0-9v]*/*", "v[!o]*/*", "consolidated*"]

Progress = Callable[[float], object]
"""Called with the share of the files that has arrived."""


def fetch(source: HubSource | FolderSource, progress: Progress = lambda _: None) -> Path:
    """Returns the path of the model's files. It blocks while they, and those of a talker's codec, are downloaded."""
    path = _download(source, progress) if isinstance(source, HubSource) else Path(source.path)
    is_piper_voice = path.suffix == ".onnx" and path.is_file()
    if not (path.is_dir() or is_piper_voice):
        raise ServingError(503, f"There is no folder {path}.")
    codec = codec_source(path)
    if isinstance(codec, str):
        _download(HubSource(repo=codec), progress)
    return path


def commit_of(source: HubSource | FolderSource, fetched: Path) -> str | None:
    """The commit of what `fetch` returned. The hub's cache names each snapshot's folder for its commit."""
    if not isinstance(source, HubSource):
        return None
    depth_in_snapshot = len(PurePosixPath(source.path).parts)
    return fetched.parts[-1 - depth_in_snapshot]


def _progress_bar(progress: Progress) -> type[tqdm]:
    """A progress bar class that also tells `progress`, since the hub's client offers no other hook."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            # The hub makes three bars. Only the one with this name counts the files' own bytes.
            self._written = 0.0 if options.get("name") == "huggingface_hub.snapshot_download" else None

        def update(self, n: float | None = 1) -> Any:
            if self._written is not None and self.total:
                self._written += n or 0
                progress(min(1.0, self._written / self.total))
            return super().update(n)

    return Bar


def _download(source: HubSource, progress: Progress) -> Path:
    """Downloads what the cache lacks of a model, and words each of the hub's errors for the user."""
    name = f"hf://{PurePosixPath(source.repo, source.path)}"
    if source.revision:
        name += f"@{source.revision}"
    if not sys.stderr.isatty():
        disable_progress_bars()
        log.info("Fetching %s.", name)

    def download_files(wanted: list[str], unwanted: Sequence[str] = ()) -> Path:
        prefix = "" if source.path.endswith(".onnx") or not source.path else f"{source.path}/"
        root = snapshot_download(
            source.repo,
            revision=source.revision,
            allow_patterns=[prefix + pattern for pattern in wanted],
            ignore_patterns=[prefix + pattern for pattern in unwanted],
            tqdm_class=_progress_bar(progress),
        )
        return Path(root, source.path)

    try:
        if source.path.endswith(".onnx"):
            return download_files([source.path, f"{source.path}.json"])
        folder = download_files(WANTED, UNWANTED)
        voices = [file.stem for file in folder.glob("*.onnx.json")]  # a Piper voice is X.onnx, beside X.onnx.json
        if len(voices) > 1:
            raise ValueError(f"it has several voices. End the uri with one, such as {min(voices)}.")
        return download_files(voices) if voices else folder
    except errors.GatedRepoError as error:
        raise ServingError(503, f"{name} is gated. Accept its terms on the hub, and set hub.tokenSecret.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ServingError(503, f"The hub has no {name}. If it is private, set hub.tokenSecret.") from error
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or "the hub is not to be asked"
        raise ServingError(503, f"{name} is not in the cache, and cannot be downloaded: {cause}") from error
    except Exception as error:
        raise ServingError(503, f"{name} cannot be downloaded: {type(error).__name__}: {error}") from error

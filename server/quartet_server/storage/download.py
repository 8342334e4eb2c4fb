"""From a model's source to a folder on this pod."""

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
logging.getLogger("huggingface_hub").handlers.clear()  # its own would repeat each warning, and not as JSON

WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
# The same weights for other runtimes, but neither sentence-transformers' modules nor a talker's voices.
UNWANTED = ["[!0-9v]*/*", "v[!o]*/*", "consolidated*"]

Progress = Callable[[float], object]


def fetch(source: HubSource | FolderSource, progress: Progress = lambda _: None) -> Path:
    """Blocks while it downloads, and tells `progress` the share that it has."""
    path = _download(source, progress) if isinstance(source, HubSource) else Path(source.path)
    if not (path.is_dir() or (path.suffix == ".onnx" and path.is_file())):
        raise ServingError(503, f"There is no folder {path}.")
    if isinstance(codec := codec_source(path), str):
        _download(HubSource(repo=codec), progress)
    return path


def commit_of(source: HubSource | FolderSource, fetched: Path) -> str | None:
    """The cache names a snapshot's folder for it."""
    return fetched.parts[-1 - len(PurePosixPath(source.path).parts)] if isinstance(source, HubSource) else None


def _bar(progress: Progress) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
            # The hub has three bars. This one counts the files' own bytes.
            self._written = 0.0 if options.get("name") == "huggingface_hub.snapshot_download" else None

        def update(self, n: float | None = 1) -> Any:
            if self._written is not None and self.total:
                self._written += n or 0
                progress(min(1.0, self._written / self.total))
            return super().update(n)

    return Bar


def _download(source: HubSource, progress: Progress) -> Path:
    name = f"hf://{PurePosixPath(source.repo, source.path)}" + (f"@{source.revision}" if source.revision else "")
    if not sys.stderr.isatty():
        disable_progress_bars()
        log.info("Fetching %s.", name)

    def files(wanted: list[str], unwanted: Sequence[str] = ()) -> Path:
        inside = "" if source.path.endswith(".onnx") or not source.path else f"{source.path}/"
        allow, ignore = ([inside + pattern for pattern in patterns] for patterns in (wanted, unwanted))
        root = snapshot_download(
            source.repo,
            revision=source.revision,
            allow_patterns=allow,
            ignore_patterns=ignore,
            tqdm_class=_bar(progress),
        )
        return Path(root, source.path)

    try:
        if source.path.endswith(".onnx"):
            return files([source.path, f"{source.path}.json"])
        folder = files(WANTED, UNWANTED)
        if len(voices := [file.stem for file in folder.glob("*.onnx.json")]) > 1:
            raise ValueError(f"it has several voices. End the uri with one, such as {min(voices)}.")
        return files(voices) if voices else folder
    except errors.GatedRepoError as error:
        raise ServingError(503, f"{name} is gated. Accept its terms on the hub, and set hub.tokenSecret.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ServingError(503, f"The hub has no {name}. If it is private, set hub.tokenSecret.") from error
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or "the hub is not to be asked"
        raise ServingError(503, f"{name} is not in the cache, and cannot be downloaded: {cause}") from error
    except Exception as error:
        raise ServingError(503, f"{name} cannot be downloaded: {type(error).__name__}: {error}") from error

"""From a model's source to a folder on this pod."""

import logging
import sys
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from quartet_server.contract.settings import FolderSource, HubSource
from quartet_server.wire.errors import ServingError

log = logging.getLogger(__name__)

WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
UNWANTED = ["[!0-9]*/*", "consolidated*"]  # the same weights for other runtimes, but not sentence-transformers' modules


def fetch(source: HubSource | FolderSource) -> Path:
    """Blocks while it downloads."""
    if isinstance(source, FolderSource):
        if not Path(source.path).is_dir():
            raise ServingError(503, f"There is no folder {source.path}.")
        return Path(source.path)
    name = f"hf://{source.repo}" + (f"@{source.revision}" if source.revision else "")
    if not sys.stderr.isatty():
        disable_progress_bars()
        log.info("Fetching %s.", name)
    try:
        folder = snapshot_download(
            source.repo, revision=source.revision, allow_patterns=WANTED, ignore_patterns=UNWANTED
        )
    except errors.GatedRepoError as error:
        raise ServingError(503, f"{name} is gated. Accept its terms on the hub, and set hub.tokenSecret.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise ServingError(503, f"The hub has no {name}. If it is private, set hub.tokenSecret.") from error
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or "the hub is not to be asked"
        raise ServingError(503, f"{name} is not in the cache, and cannot be downloaded: {cause}") from error
    except Exception as error:
        raise ServingError(503, f"{name} cannot be downloaded: {type(error).__name__}: {error}") from error
    return Path(folder)

"""Finds which format a model's files are in."""

from pathlib import Path

from quartet_server.contract.settings import Task
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.families.piper import PiperCheckpoint, find_voice
from quartet_server.models.sentence.folders import open_sentence_folder
from quartet_server.storage import gguf_format
from quartet_server.storage.outlines import outline_path


def open_checkpoint(path: Path, task: Task | None = None) -> Checkpoint:
    """Opens a transformers or sentence-transformers folder, a GGUF file or a Piper voice, and reads no weights."""
    if path.suffix == gguf_format.SUFFIX and not path.is_dir():
        if task not in (None, "chat"):
            raise LoadError(f"Its task is set to {task}, but a GGUF file is served only for chat.")
        from quartet_server.models.gguf.checkpoint import GgufCheckpoint  # which imports several of the tokenizers

        return GgufCheckpoint(path)
    sentence_folder = open_sentence_folder(path)
    if sentence_folder:
        return sentence_folder
    advice = gguf_format.advice_for_folder([file.name for file in path.glob("*")])
    # In the hub's cache, a GGUF file that was fetched earlier may lie beside a checkpoint that has no weights yet.
    may_be_fetching = outline_path(path / "config.json") and (path / "config.json").is_file()
    if advice and not may_be_fetching:
        raise LoadError(f"{path} {advice}")
    voice = find_voice(path)
    return PiperCheckpoint(voice) if voice else Checkpoint(path)

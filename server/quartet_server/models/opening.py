"""Finds which format a model's files are in."""

from pathlib import Path

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.piper import PiperCheckpoint, find_voice
from quartet_server.models.sentence.folders import open_sentence_folder


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens a transformers folder, one of sentence-transformers or a Piper voice, without reading any weights."""
    sentence_folder = open_sentence_folder(path)
    if sentence_folder:
        return sentence_folder
    voice = find_voice(path)
    return PiperCheckpoint(voice) if voice else Checkpoint(path)

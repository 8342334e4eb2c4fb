"""Finds which format a model's files are in."""

from pathlib import Path

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.piper import PiperCheckpoint, find_voice


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens a transformers folder or a Piper voice, without reading any weights."""
    voice = find_voice(path)
    return PiperCheckpoint(voice) if voice else Checkpoint(path)

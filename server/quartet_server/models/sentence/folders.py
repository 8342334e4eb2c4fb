"""Opens a sentence-transformers folder that is not itself a transformers checkpoint."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace

from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.checkpoint_files import read_entries
from quartet_server.models.errors import LoadError
from quartet_server.models.sentence.pipeline import MODULES_FILE, STATIC, Module, Pipeline, read_pipelines
from quartet_server.storage.outlines import outline_path
from quartet_server.storage.safetensors_format import SINGLE_FILE


class StaticCheckpoint(Checkpoint):
    """A table of token embeddings and its tokenizer. It has no config."""

    def __init__(self, folder: Path) -> None:
        file = folder / SINGLE_FILE
        if not file.is_file() and outline_path(file) is None:
            raise LoadError(f"There is no {SINGLE_FILE} in {folder}. Other formats are not loaded.")
        self.folder = folder
        self.config = SimpleNamespace(model_type=STATIC)
        self._described = read_entries(file)
        self._undescribed_files = [] if self._described else [file]
        self._absent_tensors = [name for name, entry in self._described.items() if entry.sample is not None]
        self._weight_names = self._names = dict.fromkeys(self._described)


class SentenceFolder(Checkpoint):
    """The top folder of a model. It has no tensors itself, and stands for the checkpoints of its first modules."""

    def __init__(self, folder: Path, pipelines: Collection[Pipeline]) -> None:
        self.folder = folder
        self.config = SimpleNamespace(model_type="sentence-transformers")
        self._modules = list(dict.fromkeys(module for pipeline in pipelines for module in pipeline))
        self._first_modules = dict.fromkeys(pipeline[0] for pipeline in pipelines)
        self.checkpoints = {module.folder: _open(module) for module in self._first_modules}

    def names(self, *prefixes: str) -> list[str]:
        return [name for checkpoint in self.checkpoints.values() for name in checkpoint.names(*prefixes)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.folder / MODULES_FILE).read_bytes())
        for checkpoint in self.checkpoints.values():
            digest.update(checkpoint.fingerprint().encode())
        files = sorted(self.folder.glob("*config.json"))
        for module in self._modules:
            if module not in self._first_modules:
                files += sorted([*module.folder.glob("*config.json"), *module.folder.glob(SINGLE_FILE)])
        for file in files:
            digest.update(file.read_bytes())
        return digest.hexdigest()


def open_sentence_folder(folder: Path) -> SentenceFolder | None:
    """Opens a model whose first module is static, or lies in a subfolder. Any other is an ordinary checkpoint."""
    pipelines = read_pipelines(folder).values()
    if all(first.folder == folder and first.kind != STATIC for first, *_ in pipelines):
        return None
    return SentenceFolder(folder, pipelines)


def checkpoint_of(module: Module, top: Checkpoint) -> Checkpoint:
    """Returns the checkpoint of a first module, given that of the model's own folder."""
    if isinstance(top, SentenceFolder):
        return top.checkpoints[module.folder]
    return top if module.folder == top.folder and module.kind != STATIC else _open(module)


def _open(module: Module) -> Checkpoint:
    return StaticCheckpoint(module.folder) if module.kind == STATIC else Checkpoint(module.folder)

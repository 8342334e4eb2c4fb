"""Reads a checkpoint's config, its list of shards and their headers, and says what is wrong with any of them."""

import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from quartet_server.models.errors import DamagedCheckpointError, LoadError
from quartet_server.models.failures import NEEDS_REMOTE_CODE
from quartet_server.storage.outlines import outline_path, read_outline
from quartet_server.storage.safetensors_format import (
    INDEX_FILE,
    LENGTH_BYTES,
    SINGLE_FILE,
    DamagedFileError,
    StoredTensor,
    header_length,
    parse_header,
    parse_index,
)

_READ_BY_TRANSFORMERS = ("*config.json", "tokenizer.*", "chat_template.*", "vocab.*", "merges.txt", "*_tokens*.json")


@dataclass(frozen=True)
class Entry:
    """A tensor, and the file that it is stored in."""

    file: Path
    stored: StoredTensor
    sample: bytes | None = None
    """The tensor's sample, if only the file's outline is here."""


def check_readable(folder: Path) -> None:
    """Raises the `PermissionError` that transformers would reword, or take for a file that is not there."""
    for file in folder.iterdir() if folder.is_dir() else ():
        if any(map(file.match, _READ_BY_TRANSFORMERS)) and file.is_file():
            file.open("rb").close()


def read_config(folder: Path) -> Any:
    try:
        values, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    except (OSError, TypeError) as error:  # transformers raises the first for a file that is not JSON
        raise DamagedCheckpointError(f"{folder / 'config.json'} is damaged: it is not a JSON object.") from error
    model_type = values.get("model_type")
    if model_type == "GLiClass":  # transformers does not know it
        return SimpleNamespace(**values)
    if not isinstance(model_type, str):
        raise LoadError("Its config.json has no model_type, so it is not a checkpoint in transformers' format.")
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in values:
            raise LoadError(NEEDS_REMOTE_CODE)
        raise LoadError(
            f'The family "{model_type}" is not supported: the image has transformers {transformers.__version__}, which '
            "does not know it. Use a model of a supported family, or a later release of Quartet."
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def list_files(folder: Path) -> dict[Path, list[str]]:
    """Returns the files of the weights, each with the tensors that the index puts there."""
    single_file = folder / SINGLE_FILE
    index = folder / INDEX_FILE
    if single_file.is_file() or read_outline(single_file):
        return {single_file: []}
    if not index.is_file():
        if outline_path(single_file) is None:
            raise LoadError(f"There is no {SINGLE_FILE} in {folder}. Other formats are not loaded.")
        return {single_file: []}
    try:
        shard_by_tensor = parse_index(index.read_bytes())
    except DamagedFileError as error:
        raise DamagedCheckpointError(f"{index} is damaged: {error}. Copy the model again.") from error
    tensors_by_file: dict[Path, list[str]] = {folder / shard: [] for shard in sorted(set(shard_by_tensor.values()))}
    for tensor, shard in shard_by_tensor.items():
        tensors_by_file[folder / shard].append(tensor)
    return tensors_by_file


def read_entries(file: Path) -> dict[str, Entry]:
    """Lists the tensors of a safetensors file. One in the hub's cache that is yet to be fetched has none."""
    try:
        if file.is_file():
            return {name: Entry(file, stored) for name, stored in _read_header(file).items()}
        outline = read_outline(file)
        if outline:
            tensors = parse_header(outline.header, outline.file_size)
            return {name: Entry(file, stored, outline.samples[name]) for name, stored in tensors.items()}
    except DamagedFileError as error:
        message = f"{file} is damaged, or was not fully copied: {error}. Is it a Git LFS pointer?"
        raise DamagedCheckpointError(message) from error
    if outline_path(file) is None:
        raise missing_file(file)
    return {}


def _read_header(file: Path) -> dict[str, StoredTensor]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        return parse_header(stream.read(header_length(stream.read(LENGTH_BYTES), size)), size)


def map_bytes(entry: Entry) -> Tensor:
    """Returns a tensor's bytes as a view of its file, which stays mapped until they are dropped."""
    if entry.sample is not None:
        raise missing_file(entry.file)
    # safetensors' own reader would parse the header again for each tensor, or keep all that was read mapped.
    end = entry.stored.start + entry.stored.size
    return torch.from_file(str(entry.file), size=end, dtype=torch.uint8)[entry.stored.start :]


def read_ahead(entry: Entry) -> None:
    """Has the system begin to read a tensor's bytes in the background."""
    with entry.file.open("rb", buffering=0) as stream:
        os.posix_fadvise(stream.fileno(), entry.stored.start, entry.stored.size, os.POSIX_FADV_WILLNEED)


def read_sample(entry: Entry) -> bytes:
    with entry.file.open("rb", buffering=0) as stream:
        stream.seek(entry.stored.sample.start)
        return stream.read(len(entry.stored.sample))


def missing_file(file: Path) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{file}, which holds some of the weights, is missing. Copy the model again.")

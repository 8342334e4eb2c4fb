"""Choosing, from the names in a model's remote folder, the files that a pod fetches."""

import re
from collections.abc import Collection

from quartet_server.storage.errors import SourceError
from quartet_server.storage.gguf_format import advice_for_folder
from quartet_server.storage.safetensors_format import INDEX_FILE, SINGLE_FILE

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja")
# sentence-transformers numbers its modules' folders, a Router's as in query_0_Dense, and a talker may have voices and a
# vocoder. Other subfolders hold the same weights for other runtimes.
_USED_FOLDERS = re.compile(r"([0-9]|vo|[^/]+_[0-9]+_[A-Z])[^/]*/")
_ANY_INDEX = re.compile(r".*\.index\.(\w+\.)?json")


def small_files(names: Collection[str]) -> list[str]:
    """Returns the files that every pod fetches: all that a model is judged by, and no shard of its checkpoint.

    A Piper voice is one file, which its fingerprint covers whole, so it counts among them.
    """
    advice = advice_for_folder(names)
    if advice:
        raise SourceError(f"it {advice}", "final")
    voice = _only_voice(names)
    if voice:
        return voice_files(voice)
    index = [INDEX_FILE] if INDEX_FILE in names and SINGLE_FILE not in names else []
    return [*index, *filter(_is_small_file, names)]


def may_be_used(name: str) -> bool:
    """Tells, by its suffix alone, whether a pod could ever read a file."""
    return name.endswith((*_SETTINGS_SUFFIXES, ".safetensors", ".gguf", ".onnx"))


def may_be_fetched(name: str) -> bool:
    """Tells whether a pod could fetch this file of a model's folder. It fetches no log, README or older checkpoint."""
    return (_is_small_file(name) or bool(further_templates([name]))) if "/" in name else may_be_used(name)


def voice_files(voice: str) -> list[str]:
    """A Piper voice is X.onnx, beside X.onnx.json."""
    return [f"{voice}.json", voice]


def further_templates(names: Collection[str]) -> list[str]:
    """Returns the chat templates besides the default one, such as the template for requests with tools."""
    return [name for name in names if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", name)]


def _only_voice(names: Collection[str]) -> str | None:
    if "config.json" in names:
        return None
    voices = [name.removesuffix(".json") for name in names if name.endswith(".onnx.json") and "/" not in name]
    if len(voices) > 1:
        raise SourceError(f"it has several voices. End the uri with one, such as {min(voices)}.", "final")
    return next(iter(voices), None)


def _is_small_file(name: str) -> bool:
    if "/" in name:
        return bool(_USED_FOLDERS.match(name)) and name.endswith((*_SETTINGS_SUFFIXES, ".safetensors"))
    if name.startswith("consolidated") or _ANY_INDEX.fullmatch(name):  # the same weights in another format or precision
        return False
    return name.endswith(_SETTINGS_SUFFIXES) or name == "default-voice.safetensors"

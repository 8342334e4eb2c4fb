"""Reads what sentence-transformers saves beside a model, about its modules and how texts are put to it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from quartet_server.models.errors import LoadError
from quartet_server.wire.messages import Frame

_MARK = "\ue000"  # a character for private use, which no template has


class Module(NamedTuple):
    """An entry of modules.json."""

    kind: str
    folder: Path


def read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def modules_after_transformer(folder: Path, *kinds: str) -> list[Module]:
    """Lists the modules that follow the transformer, and refuses any that is of another kind or outside the folder."""
    entries = read_json(folder / "modules.json")
    modules = [Module(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in entries][1:]
    for kind, path in modules:
        if kind not in kinds or folder not in path.parents or ".." in path.parts:
            raise LoadError(f"The sentence-transformers module {kind} in {path.name} is not supported.")
    return modules


def transformer_settings(folder: Path) -> Any:
    return read_json(folder / "sentence_bert_config.json")


def default_prompt(folder: Path) -> str:
    settings = read_json(folder / "config_sentence_transformers.json")
    prompt: str = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    return prompt


def frame_of(folder: Path, tokenizer: Any, roles: tuple[str, ...]) -> Frame | None:
    """Returns what the chat template writes around the texts of these roles, if the model is given its texts so."""
    settings = transformer_settings(folder)
    modality = (settings.get("modality_config") or {}).get("message")
    if modality is None:
        return None
    options = dict((settings.get("processing_kwargs") or {}).get("chat_template") or {})
    options.pop("restore_suffix", None)
    prompt = default_prompt(folder)

    def render(text: str) -> str:
        turns = [*([("system", prompt)] if prompt else []), *((role, text) for role in roles)]
        is_flat = modality.get("format") == "flat"
        messages = [
            {"role": role, "content": words if is_flat else [{"type": "text", "text": words}]} for role, words in turns
        ]
        return str(tokenizer.apply_chat_template(messages, **options | {"tokenize": False}))

    pieces = render(_MARK).split(_MARK)
    padded = f" {_MARK} "
    if len(pieces) != len(roles) + 1 or render(padded) not in (padded.join(pieces), _MARK.join(pieces)):
        raise LoadError(f"Its chat template does not show the text of each of the roles {', '.join(roles)} once.")
    return Frame(pieces, strips=render(padded) == _MARK.join(pieces))

"""The second repository that a talker names for its codec. It needs no torch, since the pod downloads it too."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache


def codec_source(folder: Path) -> Path | str | None:
    """A folder, or a repository's id."""
    for name in ("processor_config.json", "audio_tokenizer_config.json"):
        if (file := folder / name).is_file():
            values = json.loads(file.read_bytes())
            if source := (values.get("audio_tokenizer") or values).get("audio_tokenizer_name_or_path"):
                return folder / source if (folder / source).is_dir() else str(source)
    return None


def codec_folder(folder: Path) -> Path | None:
    """Once it has been downloaded."""
    if not isinstance(source := codec_source(folder), str):
        return source
    config = try_to_load_from_cache(source, "config.json")
    return Path(config).parent if isinstance(config, str) else None

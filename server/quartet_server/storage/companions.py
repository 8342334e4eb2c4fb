"""Finding the second repository that a talker names for its codec.

This needs no torch, since the pod's HTTP process downloads that repository too.
"""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache


def codec_source(folder: Path) -> Path | str | None:
    """The codec that the checkpoint in `folder` names: a folder of its own, a repository's id, or None."""
    for name in ("processor_config.json", "audio_tokenizer_config.json"):
        file = folder / name
        if not file.is_file():
            continue
        config = json.loads(file.read_bytes())
        codec_config = config.get("audio_tokenizer") or config
        source = codec_config.get("audio_tokenizer_name_or_path")
        if source:
            return folder / source if (folder / source).is_dir() else str(source)
    return None


def codec_folder(folder: Path) -> Path | None:
    """The folder of the checkpoint's codec, or None if it names none or that has not been downloaded."""
    source = codec_source(folder)
    if not isinstance(source, str):
        return source
    config_file = try_to_load_from_cache(source, "config.json")
    return Path(config_file).parent if isinstance(config_file, str) else None

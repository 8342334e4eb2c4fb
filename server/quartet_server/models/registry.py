"""Which adapter serves a checkpoint."""

import importlib
from collections.abc import Callable
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from quartet_server.contract.settings import Task
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.families.piper import VoiceFile, find_voice
from quartet_server.models.family import Family

# By `model_type`. An adapter is imported only when it is needed, since each costs a pod time and memory.
_ADAPTERS = {
    "gradium_phonon_tts": "pocket",
    "idefics3": "idefics3",
    "llava": "llava",
    "piper": "piper",
    "pocket_tts": "pocket",
    "qwen2_5_omni": "qwen_omni",
    "qwen2_5_omni_thinker": "qwen_omni",
    "qwen2_5_vl": "qwen_vl",
    "qwen2_audio": "qwen2_audio",
    "qwen3_vl": "qwen_vl",
    "voxtral": "voxtral",
    "whisper": "whisper",
}
_TASKS: dict[str, Task] = {"whisper": "transcribe", "piper": "speak", "pocket": "speak"}
"""By adapter. The others chat."""


def open_checkpoint(path: Path) -> Checkpoint:
    voice = find_voice(path)
    return VoiceFile(voice) if voice else Checkpoint(path)


def family_of(checkpoint: Checkpoint, task: Task | None = None) -> Family:
    """A task may be chosen where the weights allow another: any backbone embeds, and a classifier may rerank."""
    config, found = checkpoint.config, _task_of(checkpoint)
    fixed = config.model_type == "GLiClass" or found in ("transcribe", "speak")
    if task not in (None, found) and (fixed or (task != "embed" and {task, found} != {"rerank", "classify"})):
        raise LoadError(f"Its task is set to {task}, but the checkpoint is made to {found}.")
    task = task or found
    if config.model_type == "GLiClass":
        return _adapter("gliclass")(checkpoint)
    if task in ("rerank", "classify"):
        return _adapter("classifier")(checkpoint, task)
    return _adapter("embedder" if task == "embed" else _ADAPTERS.get(config.model_type, "text"))(checkpoint)


def _task_of(checkpoint: Checkpoint) -> Task:
    config = checkpoint.config
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    name = (getattr(config, "architectures", None) or [causal or config.model_type])[0]
    if config.model_type == "GLiClass":
        return "classify"
    if name.endswith("ForSequenceClassification"):
        return "rerank" if config.num_labels == 1 else "classify"
    if config.model_type in _ADAPTERS:
        return _TASKS.get(_ADAPTERS[config.model_type], "chat")
    backbone = name.endswith("ForMaskedLM") or name == MODEL_MAPPING_NAMES.get(config.model_type)
    if (checkpoint.folder / "modules.json").is_file() or (backbone and hasattr(config, "vocab_size")):
        return "embed"
    if name == causal:
        return "chat"
    kinds = f"text decoders, embedding models, sequence classifiers, GLiClass, {', '.join(_ADAPTERS)}"
    raise LoadError(f"{name} is not supported. Quartet serves {kinds}.")


def _adapter(name: str) -> Callable[..., Family]:
    family: Callable[..., Family] = importlib.import_module(f"quartet_server.models.families.{name}").family
    return family

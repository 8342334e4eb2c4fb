"""Finds a checkpoint's task, and the adapter that serves it.

To add a family of models:

1. Write `families/<name>.py`, with a function `family(checkpoint)` that returns a `Family`. It only describes the
   model's parts; each part's `load` reads the weights later, on the ranks that run it. `llava.py` is a short example.
2. Add the `model_type` of its config.json to `_ADAPTERS` below, and its adapter to `_TASKS` unless it chats.
3. Add a tiny checkpoint of it to `tests/support/zoo.py`. Those in `ZOO` are compared with transformers.

A text decoder, an embedding model or a sequence classifier that transformers knows needs no adapter of its own.
"""

import importlib
from collections.abc import Callable

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from quartet_server.contract.settings import Task
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family
from quartet_server.models.sentence.pipeline import SETTINGS_FILE, read_object, read_pipelines

# The module in `families/` for each `model_type`. It is imported only when needed, as each costs a pod time and memory.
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
    "smolvlm": "idefics3",
    "voxtral": "voxtral",
    "whisper": "whisper",
}
# The task of each of those adapters that does not chat.
_TASKS: dict[str, Task] = {"whisper": "transcribe", "piper": "speak", "pocket": "speak"}


def family_of(checkpoint: Checkpoint, task: Task | None = None) -> Family:
    """Describes the checkpoint's model, for `task` or else for the task that it was made for."""
    model_type = checkpoint.config.model_type
    native_task = _native_task(checkpoint)
    if native_task is None and task != "embed":
        architecture = (checkpoint.config.architectures or [model_type])[0]
        supported = f"text decoders, embedding models, sequence classifiers, GLiClass, {', '.join(_ADAPTERS)}"
        raise LoadError(f"{architecture} is not supported. Quartet serves {supported}.")
    if task and native_task and not _can_serve(task, native_task, checkpoint):
        raise LoadError(f"Its task is set to {task}, but the checkpoint is made to {native_task}.")
    if model_type == "GLiClass":
        return _adapter("gliclass")(checkpoint)
    if (task or native_task) == "embed":
        return _adapter("scorers")(checkpoint, "embed")
    if (task or native_task) in ("rerank", "classify"):
        return _adapter("scorers")(checkpoint, task)
    return _adapter(_ADAPTERS.get(model_type, "text"))(checkpoint)


def _can_serve(task: Task, native_task: Task, checkpoint: Checkpoint) -> bool:
    """Tells whether the weights allow a task: any backbone embeds, and classifiers and rerankers can swap.

    A language model reranks too.
    """
    if task == native_task:
        return True
    if checkpoint.config.model_type == "GLiClass" or native_task in ("transcribe", "speak"):
        return False
    if (task, native_task) == ("rerank", "chat"):
        return any(name.endswith("ForCausalLM") for name in checkpoint.config.architectures or ())
    return task == "embed" or {task, native_task} == {"rerank", "classify"}


def _native_task(checkpoint: Checkpoint) -> Task | None:
    """Returns the task that the checkpoint was made for, judged by its config and its files, if Quartet has it."""
    config = checkpoint.config
    causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    architectures = getattr(config, "architectures", None) or [causal_lm or config.model_type]
    architecture = architectures[0]
    if config.model_type == "GLiClass":
        return "classify"
    if architecture.endswith("ForSequenceClassification"):
        return "rerank" if config.num_labels == 1 else "classify"
    if read_pipelines(checkpoint.folder):
        # The adapter finds out whether a CrossEncoder has several scores, and so classifies.
        is_cross_encoder = read_object(checkpoint.folder / SETTINGS_FILE).get("model_type") == "CrossEncoder"
        return "rerank" if is_cross_encoder else "embed"
    if config.model_type in _ADAPTERS:
        return _TASKS.get(_ADAPTERS[config.model_type], "chat")
    base_model = MODEL_MAPPING_NAMES.get(config.model_type)
    is_backbone = architecture.endswith(("ForMaskedLM", "EncoderModel")) or architecture == base_model
    if is_backbone and hasattr(config, "vocab_size"):
        return "embed"
    takes_sound = hasattr(config, "audio_token_id")  # transformers lists some such decoders beside T5
    if architecture in (causal_lm, MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)):
        return "chat"
    if architecture == MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) and takes_sound:
        return "chat"
    return None


def _adapter(name: str) -> Callable[..., Family]:
    family: Callable[..., Family] = importlib.import_module(f"quartet_server.models.families.{name}").family
    return family

"""Which adapter serves a checkpoint."""

import importlib

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Family

# By `model_type`. An adapter is imported only when it is needed, since each costs a pod time and memory.
_ADAPTERS = {
    "idefics3": "idefics3",
    "llava": "llava",
    "qwen2_5_omni": "qwen_omni",
    "qwen2_5_omni_thinker": "qwen_omni",
    "qwen2_5_vl": "qwen_vl",
    "qwen2_audio": "qwen2_audio",
    "qwen3_vl": "qwen_vl",
    "voxtral": "voxtral",
    "whisper": "whisper",
}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    adapter = _ADAPTERS.get(config.model_type)
    if adapter is None:
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        if causal is None or causal not in (config.architectures or [causal]):
            name = (config.architectures or [config.model_type])[0]
            raise LoadError(f"{name} is not supported. Quartet serves text decoders, and {', '.join(_ADAPTERS)}.")
        adapter = "text"
    family: Family = importlib.import_module(f"quartet_server.models.{adapter}").family(checkpoint)
    return family

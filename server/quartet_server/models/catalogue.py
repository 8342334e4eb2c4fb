"""Which adapter serves a checkpoint."""

import importlib

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Family

# By `model_type`. An adapter is imported only when it is needed, since each costs a pod time and memory.
_ADAPTERS = {"idefics3": "idefics3", "whisper": "whisper"}


def family_of(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    adapter = _ADAPTERS.get(config.model_type)
    if adapter is None:
        causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
        if causal is None or causal not in (config.architectures or [causal]):
            name = (config.architectures or [config.model_type])[0]
            raise LoadError(f"{name} is not supported. Quartet serves text decoders, Idefics3 (SmolVLM) and Whisper.")
        adapter = "text"
    family: Family = importlib.import_module(f"quartet_server.models.{adapter}").FAMILY
    return family

"""Decoders that take text alone: on the fused path if they are Llama-shaped, and otherwise on the generic one."""

from dataclasses import replace

from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import DecoderPart, Family
from quartet_server.models.llama import is_llama_shaped, llama_part

_MEDIA_BY_CONFIG = {"vision_config": "images", "audio_config": "sound"}


def family(checkpoint: Checkpoint) -> Family:
    fused = is_llama_shaped(checkpoint.config) and "model.embed_tokens.weight" in checkpoint
    decoder = llama_part(checkpoint, checkpoint.config) if fused else _generic_part(checkpoint)
    return Family(encoders={}, decoder=decoder, card=ChatCardBuilder(checkpoint))


def _generic_part(checkpoint: Checkpoint) -> DecoderPart:
    from quartet_server.models.generic.decoder import generic_part  # here, so that other pods do not import it

    part = generic_part(checkpoint)
    media = [kind for name, kind in _MEDIA_BY_CONFIG.items() if getattr(checkpoint.config, name, None)]
    if not media:
        return part
    note = f"It is served for text alone, since Quartet does not run this family's towers for {' and '.join(media)}."
    return replace(part, notes=[*part.notes, note])

"""Decoders that take text alone: on the fused path if they are Llama-shaped, and otherwise on the generic one."""

from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family
from quartet_server.models.generic import generic_part
from quartet_server.models.llama import is_llama_shaped, llama_part


def family(checkpoint: Checkpoint) -> Family:
    fused = is_llama_shaped(checkpoint.config) and "model.embed_tokens.weight" in checkpoint
    decoder = llama_part(checkpoint, checkpoint.config) if fused else generic_part(checkpoint)
    return Family(encoders={}, decoder=decoder, card=ChatCardBuilder(checkpoint))

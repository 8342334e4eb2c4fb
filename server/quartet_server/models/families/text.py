"""Models that need no adapter: on the fused path if they are Llama-shaped, and otherwise on the generic one."""

from dataclasses import replace

from quartet_server.contract.roles import Role
from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family
from quartet_server.models.llama import is_llama_shaped, llama_part


def family(checkpoint: Checkpoint) -> Family:
    if is_llama_shaped(checkpoint.config) and "model.embed_tokens.weight" in checkpoint:
        return Family(encoders={}, decoder=llama_part(checkpoint, checkpoint.config), card=ChatCardBuilder(checkpoint))
    return _generic_family(checkpoint)


def _generic_family(checkpoint: Checkpoint) -> Family:
    # These are imported here, so that a pod with only fused models is spared them.
    from quartet_server.models.generic.decoder import generic_part
    from quartet_server.models.generic.vision import vision_part

    decoder = generic_part(checkpoint)
    notes = list(decoder.notes)
    encoders = {}
    image_token = None
    if getattr(checkpoint.config, "vision_config", None) is not None:
        try:
            encoders[Role.VISUAL], image_token = vision_part(checkpoint)
        except LoadError as reason:
            notes.append(f"It takes no images, since {reason}.")
    if getattr(checkpoint.config, "audio_config", None) is not None:
        notes.append("It takes no sound, since Quartet does not run this family's audio tower.")
    return Family(encoders, replace(decoder, notes=notes), ChatCardBuilder(checkpoint, image_token))

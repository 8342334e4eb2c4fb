"""Models that need no adapter: on the fused path if they are Llama-shaped, and otherwise on the generic one."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import transformers

from quartet_server.contract.roles import Role
from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Family
from quartet_server.models.llama import is_llama_shaped, llama_part
from quartet_server.models.weights import Weights

LoadedT = TypeVar("LoadedT")

# The generic path is imported by the functions that use it, so that a pod with only fused models is spared it.


def family(checkpoint: Checkpoint) -> Family:
    if is_llama_shaped(checkpoint.config) and "model.embed_tokens.weight" in checkpoint:
        return Family(encoders={}, decoder=llama_part(checkpoint, checkpoint.config), card=ChatCardBuilder(checkpoint))
    if isinstance(getattr(checkpoint.config, "thinker_config", None), transformers.PreTrainedConfig):
        return _thinker_family(checkpoint)
    from quartet_server.models.generic.frames import with_generic_video

    return with_generic_video(_generic_family(checkpoint), checkpoint)


def _thinker_family(checkpoint: Checkpoint) -> Family:
    """Describes the thinker of a model that also speaks. transformers finds its tensors among the whole model's."""
    thinker = copy.copy(checkpoint)
    thinker.config = checkpoint.config.thinker_config
    described = _generic_family(thinker)
    assert described.decoder
    notes = [*described.decoder.notes, "It answers in text only: its talker is not loaded."]
    encoders = {role: replace(part, load=_from(thinker, part.load)) for role, part in described.encoders.items()}
    decoder = replace(described.decoder, load=_from(thinker, described.decoder.load), notes=notes)
    return replace(described, encoders=encoders, decoder=decoder)


def _from(checkpoint: Checkpoint, load: Callable[[Weights], LoadedT]) -> Callable[[Weights], LoadedT]:
    return lambda weights: load(replace(weights, checkpoint=checkpoint))


def _generic_family(checkpoint: Checkpoint) -> Family:
    from quartet_server.models.generic.audio import audio_part, has_audio_tower
    from quartet_server.models.generic.decoder import generic_part
    from quartet_server.models.generic.vision import is_made_for_images, vision_part

    decoder = generic_part(checkpoint)
    notes = list(decoder.notes)
    encoders = {}
    image_token = None
    audio_token = None
    if is_made_for_images(checkpoint.config):
        try:
            encoders[Role.VISUAL], image_token = vision_part(checkpoint)
        except LoadError as reason:
            notes.append(f"It takes no images, since {reason}.")
    if has_audio_tower(checkpoint.config):
        try:
            encoders[Role.AUDIO], audio_token = audio_part(checkpoint)
        except LoadError as reason:
            notes.append(f"It takes no sound, since {reason}.")
    return Family(encoders, replace(decoder, notes=notes), ChatCardBuilder(checkpoint, image_token, audio_token))

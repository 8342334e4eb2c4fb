"""Video on the general path: a unit of frames goes through the model's own forward pass, as an image does."""

from dataclasses import replace

import torch
from torch import Tensor

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import Tile
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family
from quartet_server.models.generic.towers import given_to_language_model
from quartet_server.models.generic.vision import GenericVisionEncoder
from quartet_server.models.video.encoder import with_video
from quartet_server.wire.messages import TwoWay


class GenericFrameEncoder(GenericVisionEncoder):
    """The general path's `FrameEncoder`."""

    keeps_frames_apart = False

    @property
    def two_way(self) -> TwoWay | None:
        return self._two_way

    def encode_frames(self, videos: list[tuple[Tile, Tensor]]) -> list[Tensor]:
        return [self._encode_frames(inputs, places) for inputs, places in videos]

    def _encode_frames(self, inputs: Tile, places: Tensor) -> Tensor:
        given = given_to_language_model(self._model, inputs, self._backend)
        features = [given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())]
        return torch.cat([feature.to(self._backend.dtype) for feature in features], dim=1)


def with_generic_video(family: Family, checkpoint: Checkpoint) -> Family:
    """Adds video to a family whose images, if it takes any, are on the general path."""
    if Role.VISUAL not in family.encoders:
        return family
    vision = replace(family.encoders[Role.VISUAL], load=GenericFrameEncoder)
    return with_video(replace(family, encoders={**family.encoders, Role.VISUAL: vision}), checkpoint)

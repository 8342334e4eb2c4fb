"""The thinker of Qwen2.5-Omni, which takes images and sound in one prompt. Its talker is not loaded."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder, Qwen2_5OmniVisionEncoder

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.audio_towers import AUDIO_TOWER_PREFIXES, QwenAudioPreprocessor, audio_tower_part
from quartet_server.models.families.qwen_vl import qwen_vision_part
from quartet_server.models.family import Family
from quartet_server.models.llama import llama_part
from quartet_server.models.weights import Weights, with_encoder_attention

_TOWER_PREFIXES = tuple(outer + prefix for outer in ("", "thinker.") for prefix in AUDIO_TOWER_PREFIXES)


class QwenOmniAudioTower(QwenAudioPreprocessor):
    """transformers' audio encoder, which takes its windows end to end, without their padding."""

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights.checkpoint, config.audio_token_id)
        audio_config = with_encoder_attention(config.audio_config)
        prefix = weights.checkpoint.prefix(*_TOWER_PREFIXES)
        self._backend = weights.backend
        self._tower = weights.load_module(lambda: Qwen2_5OmniAudioEncoder(audio_config), prefix)
        self.weight_bytes = tensor_bytes(self._tower)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        device = self._backend.device
        frames = torch.stack([tile["frames"] for tile in tiles])
        spectra = torch.cat([tile["spectrum"][:, : int(tile["frames"])] for tile in tiles], dim=1)
        hidden = self._tower(spectra.to(device, self._backend.dtype), frames.to(device)).last_hidden_state
        return list(hidden.split([self.embedding_rows(tile) for tile in tiles]))


def family(checkpoint: Checkpoint) -> Family:
    config = getattr(checkpoint.config, "thinker_config", checkpoint.config)
    audio = audio_tower_part(_TOWER_PREFIXES, partial(QwenOmniAudioTower, config), config.audio_config)
    audio = replace(audio, computed_values=config.audio_config.max_source_positions * config.audio_config.d_model)
    return Family(
        encoders={Role.VISUAL: qwen_vision_part(Qwen2_5OmniVisionEncoder, config), Role.AUDIO: audio},
        decoder=llama_part(checkpoint, config),
        card=ChatCardBuilder(checkpoint, config.image_token_id, config.audio_token_id),
    )

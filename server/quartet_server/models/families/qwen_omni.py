"""The thinker of Qwen2.5-Omni, which takes images and sound in one prompt. Its talker is not loaded."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniAudioEncoder, Qwen2_5OmniVisionEncoder

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import ChatCard
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.qwen2_audio import Spectra, rows_of
from quartet_server.models.families.qwen_vl import vision_part
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, with_encoder_attention

_TOWERS = ("audio_tower.", "model.audio_tower.", "thinker.audio_tower.", "thinker.model.audio_tower.")


class _Hearing(Spectra):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights.checkpoint, config.audio_token_id)
        audio = with_encoder_attention(config.audio_config)
        self._backend = weights.backend
        self._tower = weights.module(lambda: Qwen2_5OmniAudioEncoder(audio), weights.checkpoint.prefix(*_TOWERS))
        self.weight_bytes = tensor_bytes(self._tower)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        device, frames = self._backend.device, torch.stack([piece["frames"] for piece in pieces])
        spectra = torch.cat([piece["spectrum"][:, : int(piece["frames"])] for piece in pieces], dim=1)
        hidden = self._tower(spectra.to(device, self._backend.dtype), frames.to(device)).last_hidden_state
        return list(hidden.split([rows_of(piece) for piece in pieces]))


def family(checkpoint: Checkpoint) -> Family:
    config = getattr(checkpoint.config, "thinker_config", checkpoint.config)
    audio = config.audio_config
    hearing = Part(
        _TOWERS,
        working_sizes(audio.encoder_attention_heads),
        partial(_Hearing, config),
        audio.d_model,
        audio.max_source_positions,
    )
    return Family(
        {Role.VISUAL: vision_part(Qwen2_5OmniVisionEncoder, config), Role.AUDIO: hearing},
        llama_part(checkpoint, config),
        ChatCard(checkpoint, config.image_token_id, config.audio_token_id),
    )

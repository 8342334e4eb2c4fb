"""Qwen2-Audio: a Whisper-like encoder whose rows, one for each 40 ms, enter a Qwen2."""

import torch
from torch import Tensor
from transformers import Qwen2AudioProcessor
from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioEncoder, Qwen2AudioMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.audio_towers import (
    AUDIO_TOWER_PREFIXES,
    PROJECTOR_PREFIXES,
    QwenAudioPreprocessor,
    audio_tower_part,
)
from quartet_server.models.family import Family
from quartet_server.models.llama import llama_part
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention


class Qwen2AudioTower(QwenAudioPreprocessor):
    """transformers' audio encoder and its projector. Every window is padded to full length."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        config = checkpoint.config
        super().__init__(checkpoint, config.audio_token_id)
        audio_config = with_encoder_attention(config.audio_config)
        self._backend = weights.backend
        self._tower = weights.load_module(
            lambda: Qwen2AudioEncoder(audio_config), checkpoint.prefix(*AUDIO_TOWER_PREFIXES)
        )
        self._projector = weights.load_module(
            lambda: Qwen2AudioMultiModalProjector(config), checkpoint.prefix(*PROJECTOR_PREFIXES)
        )
        self.weight_bytes = tensor_bytes(self._tower, self._projector)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        # Our encoder attention takes lengths in place of a mask. They are counted after the strided convolution.
        lengths = (torch.stack([tile["frames"] for tile in tiles]) + 1) // 2
        hidden = self._tower(stack_tiles(tiles, "spectrum", self._backend), attention_mask=lengths).last_hidden_state
        return [self._projector(rows[: self.embedding_rows(tile)]) for tile, rows in zip(tiles, hidden, strict=True)]


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    audio = audio_tower_part(AUDIO_TOWER_PREFIXES + PROJECTOR_PREFIXES, Qwen2AudioTower, config.audio_config)
    template = Qwen2AudioProcessor.default_chat_template.fget(None)  # a property that needs no instance
    card = ChatCardBuilder(checkpoint, audio_token=config.audio_token_id, processor_template=template)
    return Family(encoders={Role.AUDIO: audio}, decoder=llama_part(checkpoint, config), card=card)

"""Voxtral: a Whisper encoder over whole windows of 30 seconds, in front of a Llama."""

import numpy as np
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.voxtral.modeling_voxtral import VoxtralEncoder, VoxtralMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.audio import decode_audio
from quartet_server.models.blocks import fuse_blocks
from quartet_server.models.cards import ChatCard
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, stacked, with_encoder_attention
from quartet_server.wire.messages import Encode

_TOWERS = ["audio_tower.", "model.audio_tower."]
_PROJECTORS = ["multi_modal_projector.", "model.multi_modal_projector."]


class _Hearing:
    def __init__(self, weights: Weights) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        audio = with_encoder_attention(config.audio_config)
        self._backend, self._token = weights.backend, config.audio_token_id
        self._tower = weights.module(lambda: VoxtralEncoder(audio), checkpoint.prefix(*_TOWERS))
        self._projector = weights.module(lambda: VoxtralMultiModalProjector(config), checkpoint.prefix(*_PROJECTORS))
        self.weight_bytes = tensor_bytes(self._tower, self._projector)
        fuse_blocks(self._tower, audio.activation_function, weights.backend)
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._window_rows = audio.max_source_positions * audio.hidden_size // audio.intermediate_size

    def prepare(self, request: Encode) -> EncoderInputs:
        """The spectrum is scaled over the whole recording, and only then cut."""
        features, rate = self._features, self._features.sampling_rate
        samples = decode_audio(request.data, rate, request.seconds_limit).samples
        padded = np.pad(samples, (0, -len(samples) % features.n_samples))
        spectrum = features(padded, sampling_rate=rate, padding=True, truncation=False, return_tensors="pt")
        pieces = [{"spectrum": window} for window in spectrum["input_features"][0].split(features.nb_max_frames, dim=1)]
        rows = len(pieces) * self._window_rows
        return EncoderInputs([Unit(pieces, rows)], self._token, "[BEGIN_AUDIO]" + "[AUDIO]" * rows, len(samples) / rate)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        hidden = self._tower(stacked(pieces, "spectrum", self._backend)).last_hidden_state
        return list(self._projector(hidden.reshape(len(pieces), self._window_rows, -1)))


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    audio = config.audio_config
    hearing = Part(
        (*_TOWERS, *_PROJECTORS),
        working_sizes(audio.num_attention_heads),
        _Hearing,
        audio.hidden_size,
        audio.max_source_positions,
    )
    card = ChatCard(checkpoint, audio_token=config.audio_token_id, audio_part="input_audio")
    return Family({Role.AUDIO: hearing}, llama_part(checkpoint, config), card)

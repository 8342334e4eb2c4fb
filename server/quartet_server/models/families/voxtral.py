"""Voxtral: a Whisper encoder over whole windows of 30 seconds, in front of a Llama."""

import numpy as np
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.voxtral.modeling_voxtral import VoxtralEncoder, VoxtralMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.audio import Sound
from quartet_server.media.audio_plan import AudioNeeds, plan_audio
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.blocks import fuse_encoder_layers
from quartet_server.models.cards import ChatCardBuilder
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.audio_towers import AUDIO_TOWER_PREFIXES, PROJECTOR_PREFIXES, audio_tower_part
from quartet_server.models.family import Family
from quartet_server.models.llama import llama_part
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention
from quartet_server.wire.messages import Encode

_SPECTRUM_BYTES_PER_SAMPLE = 48  # as measured: copies of the samples, and their complex transform and its powers


class VoxtralAudioTower:
    """transformers' audio encoder and its projector. A tile is one window's `spectrum`, [mel bins, frames]."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        config = checkpoint.config
        audio_config = with_encoder_attention(config.audio_config)
        self._backend = weights.backend
        self._audio_token = config.audio_token_id
        self._tower = weights.load_module(
            lambda: VoxtralEncoder(audio_config), checkpoint.prefix(*AUDIO_TOWER_PREFIXES)
        )
        self._projector = weights.load_module(
            lambda: VoxtralMultiModalProjector(config), checkpoint.prefix(*PROJECTOR_PREFIXES)
        )
        self.weight_bytes = tensor_bytes(self._tower, self._projector)
        fuse_encoder_layers(self._tower, audio_config.activation_function, weights.backend)
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        # The projector takes neighbouring rows of the encoder side by side, `intermediate_size` values at a time.
        values_per_window = audio_config.max_source_positions * audio_config.hidden_size
        self._rows_per_window = values_per_window // audio_config.intermediate_size

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        rate = self._feature_extractor.sampling_rate
        needs = AudioNeeds(rate, _SPECTRUM_BYTES_PER_SAMPLE * rate)
        return plan_audio(request, needs, most_bytes, keep_going, self._process)

    def _process(self, sound: Sound, _keep_going: KeepGoing) -> EncoderInputs:
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        samples = sound.samples
        padded = np.pad(samples, (0, -len(samples) % extractor.n_samples))  # to a whole number of windows
        # The spectrum is scaled over the whole recording, and only then cut into windows.
        features = extractor(padded, sampling_rate=rate, padding=True, truncation=False, return_tensors="pt")
        tiles = [{"spectrum": window} for window in features["input_features"][0].split(extractor.nb_max_frames, dim=1)]
        rows = len(tiles) * self._rows_per_window
        placeholder = "[BEGIN_AUDIO]" + "[AUDIO]" * rows
        return EncoderInputs([EmbeddingTiles(tiles, rows)], self._audio_token, placeholder, len(samples) / rate)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        hidden = self._tower(stack_tiles(tiles, "spectrum", self._backend)).last_hidden_state
        return list(self._projector(hidden.reshape(len(tiles), self._rows_per_window, -1)))


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    audio = audio_tower_part(AUDIO_TOWER_PREFIXES + PROJECTOR_PREFIXES, VoxtralAudioTower, config.audio_config)
    card = ChatCardBuilder(checkpoint, audio_token=config.audio_token_id, audio_part="input_audio")
    return Family(encoders={Role.AUDIO: audio}, decoder=llama_part(checkpoint, config), card=card)

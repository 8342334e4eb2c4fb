"""Qwen2-Audio: a Whisper-like encoder whose rows, one for each 40 ms, enter a Qwen2."""

import torch
from torch import Tensor
from transformers import Qwen2AudioProcessor, WhisperFeatureExtractor
from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioEncoder, Qwen2AudioMultiModalProjector

from quartet_server.contract.roles import Role
from quartet_server.engine.encoder import EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.media.audio import decode_audio, windows
from quartet_server.models.cards import ChatCard, load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Family, Part
from quartet_server.models.llama import llama_part
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, stacked, with_encoder_attention
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode

_TOWERS = ["audio_tower.", "model.audio_tower."]
_PROJECTORS = ["multi_modal_projector.", "model.multi_modal_projector."]


class Spectra:
    """Prepares sound for Qwen's audio encoders. What transformers would cut off is heard as further windows."""

    def __init__(self, checkpoint: Checkpoint, token: int) -> None:
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._token, self._marker = token, load_tokenizer(checkpoint).convert_ids_to_tokens(token)

    def prepare(self, request: Encode) -> EncoderInputs:
        rate, units = self._features.sampling_rate, []
        samples = decode_audio(request.data, rate, request.seconds_limit).samples
        for window in windows(samples, rate, self._features.chunk_length):
            inputs = self._features(window, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
            piece = {"spectrum": inputs["input_features"][0], "frames": inputs["attention_mask"].sum()}
            units.append(Unit([piece], rows_of(piece)))
        if not all(unit.rows for unit in units):
            raise ServingError(400, "The audio is too short to be heard.", code="invalid_audio")
        return EncoderInputs(units, self._token, self._marker * sum(unit.rows for unit in units), len(samples) / rate)


def rows_of(piece: Tile) -> int:
    """A strided convolution halves the frames, and then pairs are averaged."""
    return (int(piece["frames"]) + 1) // 4


class _Hearing(Spectra):
    def __init__(self, weights: Weights) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        super().__init__(checkpoint, config.audio_token_id)
        audio = with_encoder_attention(config.audio_config)
        self._backend = weights.backend
        self._tower = weights.module(lambda: Qwen2AudioEncoder(audio), checkpoint.prefix(*_TOWERS))
        self._projector = weights.module(lambda: Qwen2AudioMultiModalProjector(config), checkpoint.prefix(*_PROJECTORS))
        self.weight_bytes = tensor_bytes(self._tower, self._projector)

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        lengths = (torch.stack([piece["frames"] for piece in pieces]) + 1) // 2
        hidden = self._tower(stacked(pieces, "spectrum", self._backend), attention_mask=lengths).last_hidden_state
        return [self._projector(rows[: rows_of(piece)]) for piece, rows in zip(pieces, hidden, strict=True)]


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    audio = config.audio_config
    hearing = Part(
        (*_TOWERS, *_PROJECTORS),
        working_sizes(audio.encoder_attention_heads),
        _Hearing,
        audio.d_model,
        audio.max_source_positions,
    )
    template = Qwen2AudioProcessor.default_chat_template.fget(None)
    card = ChatCard(checkpoint, audio_token=config.audio_token_id, template=template)
    return Family({Role.AUDIO: hearing}, llama_part(checkpoint, config), card)

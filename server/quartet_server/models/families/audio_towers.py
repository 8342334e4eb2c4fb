"""What the chat models that take sound share: Qwen2-Audio, Qwen2.5-Omni and Voxtral."""

from collections.abc import Callable
from typing import Any

from transformers import WhisperFeatureExtractor

from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.media.audio import decode_audio, windows
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.family import Part
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode

# Where checkpoints keep these modules, as older and newer versions of transformers save them.
AUDIO_TOWER_PREFIXES = ("audio_tower.", "model.audio_tower.")
PROJECTOR_PREFIXES = ("multi_modal_projector.", "model.multi_modal_projector.")


def audio_tower_part(prefixes: tuple[str, ...], load: Callable[[Weights], Encoder], audio_config: Any) -> Part[Encoder]:
    """Describes a Whisper-like encoder. Voxtral's config also answers to Whisper's names for its sizes."""
    return Part(
        prefixes=prefixes,
        tensor_parallel_sizes=tensor_parallel_sizes(audio_config.encoder_attention_heads),
        load=load,
        width=audio_config.d_model,
        working_rows=audio_config.max_source_positions,
    )


class QwenAudioPreprocessor:
    """Prepares a recording for Qwen's audio encoders. What transformers would cut off becomes further windows.

    Each window is one tile: its `spectrum`, [mel bins, frames], and how many of those `frames` are not padding.
    """

    def __init__(self, checkpoint: Checkpoint, audio_token: int) -> None:
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._audio_token = audio_token
        self._audio_token_text = load_tokenizer(checkpoint).convert_ids_to_tokens(audio_token)

    def prepare(self, request: Encode) -> EncoderInputs:
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        samples = decode_audio(request.data, rate, request.seconds_limit).samples
        units = []
        for window in windows(samples, rate, extractor.chunk_length):
            features = extractor(window, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
            tile = {"spectrum": features["input_features"][0], "frames": features["attention_mask"].sum()}
            units.append(EmbeddingTiles([tile], self.embedding_rows(tile)))
        if not all(unit.rows for unit in units):
            raise ServingError(400, "The audio is too short to be heard.", code="invalid_audio")
        placeholder = self._audio_token_text * sum(unit.rows for unit in units)
        return EncoderInputs(units, self._audio_token, placeholder, len(samples) / rate)

    @staticmethod
    def embedding_rows(tile: Tile) -> int:
        """Counts a tile's output rows: a strided convolution halves the frames, and then pairs are averaged."""
        return (int(tile["frames"]) + 1) // 4

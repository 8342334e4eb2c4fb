"""What the chat models that take sound share: Qwen2-Audio, Qwen2.5-Omni and Voxtral."""

from collections.abc import Callable
from typing import Any

from transformers import WhisperFeatureExtractor

from quartet_server.engine.encoder import EmbeddingTiles, Encoder, EncoderInputs, Tile
from quartet_server.media.audio import Sound, windows
from quartet_server.media.audio_plan import AudioNeeds, plan_audio
from quartet_server.media.preparation import KeepGoing, Preparation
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


def window_needs(extractor: Any) -> AudioNeeds:
    """The needs of a model that keeps a padded spectrum for each window, where a window may be two thirds full."""
    spectrum_bytes_per_second = 4 * extractor.feature_size * extractor.sampling_rate / extractor.hop_length
    return AudioNeeds(extractor.sampling_rate, 1.5 * spectrum_bytes_per_second)


class QwenAudioPreprocessor:
    """Prepares a recording for Qwen's audio encoders. What transformers would cut off becomes further windows.

    Each window is one tile: its `spectrum`, [mel bins, frames], and how many of those `frames` are not padding.
    """

    def __init__(self, checkpoint: Checkpoint, audio_token: int) -> None:
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._audio_token = audio_token
        self._audio_token_text = load_tokenizer(checkpoint).convert_ids_to_tokens(audio_token)

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        return plan_audio(request, window_needs(self._feature_extractor), most_bytes, keep_going, self._process)

    def _process(self, sound: Sound, keep_going: KeepGoing) -> EncoderInputs:
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        samples = sound.samples
        units = []
        for window in windows(samples, rate, extractor.chunk_length):
            keep_going()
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

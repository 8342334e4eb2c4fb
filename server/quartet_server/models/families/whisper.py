"""Whisper: the encoder runs in the audio stage. The decoder runs only in decode, since its prompt is a few tokens."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperDecoderLayer, WhisperEncoder
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.encoder import EmbeddingTiles, EncoderInputs, Tile
from quartet_server.engine.kvcache.memory import KvCache, SequencePages
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.kernels.backend import Attention, KvPool, KvShape, Norm, tensor_bytes
from quartet_server.kernels.batch import Batch
from quartet_server.media import speech_presence, voice_activity
from quartet_server.media.audio import Sound, is_silent, windows
from quartet_server.media.audio_plan import plan_audio
from quartet_server.media.preparation import KeepGoing, Preparation
from quartet_server.models.blocks import fuse_encoder_layers, norm_of
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.audio_towers import window_needs
from quartet_server.models.families.whisper_alignment import alignment_heads, head_scores
from quartet_server.models.families.whisper_logits import WhisperLogitsProcessor, language_tokens
from quartet_server.models.family import DecoderPart, Family, Part
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights, stack_tiles, with_encoder_attention
from quartet_server.wire.messages import Card, Encode, TranscriptionCard, TranscriptionOptions

_ENCODER_PREFIX = "model.encoder."
_DECODER_PREFIX = "model.decoder."


class WhisperAudioEncoder:
    """transformers' encoder. A tile is one window's `spectrum`, [mel bins, frames], and is transcribed on its own."""

    def __init__(self, weights: Weights) -> None:
        config = with_encoder_attention(weights.checkpoint.config)
        self._backend = weights.backend
        self._rows_per_window = config.max_source_positions
        self._encoder = weights.load_module(lambda: WhisperEncoder(config), _ENCODER_PREFIX)
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(weights.checkpoint.folder)
        self.weight_bytes = tensor_bytes(self._encoder)
        fuse_encoder_layers(self._encoder, config.activation_function, weights.backend)

    def plan(self, request: Encode, most_bytes: int, keep_going: KeepGoing) -> Preparation[EncoderInputs]:
        needs = window_needs(self._feature_extractor)
        detects_voices = request.vad_filter and needs.rate == voice_activity.RATE
        if detects_voices:
            needs = replace(needs, fixed_bytes=speech_presence.WORKING_BYTES)
        process = partial(self._process, request.clip or (0.0, math.inf), detects_voices)
        return plan_audio(request, needs, most_bytes, keep_going, process)

    def _process(
        self, clip: tuple[float, float], detects_voices: bool, sound: Sound, keep_going: KeepGoing
    ) -> EncoderInputs:
        """Cuts the requested clip of a recording into windows, and makes a unit of each that may hold words."""
        extractor = self._feature_extractor
        rate = extractor.sampling_rate
        start, end = clip
        samples, seconds = sound
        if start:  # decoding overshoots by up to a frame, and what is left of a window must not grow into two
            samples = samples[: round((end - start) * rate)]
        clip_windows = windows(samples, rate, extractor.chunk_length)
        # Window `i` lasts from `boundaries[i]` to `boundaries[i + 1]`, in seconds of the whole recording.
        boundaries = [start + count / rate for count in itertools.accumulate(map(len, clip_windows), initial=0)]
        next_clip_start = None
        if seconds > end and len(clip_windows) > 1:
            # The last window was cut by the clip's end, and not at a pause, so it is left for the next clip.
            clip_windows.pop()
            next_clip_start = boundaries[-2]
        units = []
        spans = []
        for index, window in enumerate(clip_windows):
            keep_going()
            may_hold_words = speech_presence.has_speech(window) if detects_voices else not is_silent(window, rate)
            if not may_hold_words:  # Whisper would make some up
                continue
            features = extractor(window, sampling_rate=rate, return_tensors="pt")
            units.append(EmbeddingTiles([{"spectrum": features["input_features"][0]}], self._rows_per_window))
            spans.append((boundaries[index], boundaries[index + 1]))
        return EncoderInputs(units, seconds=seconds, spans=tuple(spans), rest=next_clip_start)

    def encode(self, tiles: list[Tile]) -> list[Tensor]:
        return list(self._encoder(stack_tiles(tiles, "spectrum", self._backend)).last_hidden_state)


class WhisperDecoder(Decoder):
    """Whisper's decoder on paged attention, with the weights of transformers' layers.

    A layer's cross-attention KV has the shape of its self-attention KV, so both live in one pool.
    """

    constrains = True

    def __init__(self, weights: Weights) -> None:
        config = weights.checkpoint.config
        generation_config = weights.checkpoint.generation_config
        width = config.d_model
        self.backend = weights.backend
        self.media_width = width
        self.vocabulary = config.vocab_size
        self.context = config.max_target_positions
        self.cross_attention_tokens = config.max_source_positions
        self.cache_shape = CacheShape.of(_kv_shape(config))
        self._head_size = _kv_shape(config).head_size

        def load(name: str, build: Any) -> Any:
            return weights.load_module(build, f"{_DECODER_PREFIX}{name}.")

        self._embed_tokens = weights.load_embedding(f"{_DECODER_PREFIX}embed_tokens", self.vocabulary, width)
        self._lm_head = self._embed_tokens
        if not config.tie_word_embeddings:
            self._lm_head = weights.load_embedding("proj_out", self.vocabulary, width)
        self._embed_positions = load("embed_positions", lambda: torch.nn.Embedding(self.context, width))
        self._layers = [
            load(f"layers.{index}", lambda: WhisperDecoderLayer(config, 0)) for index in range(config.decoder_layers)
        ]
        self._norm = load("layer_norm", lambda: torch.nn.LayerNorm(width))
        self.weight_bytes = tensor_bytes(
            self._embed_tokens, self._lm_head, self._embed_positions, *self._layers, self._norm
        )
        self.replayable = True
        self._logits_processor = WhisperLogitsProcessor(generation_config, self.backend.device)
        self._alignment_heads = alignment_heads(weights.checkpoint)
        self._own_heads = range(config.decoder_attention_heads)[weights.tp_group.cut(config.decoder_attention_heads)]
        self._filter_width = config.median_filter_width
        self.aligns = bool(self._alignment_heads)

    def store_cross_attention_kv(self, embedding: Tensor, cache: KvCache, batch: Batch) -> None:
        for index, layer in enumerate(self._layers):
            self._store_kv(layer.encoder_attn, embedding, cache.pool, index, batch)

    def forward(self, step: Step, cache: KvCache) -> Tensor:
        hidden = self._embed(step)
        for _ in self._run_layers(hidden, step, cache.pool, stores_kv=True):
            pass
        return self._lm_head.fused(hidden[step.keep], norm_of(self._norm))

    def constrain(self, tokens: list[int], logits: Tensor, options: TranscriptionOptions) -> None:
        self._logits_processor.constrain(tokens, logits, options)

    def header_length(self, options: TranscriptionOptions) -> int:
        return self._logits_processor.header_length(options)

    def alignment_queries(self, step: Step, cache: KvCache) -> Tensor:
        heads = self._alignment_heads
        found = torch.zeros(len(step.ids), len(heads), self._head_size, device=self.backend.device)
        layers = self._run_layers(self._embed(step), step, cache.pool, stores_kv=False)
        for layer, queries in enumerate(itertools.islice(layers, max(head.layer for head in heads) + 1)):
            for index, head in enumerate(heads):
                if head.layer == layer and head.head in self._own_heads:
                    found[:, index] = queries[:, self._own_heads.index(head.head)]
        return found

    def alignment_scores(self, index: int, queries: Tensor, cache: KvCache, pages: list[int], ticks: int) -> Tensor:
        layer, head = self._alignment_heads[index]
        rows = range(self.cross_attention_tokens)
        if head not in self._own_heads:
            return queries.new_zeros(len(queries), len(rows[:ticks]))
        own = self._own_heads.index(head)
        block = queries.new_empty(KvShape(1, 1, self._head_size).block(len(rows)), dtype=cache.pool.dtype)
        cache.read_block(0, range(layer, layer + 1), slice(own, own + 1), SequencePages([pages], []), rows, block)
        scaled = queries * self._layers[layer].encoder_attn.scaling
        return head_scores(scaled, block[0, 0, :, 0].float(), ticks, self._filter_width).contiguous()

    def _embed(self, step: Step) -> Tensor:
        hidden: Tensor = self._embed_tokens.rows(step.ids) + self._embed_positions(step.positions)
        return hidden

    def _run_layers(self, hidden: Tensor, step: Step, pool: KvPool, *, stores_kv: bool) -> Iterator[Tensor]:
        """Adds each layer's results to `hidden`, [rows, width], in place. Yields its cross-attention's queries."""
        if step.cross_attention is None:
            raise ValueError("Whisper has nothing to listen to.")
        for index, layer in enumerate(self._layers):
            norm = norm_of(layer.self_attn_layer_norm)
            if stores_kv:
                self._store_kv(layer.self_attn, hidden, pool, index, step.batch, norm)
            self._attend(layer.self_attn, hidden, norm, pool, index, step.batch, causal=True)
            norm = norm_of(layer.encoder_attn_layer_norm)
            yield self._attend(layer.encoder_attn, hidden, norm, pool, index, step.cross_attention, causal=False)
            intermediate = layer.activation_fn(layer.fc1.fused(hidden, norm_of(layer.final_layer_norm)))
            layer.fc2.fused(intermediate, onto=hidden)

    def _split_heads(self, rows: Tensor) -> Tensor:
        """Views [rows, width] as [rows, heads, head size]."""
        return torch.unflatten(rows, 1, (-1, self._head_size))

    def _store_kv(
        self, attention: Any, rows: Tensor, pool: KvPool, layer: int, batch: Batch, norm: Norm | None = None
    ) -> None:
        keys = self._split_heads(attention.k_proj.fused(rows, norm))
        values = self._split_heads(attention.v_proj.fused(rows, norm))
        pool.write(layer, batch, keys, values)

    def _attend(
        self, attention: Any, hidden: Tensor, norm: Norm, pool: KvPool, layer: int, batch: Batch, *, causal: bool
    ) -> Tensor:
        """Attends to the KV in the batch's pages, and adds the result to `hidden`. Returns the queries."""
        queries = self._split_heads(attention.q_proj.fused(hidden, norm))
        attended = pool.attend(layer, batch, queries, Attention(attention.scaling, causal))
        attention.out_proj.fused(attended.flatten(1), onto=hidden)
        return queries


def _kv_shape(config: Any) -> KvShape:
    heads = config.decoder_attention_heads
    return KvShape(config.decoder_layers, heads, config.d_model // heads)


def _build_card(checkpoint: Checkpoint, fingerprint: str, context: int) -> Card:
    generation_config = checkpoint.generation_config
    tokenizer = load_tokenizer(checkpoint).backend_tokenizer
    window_seconds = WhisperFeatureExtractor.from_pretrained(checkpoint.folder).chunk_length
    tokens_by_language = language_tokens(generation_config)
    transcription = TranscriptionCard(
        generation_config.decoder_start_token_id,
        getattr(generation_config, "prev_sot_token_id", None),
        tokens_by_language,
        {token: LANGUAGES.get(code, code) for code, token in tokens_by_language.items()},
        first_timestamp=generation_config.no_timestamps_token_id + 1,
        tick=window_seconds / checkpoint.config.max_source_positions,
        no_speech_token=tokenizer.token_to_id("<|nospeech|>") or tokenizer.token_to_id("<|nocaptions|>"),
        aligns=bool(alignment_heads(checkpoint)),
    )
    return Card(fingerprint, "transcribe", context, tokenizer.to_str(), transcription=transcription)


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    encoder = Part(
        prefixes=(_ENCODER_PREFIX,),
        tensor_parallel_sizes=tensor_parallel_sizes(config.encoder_attention_heads),
        load=WhisperAudioEncoder,
        width=config.d_model,
        working_rows=config.max_source_positions,
    )
    decoder = DecoderPart(
        prefixes=(_DECODER_PREFIX, "proj_out."),
        tensor_parallel_sizes=tensor_parallel_sizes(config.decoder_attention_heads),
        load=WhisperDecoder,
        width=config.d_model,
        cache_shape=lambda _: CacheShape.of(_kv_shape(config)),
        context=config.max_target_positions,
        vocabulary=config.vocab_size,
        cross_attention_tokens=config.max_source_positions,
    )
    return Family(
        encoders={Role.AUDIO: encoder},
        decoder=decoder,
        card=partial(_build_card, checkpoint),
        decoder_stages=(Role.DECODE,),
    )

"""Whisper: the encoder in audio, and the whole decoder in decode, since its prompt is a few tokens."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperDecoderLayer, WhisperEncoder
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.encoder import EncoderInputs, Tile, Unit
from quartet_server.kernels.backend import Attention, KvPool, KvShape, Norm, tensor_bytes
from quartet_server.kernels.batch import Batch
from quartet_server.media.audio import decode_audio, is_silent, windows
from quartet_server.models.blocks import fuse_blocks, norm_of
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.families.whisper_rules import Rules, languages
from quartet_server.models.family import DecoderPart, Family, Part
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, stacked, with_encoder_attention
from quartet_server.wire.messages import Card, Encode, TranscriptionCard, TranscriptionOptions

_ENCODER, _DECODER = "model.encoder.", "model.decoder."


class _Listener:
    def __init__(self, weights: Weights) -> None:
        config = with_encoder_attention(weights.checkpoint.config)
        self._backend, self._rows = weights.backend, config.max_source_positions
        self._encoder = weights.module(lambda: WhisperEncoder(config), _ENCODER)
        self._features = WhisperFeatureExtractor.from_pretrained(weights.checkpoint.folder)
        self.weight_bytes = tensor_bytes(self._encoder)
        fuse_blocks(self._encoder, config.activation_function, weights.backend)

    def prepare(self, request: Encode) -> EncoderInputs:
        rate = self._features.sampling_rate
        start, end = request.clip or (0.0, math.inf)
        samples, seconds = decode_audio(request.data, rate, request.seconds_limit, (start, end))
        if start:  # what is left of a window must not grow into two
            samples = samples[: round((end - start) * rate)]
        pieces = windows(samples, rate, self._features.chunk_length)
        bounds = [start + count / rate for count in itertools.accumulate(map(len, pieces), initial=0)]
        rest = None
        if seconds > end and len(pieces) > 1:  # the last was cut by the clip's end, and not at a pause
            pieces, rest = pieces[:-1], bounds[-2]
        heard = [at for at, piece in enumerate(pieces) if not is_silent(piece, rate)]  # or Whisper makes up words
        spectra = [self._features(pieces[at], sampling_rate=rate, return_tensors="pt") for at in heard]
        units = [Unit([{"spectrum": spectrum["input_features"][0]}], self._rows) for spectrum in spectra]
        return EncoderInputs(
            units, seconds=seconds, spans=tuple((bounds[at], bounds[at + 1]) for at in heard), rest=rest
        )

    def encode(self, pieces: list[Tile]) -> list[Tensor]:
        return list(self._encoder(stacked(pieces, "spectrum", self._backend)).last_hidden_state)


class _Writer(Decoder):
    """A layer's cross-attention KV has the shape of its own, so both live in one pool."""

    def __init__(self, weights: Weights) -> None:
        config, generation = weights.checkpoint.config, weights.checkpoint.generation_config
        self.backend = backend = weights.backend
        self.media_width = width = config.d_model
        self.vocabulary = config.vocab_size
        self.context, self.cross_attention_tokens = config.max_target_positions, config.max_source_positions
        heads = config.decoder_attention_heads
        self.kv_shape = KvShape(config.decoder_layers, heads, width // heads)

        def load(name: str, build: Any) -> Any:
            return weights.module(build, f"{_DECODER}{name}.")

        self._tokens = self._head = weights.table(f"{_DECODER}embed_tokens", self.vocabulary, width)
        if not config.tie_word_embeddings:
            self._head = weights.table("proj_out", self.vocabulary, width)
        self._positions = load("embed_positions", lambda: torch.nn.Embedding(self.context, width))
        self._layers = [
            load(f"layers.{i}", lambda: WhisperDecoderLayer(config, 0)) for i in range(config.decoder_layers)
        ]
        self._norm = load("layer_norm", lambda: torch.nn.LayerNorm(width))
        self.weight_bytes = tensor_bytes(self._tokens, self._head, self._positions, *self._layers, self._norm)
        self.replayable = weights.tp_group.size == 1
        self._rules = Rules(generation, backend.device)

    def store_cross_attention_kv(self, embedding: Tensor, pool: KvPool, batch: Batch) -> None:
        for index, layer in enumerate(self._layers):
            self._store(layer.encoder_attn, embedding, pool, index, batch)

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        if step.cross_attention is None:
            raise ValueError("Whisper has nothing to listen to.")
        hidden = self._tokens.rows(step.ids) + self._positions(step.positions)
        for index, layer in enumerate(self._layers):
            norm = norm_of(layer.self_attn_layer_norm)
            self._store(layer.self_attn, hidden, pool, index, step.batch, norm)
            self._attend(layer.self_attn, hidden, norm, pool, index, step.batch, causal=True)
            norm = norm_of(layer.encoder_attn_layer_norm)
            self._attend(layer.encoder_attn, hidden, norm, pool, index, step.cross_attention, causal=False)
            layer.fc2.fused(layer.activation_fn(layer.fc1.fused(hidden, norm_of(layer.final_layer_norm))), onto=hidden)
        return self._head.fused(hidden[step.keep], norm_of(self._norm))

    def constrain(self, tokens: list[int], logits: Tensor, listening: TranscriptionOptions) -> None:
        self._rules.constrain(tokens, logits, listening)

    def _by_head(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (-1, self.kv_shape.head_size))

    def _store(
        self, module: Any, rows: Tensor, pool: KvPool, layer: int, batch: Batch, norm: Norm | None = None
    ) -> None:
        pool.write(layer, batch, *(self._by_head(it.fused(rows, norm)) for it in (module.k_proj, module.v_proj)))

    def _attend(
        self, module: Any, hidden: Tensor, norm: Norm, pool: KvPool, layer: int, batch: Batch, *, causal: bool
    ) -> None:
        """Adds its result to `hidden`."""
        queries = self._by_head(module.q_proj.fused(hidden, norm))
        module.out_proj.fused(
            pool.attend(layer, batch, queries, Attention(module.scaling, causal)).flatten(1), onto=hidden
        )


def _card(checkpoint: Checkpoint, fingerprint: str, context: int) -> Card:
    generation, tokenizer = checkpoint.generation_config, load_tokenizer(checkpoint).backend_tokenizer
    window, known = WhisperFeatureExtractor.from_pretrained(checkpoint.folder).chunk_length, languages(generation)
    speech = TranscriptionCard(
        generation.decoder_start_token_id,
        getattr(generation, "prev_sot_token_id", None),
        known,
        {token: LANGUAGES.get(code, code) for code, token in known.items()},
        first_timestamp=generation.no_timestamps_token_id + 1,
        tick=window / checkpoint.config.max_source_positions,
        no_speech_token=tokenizer.token_to_id("<|nospeech|>") or tokenizer.token_to_id("<|nocaptions|>"),
    )
    return Card(fingerprint, "transcribe", context, tokenizer.to_str(), transcription=speech)


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    width, rows, heads = config.d_model, config.max_source_positions, config.decoder_attention_heads
    return Family(
        {Role.AUDIO: Part((_ENCODER,), working_sizes(config.encoder_attention_heads), _Listener, width, rows)},
        DecoderPart(
            (_DECODER, "proj_out."),
            working_sizes(heads),
            _Writer,
            width,
            shape=KvShape(config.decoder_layers, heads, width // heads),
            context=config.max_target_positions,
            vocabulary=config.vocab_size,
            cross_attention_tokens=rows,
        ),
        partial(_card, checkpoint),
        decoder_stages=(Role.DECODE,),
    )

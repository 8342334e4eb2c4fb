"""Whisper: the encoder in audio, and the whole decoder in decode, since its prompt is a few tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperDecoderLayer, WhisperEncoder

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.encoder import Inputs, Piece, Unit
from quartet_server.kernels.backend import Attention, KvPool, KvShape, tensor_bytes
from quartet_server.kernels.batch import Batch
from quartet_server.media.audio import decode_audio, speech_windows
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import DecoderPart, Family, Part
from quartet_server.models.modules import Weights, stacked, with_encoder_attention
from quartet_server.models.sharding import working_sizes
from quartet_server.wire.messages import Card, Encode, SpeechCard

_ENCODER, _DECODER = "model.encoder.", "model.decoder."


class _Listener:
    def __init__(self, weights: Weights) -> None:
        config = with_encoder_attention(weights.checkpoint.config)
        self._backend, self._rows = weights.backend, config.max_source_positions
        self._encoder = weights.module(lambda: WhisperEncoder(config), _ENCODER)
        self._features = WhisperFeatureExtractor.from_pretrained(weights.checkpoint.folder)
        self.weight_bytes = tensor_bytes(self._encoder)

    def prepare(self, request: Encode) -> Inputs:
        rate = self._features.sampling_rate
        samples = decode_audio(request.data, rate)
        windows = speech_windows(samples, rate, self._features.chunk_length)
        spectra = [self._features(window, sampling_rate=rate, return_tensors="pt") for window in windows]
        units = [Unit([{"spectrum": spectrum["input_features"][0]}], self._rows) for spectrum in spectra]
        return Inputs(units, seconds=len(samples) / rate)

    def encode(self, pieces: list[Piece]) -> list[Tensor]:
        return list(self._encoder(stacked(pieces, "spectrum", self._backend)).last_hidden_state)


def _languages(generation: Any) -> dict[str, int]:
    if not getattr(generation, "is_multilingual", True):
        return {}
    if not hasattr(generation, "lang_to_id"):
        raise LoadError("generation_config.json lists no languages. Take it from the Whisper that this was tuned from.")
    return {token.strip("<|>"): token_id for token, token_id in generation.lang_to_id.items()}


class _Writer(Decoder):
    """A layer's cross-attention KV has the shape of its own, so both live in one pool."""

    def __init__(self, weights: Weights) -> None:
        config, generation = weights.checkpoint.config, weights.checkpoint.generation_config
        self.backend = backend = weights.backend
        self.media_width = width = config.d_model
        self.vocabulary = config.vocab_size
        self.context, self.memory_tokens = config.max_target_positions, config.max_source_positions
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

        def ids(tokens: Any) -> Tensor:
            return torch.tensor(list(tokens or ()), dtype=torch.int64, device=backend.device)

        languages = _languages(generation)
        choices = [languages.values(), [generation.task_to_id["transcribe"]]] if languages else []
        self._start = generation.decoder_start_token_id
        self._header = [ids(choice) for choice in (*choices, [generation.no_timestamps_token_id])]
        self._never, self._not_first = ids(generation.suppress_tokens), ids(generation.begin_suppress_tokens)

    def remember(self, embedding: Tensor, pool: KvPool, batch: Batch) -> None:
        for index, layer in enumerate(self._layers):
            self._store(layer.encoder_attn, embedding, pool, index, batch)

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        if step.memory is None:
            raise ValueError("Whisper has nothing to listen to.")
        hidden = self._tokens.rows(step.ids) + self._positions(step.positions)
        for index, layer in enumerate(self._layers):
            normed = layer.self_attn_layer_norm(hidden)
            self._store(layer.self_attn, normed, pool, index, step.batch)
            hidden += self._attend(layer.self_attn, normed, pool, index, step.batch, causal=True)
            normed = layer.encoder_attn_layer_norm(hidden)
            hidden += self._attend(layer.encoder_attn, normed, pool, index, step.memory, causal=False)
            hidden += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        logits: Tensor = self._head(self._norm(hidden[step.keep]))
        return logits

    def constrain(self, tokens: list[int], logits: Tensor) -> None:
        """The header is the likeliest language, the task and "no timestamps". After it, the checkpoint's bans hold."""
        written = tokens[::-1].index(self._start) if self._start in tokens else len(tokens)
        if written < len(self._header):
            allowed = self._header[written]
            best = allowed[logits[allowed].argmax()]
            logits.fill_(-torch.inf)[best] = 0
            return
        logits[self._never] = -torch.inf
        if written == len(self._header):
            logits[self._not_first] = -torch.inf

    def _by_head(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (-1, self.kv_shape.head_size))

    def _store(self, module: Any, rows: Tensor, pool: KvPool, layer: int, batch: Batch) -> None:
        pool.write(layer, batch, self._by_head(module.k_proj(rows)), self._by_head(module.v_proj(rows)))

    def _attend(self, module: Any, rows: Tensor, pool: KvPool, layer: int, batch: Batch, *, causal: bool) -> Tensor:
        mixed = pool.attend(layer, batch, self._by_head(module.q_proj(rows)), Attention(module.scaling, causal))
        output: Tensor = module.out_proj(mixed.flatten(1))
        return output


def _card(checkpoint: Checkpoint, fingerprint: str, context: int) -> Card:
    generation = checkpoint.generation_config
    previous = getattr(generation, "prev_sot_token_id", None)
    speech = SpeechCard(generation.decoder_start_token_id, previous, _languages(generation))
    return Card(
        fingerprint, "transcribe", context, load_tokenizer(checkpoint).backend_tokenizer.to_str(), speech=speech
    )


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
            memory_tokens=rows,
        ),
        partial(_card, checkpoint),
        decoder_stages=(Role.DECODE,),
    )

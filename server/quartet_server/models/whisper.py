"""Whisper: the encoder in audio, and the whole decoder in decode, since its prompt is a few tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperDecoderLayer, WhisperEncoder

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Decoder, Step
from quartet_server.engine.encoding import Inputs
from quartet_server.kernels.backend import Attention, Backend, KvPool, KvShape, tensor_bytes
from quartet_server.kernels.batch import Batch
from quartet_server.media.audio import decode_audio, speech_windows
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import DecoderPart, EncoderPart, Family, load_tokenizer
from quartet_server.models.modules import ENCODER_ATTENTION, load_module
from quartet_server.wire.messages import Card, Encode, SpeechCard

_ENCODER, _DECODER = "model.encoder.", "model.decoder."


class _Listener:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        checkpoint.config._attn_implementation = ENCODER_ATTENTION
        self._backend = backend
        self._encoder = load_module(lambda: WhisperEncoder(checkpoint.config), checkpoint, _ENCODER, backend)
        self._features = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self.weight_bytes = tensor_bytes(self._encoder)

    def prepare(self, request: Encode) -> Inputs:
        rate = self._features.sampling_rate
        samples = decode_audio(request.data, rate)
        windows = speech_windows(samples, rate, self._features.chunk_length)
        spectra = [self._features(window, sampling_rate=rate, return_tensors="pt") for window in windows]
        return Inputs([[spectrum["input_features"][0]] for spectrum in spectra], seconds=len(samples) / rate)

    def encode(self, pieces: Tensor) -> Tensor:
        hidden: Tensor = self._encoder(pieces.to(self._backend.device, self._backend.dtype)).last_hidden_state
        return hidden


def _languages(generation: Any) -> dict[str, int]:
    if not getattr(generation, "is_multilingual", True):
        return {}
    if not hasattr(generation, "lang_to_id"):
        raise LoadError("generation_config.json lists no languages. Take it from the Whisper that this was tuned from.")
    return {token.strip("<|>"): token_id for token, token_id in generation.lang_to_id.items()}


class _Writer(Decoder):
    """A layer's cross-attention KV has the shape of its own, so both live in one pool."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        config, generation = checkpoint.config, checkpoint.generation_config
        self.backend = backend
        self.width, self.vocabulary = config.d_model, config.vocab_size
        self.context, self.memory_tokens = config.max_target_positions, config.max_source_positions
        heads = config.decoder_attention_heads
        self.kv_shape = KvShape(config.decoder_layers, heads, self.width // heads)

        def load(name: str, build: Any) -> Any:
            return load_module(build, checkpoint, f"{_DECODER}{name}.", backend)

        self._tokens = backend.matrix(checkpoint.projection(f"{_DECODER}embed_tokens", self.vocabulary, self.width))
        self._head = self._tokens
        if not config.tie_word_embeddings:
            self._head = backend.matrix(checkpoint.projection("proj_out", self.vocabulary, self.width))
        self._positions = load("embed_positions", lambda: torch.nn.Embedding(self.context, self.width))
        self._layers = [
            load(f"layers.{i}", lambda: WhisperDecoderLayer(config, 0)) for i in range(config.decoder_layers)
        ]
        self._norm = load("layer_norm", lambda: torch.nn.LayerNorm(self.width))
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
        return torch.unflatten(rows, 1, (self.kv_shape.heads, -1))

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


FAMILY = Family(
    encoders={Role.AUDIO: EncoderPart((_ENCODER,), _Listener)},
    decoder=DecoderPart((_DECODER, "proj_out."), _Writer, stages=(Role.DECODE,)),
    card=_card,
)

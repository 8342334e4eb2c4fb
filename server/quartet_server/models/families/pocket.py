"""Pocket TTS and Gradium Phonon: the talker in decode, and the codec in audio."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from quartet_server.contract.roles import Role
from quartet_server.engine.decoder import Step
from quartet_server.engine.generation.talker import Talker
from quartet_server.kernels.backend import KvPool, tensor_bytes
from quartet_server.models.cards import load_tokenizer
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.families.pocket_codec import codec_part
from quartet_server.models.family import DecoderPart, Family
from quartet_server.models.generic import PagedPass, pretrained
from quartet_server.models.llama import context_of, kv_shape_of
from quartet_server.models.sharding import working_sizes
from quartet_server.models.weights import Weights, use_backend_matrices
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, SpeechCard, TalkerCard, Voice


def _voice_files(folder: Path) -> dict[str, Path]:
    files = {file.stem: file for file in sorted(folder.glob("voices/*.safetensors"))}
    return {"default": default, **files} if (default := folder / "default-voice.safetensors").is_file() else files


def _read_voice(file: Path, config: Any) -> Tensor | tuple[Tensor, Tensor]:
    """Its latents, or its keys and values as [layers, rows, heads, head size]."""
    tensors: dict[str, Tensor] = safetensors.torch.load_file(file)
    shape = kv_shape_of(config)
    try:
        if "layers.0.keys" in tensors:
            keys, values = (
                torch.cat([tensors[f"layers.{layer}.{kind}"] for layer in range(shape.layers)]).transpose(1, 2)
                for kind in ("keys", "values")
            )
            if keys.shape == values.shape and keys.shape[2:] == (shape.heads, shape.head_size):
                return keys, values
        else:
            latents = tensors["speaker_wavs"][0].T if "speaker_wavs" in tensors else tensors["audio_prompt_latents"]
            if latents.shape[1:] == (getattr(config, "audio_prompt_dim", config.latent_dim),):
                return latents
    except (KeyError, IndexError, RuntimeError):
        pass
    raise LoadError(f"{file.name} is not a voice of this model.")


class _Talker(Talker):
    def __init__(self, weights: Weights) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        self.backend, self.kv_shape, self.context = weights.backend, kv_shape_of(config), context_of(config)
        self.vocabulary, self.media_width = config.vocab_size, config.hidden_size
        self.latent_size, self.voice_token = config.latent_dim, config.audio_prompt_token_id
        self._config, self._voices = config, _voice_files(checkpoint.folder)

        def setting(name: str, default: Any) -> Any:
            return default if (value := getattr(checkpoint.generation_config, name, None)) is None else value

        self.least_frames, self._threshold = setting("min_frames_before_eos", 6), setting("eos_threshold", -4.0)
        self._flow_steps = setting("num_flow_steps", 1)
        self._spread = math.sqrt(setting("temperature", 1.0)) if setting("do_sample", False) else 0.0

        self._model = model = pretrained(transformers.AutoModelForTextToWaveform, weights)
        self._body = body = model.model
        del model.loss_weighting
        body.embed_tokens.weight[config.audio_bos_token_id] = body.embed_audio_latents(body.bos_latent)
        # Phonon adds its conditions to each frame, and Pocket adds nothing.
        self._condition = body.embed_audio_latents(torch.zeros(self.latent_size)).to(self.backend.device)
        makers = {f"model.layers.{name}": maker for name, maker in weights.sharder.blocks(body.layers)}
        use_backend_matrices(model, self.backend, makers)
        self.weight_bytes = tensor_bytes(model.to(self.backend.device))

    def forward(self, step: Step, pool: KvPool) -> Tensor:
        hidden, attention = self._body.embed_tokens(step.ids), PagedPass(pool, step.batch)
        if step.media is not None:
            hidden[step.media[0]] = step.media[1]
        hidden, rotary = hidden[None], self._body.rotary_emb(hidden, step.positions[None])
        for layer in self._body.layers:
            hidden = layer(hidden, position_embeddings=rotary, quartet_pass=attention)
        output: Tensor = self._body.norm(hidden[0, step.keep])
        return output

    def voice(self, name: str) -> Tensor | tuple[Tensor, Tensor]:
        if name not in self._voices:
            raise ServingError(400, "The model has no such voice.", param="voice")
        voice = _read_voice(self._voices[name], self._config)
        return self._body.audio_prompt_proj(self._placed(voice)) if isinstance(voice, Tensor) else voice

    def sample_latents(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        latents = self._model.sample_latent(hidden, self._placed(noise) * self._spread, self._flow_steps)
        return self._model.denormalize_latents(latents.float()), self._model.eos_head(hidden)[:, 0] > self._threshold

    def embed(self, latents: Tensor) -> Tensor:
        """They travel as the codec takes them, since it has not got the talker's statistics."""
        normal = (latents.to(self.backend.device) - self._model.latent_mean) / self._model.latent_std
        frames: Tensor = self._body.audio_latent_proj(self._placed(normal)) + self._condition
        return frames

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.device, self.backend.dtype)


def _card(checkpoint: Checkpoint, processor: dict[str, Any], rate: int, fingerprint: str, context: int) -> Card:
    config, tokenizer, voices = checkpoint.config, load_tokenizer(checkpoint), {}
    for name, file in _voice_files(checkpoint.folder).items():
        voice = _read_voice(file, config)
        voices[name] = Voice(len(voice)) if isinstance(voice, Tensor) else Voice(voice[0].shape[1], computed=True)
    marks = ("audio_prompt_bos", "audio_prompt", "audio_bos", "audio_latent")
    talker = TalkerCard(
        config.audio_prompt_token_id,
        [getattr(config, f"{mark}_token_id") for mark in marks if hasattr(config, f"{mark}_token_id")],
        config.frame_rate,
        tail=processor.get("frames_after_eos", 2),
        short_tail=processor.get("frames_after_eos_short_text", 4),
        short_words=processor.get("short_text_max_words", 4),
    )
    if not isinstance(tokenizer.chat_template, str):
        raise LoadError("The checkpoint has no chat_template.jinja, which lays out its prompts.")
    return Card(
        fingerprint,
        "speak",
        context,
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.chat_template,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        speech=SpeechCard(rate, voices, talker),
    )


def family(checkpoint: Checkpoint) -> Family:
    config, voices = checkpoint.config, _voice_files(checkpoint.folder)
    if not voices:
        raise LoadError("The checkpoint has no voice: neither voices/*.safetensors nor default-voice.safetensors.")
    file = checkpoint.folder / "processor_config.json"  # transformers' own reader would load the codec
    processor = json.loads(file.read_bytes()) if file.is_file() else {}
    codec, rate = codec_part(checkpoint, processor.get("fade_in_duration", 0.005))
    talker = DecoderPart(
        ("",),
        working_sizes(kv_shape_of(config).heads),
        _Talker,
        config.hidden_size,
        whole_first=True,
        shape=kv_shape_of(config),
        context=context_of(config),
        vocabulary=config.hidden_size,
    )
    card = partial(_card, checkpoint, processor, rate)
    return Family({}, talker, card, (Role.DECODE,), vocoder=codec, files=tuple(voices.values()))

"""Pocket TTS and Gradium Phonon: the talker runs in the decode stage, and its codec in the audio stage."""

import contextlib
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
from quartet_server.engine.kvcache.memory import KvCache
from quartet_server.engine.kvcache.spec import CacheShape
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.cards import load_tokenizer, special_tokens
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.configs import context_of, kv_shape_of
from quartet_server.models.errors import LoadError
from quartet_server.models.families.pocket_codec import codec_part
from quartet_server.models.family import DecoderPart, Family
from quartet_server.models.generic.paged import PAGED_ATTENTION, AttentionCall, PagedPass
from quartet_server.models.sharding import tensor_parallel_sizes
from quartet_server.models.weights import Weights, use_backend_matrices
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Card, SpeechCard, TalkerCard, Voice


def _voice_files(folder: Path) -> dict[str, Path]:
    """Returns each voice's file by the voice's name, with the default voice first."""
    files = {file.stem: file for file in sorted(folder.glob("voices/*.safetensors"))}
    default = folder / "default-voice.safetensors"
    return {"default": default, **files} if default.is_file() else files


def _read_voice(file: Path, config: Any) -> Tensor | tuple[Tensor, Tensor]:
    """Returns a voice's latents, [rows, latent size], or its keys and values, each [layers, rows, heads, head size]."""
    tensors: dict[str, Tensor] = safetensors.torch.load_file(file)
    shape = kv_shape_of(config)

    def all_layers(kind: str) -> Tensor:
        return torch.cat([tensors[f"layers.{layer}.{kind}"] for layer in range(shape.layers)]).transpose(1, 2)

    with contextlib.suppress(KeyError, IndexError, RuntimeError):  # a tensor is missing, or has another shape
        if "layers.0.keys" in tensors:
            keys = all_layers("keys")
            values = all_layers("values")
            if keys.shape == values.shape and keys.shape[2:] == (shape.heads, shape.head_size):
                return keys, values
        else:
            latents = tensors["speaker_wavs"][0].T if "speaker_wavs" in tensors else tensors["audio_prompt_latents"]
            if latents.shape[1:] == (getattr(config, "audio_prompt_dim", config.latent_dim),):
                return latents
    raise LoadError(f"{file.name} is not a voice of this model.")


def _load_whole(weights: Weights) -> Any:
    """Loads the model as transformers does, on the CPU, with paged attention."""
    model, loading_info = transformers.AutoModelForTextToWaveform.from_pretrained(
        weights.checkpoint.folder,
        dtype=weights.backend.dtype,
        attn_implementation=PAGED_ATTENTION,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if loading_info["missing_keys"]:
        raise LoadError(f"The checkpoint has no tensor {min(loading_info['missing_keys'])}.")
    return model.eval().requires_grad_(False)


class PocketTalker(Talker):
    """transformers' model on paged attention. Each step's hidden state conditions a flow that samples one frame."""

    def __init__(self, weights: Weights) -> None:
        checkpoint = weights.checkpoint
        config = checkpoint.config
        self.backend = weights.backend
        self.cache_shape = CacheShape.of(kv_shape_of(config))
        self.context = context_of(config)
        self.vocabulary = config.vocab_size
        self.media_width = config.hidden_size
        self.latent_size = config.latent_dim
        self.voice_token = config.audio_prompt_token_id
        self._config = config
        self._tp_group = weights.tp_group
        self._calls = [AttentionCall(0, layer) for layer in range(config.num_hidden_layers)]
        self._voice_files = _voice_files(checkpoint.folder)

        def setting(name: str, default: Any) -> Any:
            value = getattr(checkpoint.generation_config, name, None)
            return default if value is None else value

        self.min_frames = setting("min_frames_before_eos", 6)
        self._eos_threshold = setting("eos_threshold", -4.0)
        self._flow_steps = setting("num_flow_steps", 1)
        self._noise_scale = math.sqrt(setting("temperature", 1.0)) if setting("do_sample", False) else 0.0

        model = _load_whole(weights)
        backbone = model.model
        self._model = model
        self._backbone = backbone
        del model.loss_weighting  # only training uses it
        # The first frame's input is a learned latent. With it in the embedding table, a prompt is plain token ids.
        backbone.embed_tokens.weight[config.audio_bos_token_id] = backbone.embed_audio_latents(backbone.bos_latent)
        # Phonon adds its conditions to each frame, and Pocket adds nothing.
        self._condition = backbone.embed_audio_latents(torch.zeros(self.latent_size)).to(self.backend.device)
        factories = {f"model.layers.{name}": factory for name, factory in weights.sharder.shard_blocks(backbone.layers)}
        use_backend_matrices(model, self.backend, factories)
        self.weight_bytes = tensor_bytes(model.to(self.backend.device))

    def forward(self, step: Step, cache: KvCache) -> Tensor:
        """Returns the hidden states of the rows to keep, [kept rows, width]."""
        hidden = self._backbone.embed_tokens(step.ids)
        if step.media is not None:
            media_rows, embeddings = step.media
            hidden[media_rows] = embeddings
        rotary = self._backbone.rotary_emb(hidden, step.positions[None])
        paged_pass = PagedPass(step, cache, self._calls, self._tp_group)
        hidden = hidden[None]
        for layer in self._backbone.layers:
            hidden = layer(hidden, position_embeddings=rotary, quartet_pass=paged_pass)
        output: Tensor = self._backbone.norm(hidden[0, step.keep])
        return output

    def voice(self, name: str) -> Tensor | tuple[Tensor, Tensor]:
        if name not in self._voice_files:
            raise ServingError(400, "The model has no such voice.", param="voice")
        voice = _read_voice(self._voice_files[name], self._config)
        return self._backbone.audio_prompt_proj(self._to_backend(voice)) if isinstance(voice, Tensor) else voice

    def sample_latents(self, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        normalized = self._model.sample_latent(hidden, self._to_backend(noise) * self._noise_scale, self._flow_steps)
        latents = self._model.denormalize_latents(normalized.float())
        ended = self._model.eos_head(hidden)[:, 0] > self._eos_threshold
        return latents, ended

    def embed(self, latents: Tensor) -> Tensor:
        """Turns frames' latents, [frames, latent size], into the decoder's inputs, [frames, width]."""
        # Latents travel denormalized, as the codec takes them, since the codec does not have the talker's statistics.
        normalized = (latents.to(self.backend.device) - self._model.latent_mean) / self._model.latent_std
        frames: Tensor = self._backbone.audio_latent_proj(self._to_backend(normalized)) + self._condition
        return frames

    def _to_backend(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.device, self.backend.dtype)


def _describe_voice(file: Path, config: Any) -> Voice:
    voice = _read_voice(file, config)
    if isinstance(voice, Tensor):
        return Voice(rows=len(voice))
    keys, _ = voice
    return Voice(rows=keys.shape[1], computed=True)


def _build_card(
    checkpoint: Checkpoint, processor_config: dict[str, Any], rate: int, fingerprint: str, context: int
) -> Card:
    config = checkpoint.config
    tokenizer = load_tokenizer(checkpoint)
    voices = {name: _describe_voice(file, config) for name, file in _voice_files(checkpoint.folder).items()}
    placeholder_keys = [
        f"{name}_token_id" for name in ("audio_prompt_bos", "audio_prompt", "audio_bos", "audio_latent")
    ]
    talker = TalkerCard(
        voice_token=config.audio_prompt_token_id,
        placeholders=[getattr(config, key) for key in placeholder_keys if hasattr(config, key)],
        frame_rate=config.frame_rate,
        tail=processor_config.get("frames_after_eos", 2),
        short_tail=processor_config.get("frames_after_eos_short_text", 4),
        short_words=processor_config.get("short_text_max_words", 4),
    )
    if not isinstance(tokenizer.chat_template, str):
        raise LoadError("The checkpoint has no chat_template.jinja, which lays out its prompts.")
    return Card(
        fingerprint,
        "speak",
        context,
        tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.chat_template,
        special_tokens=special_tokens(tokenizer),
        speech=SpeechCard(rate, voices, talker),
    )


def family(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config
    voice_files = _voice_files(checkpoint.folder)
    if not voice_files:
        raise LoadError("The checkpoint has no voice: neither voices/*.safetensors nor default-voice.safetensors.")
    processor_file = checkpoint.folder / "processor_config.json"  # transformers' own reader would load the codec
    processor_config = json.loads(processor_file.read_bytes()) if processor_file.is_file() else {}
    codec, rate = codec_part(checkpoint, processor_config.get("fade_in_duration", 0.005))
    talker = DecoderPart(
        prefixes=("",),
        tensor_parallel_sizes=tensor_parallel_sizes(kv_shape_of(config).heads),
        load=PocketTalker,
        width=config.hidden_size,
        whole_first=True,
        cache_shape=lambda _: CacheShape.of(kv_shape_of(config)),
        context=context_of(config),
        vocabulary=config.hidden_size,  # a step's output is hidden states, and not logits
    )
    return Family(
        encoders={},
        decoder=talker,
        card=partial(_build_card, checkpoint, processor_config, rate),
        decoder_stages=(Role.DECODE,),
        vocoder=codec,
        files=tuple(voice_files.values()),
    )

"""Pocket TTS's codec, made to stream: transformers' modules, with each utterance's padding and KV kept apart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.pocket_tts_audio_tokenizer import modeling_pocket_tts_audio_tokenizer as modeling

from quartet_server.engine.vocoder_runner import MOST_FRAMES, Codec, Reader
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.checkpoint import Checkpoint, LoadError
from quartet_server.models.family import Part
from quartet_server.models.weights import Weights
from quartet_server.storage.companions import codec_folder, codec_source


class _Codec:
    def __init__(self, fade_seconds: float, weights: Weights) -> None:
        config = weights.checkpoint.config
        config._attn_implementation = "sdpa"
        self.backend, self.latent_size = weights.backend, config.latent_dim
        self.fade = torch.linspace(0, 1, int(fade_seconds * config.sampling_rate))
        self.entry = weights.module(
            lambda: nn.Conv1d(self.latent_size, config.hidden_size, 1, bias=False), "latent_proj."
        )
        self.decoder = weights.module(
            lambda: modeling.PocketTTSAudioTokenizerDecoderModel(config.decoder_config), "decoder."
        )
        self.weight_bytes = tensor_bytes(self.entry, self.decoder)

    def stream(self) -> Callable[[Tensor], Tensor]:
        return _Stream(self)


class _Stream:
    def __init__(self, codec: _Codec) -> None:
        self._codec = codec
        self._cache = DynamicCache(config=codec.decoder.config)
        self._tails: dict[nn.Module, Tensor] = {}
        """The last inputs of each convolution."""
        self._fade = codec.fade

    def __call__(self, latents: Tensor) -> Tensor:
        backend, decoder = self._codec.backend, self._codec.decoder
        hidden = self._run(decoder.upsample, self._codec.entry(latents.to(backend.device, backend.dtype).T[None]))
        hidden = decoder.decoder_transformer(hidden.mT, cache=self._cache, use_cache=True).last_hidden_state.mT
        samples = self._run(decoder.decoder_seanet.layers, hidden)[0, 0].float().cpu()
        fade, self._fade = self._fade[: len(samples)], self._fade[len(samples) :]
        samples[: len(fade)] *= fade  # a new state begins with a click
        return samples

    def _run(self, module: Any, hidden: Tensor) -> Tensor:
        if isinstance(module, nn.ModuleList):
            for layer in module:
                hidden = self._run(layer, hidden)
            return hidden
        output: Tensor
        if isinstance(module, modeling.PocketTTSAudioTokenizerResnetBlock):
            output = self._run(module.shortcut, hidden) + self._run(module.block, hidden)
        elif isinstance(module, modeling.PocketTTSAudioTokenizerConv1d):
            output = module.conv(self._behind_its_tail(module, hidden, int(module.padding_total)))
        elif isinstance(module, modeling.PocketTTSAudioTokenizerConvTranspose1d):
            # Its kernel is twice its stride, so each input reaches into the next one's outputs.
            (stride,) = module.conv.stride
            output = module.conv(self._behind_its_tail(module, hidden, 1))[..., stride:-stride]
        else:
            output = module(hidden)
        return output

    def _behind_its_tail(self, module: nn.Module, hidden: Tensor, length: int) -> Tensor:
        tail = self._tails[module] if module in self._tails else hidden.new_zeros(*hidden.shape[:2], length)
        joined = torch.cat([tail, hidden], dim=2)
        self._tails[module] = joined[..., joined.shape[2] - length :].clone()
        return joined


def codec_part(talker: Checkpoint, fade_seconds: float) -> tuple[Part[Codec | Reader], int]:
    """With its sample rate."""
    if (folder := codec_folder(talker.folder)) is None:
        raise LoadError(
            f"Its codec, {codec_source(talker.folder) or 'which no processor_config.json names'}, is missing."
        )
    checkpoint = Checkpoint(folder)
    config = checkpoint.config
    if config.model_type != "pocket_tts_audio_tokenizer" or config.latent_dim != talker.config.latent_dim:
        raise LoadError(f"{folder} is not a codec for this model.")
    if (config.use_causal_conv, config.pad_mode, config.trim_right_ratio) != (True, "constant", 1):
        raise LoadError("Its codec looks ahead, and so cannot stream.")
    load, rows = partial(_Codec, fade_seconds), MOST_FRAMES * config.frame_size
    part: Part[Codec | Reader] = Part(
        ("decoder.", "latent_proj."), [1], load, config.num_filters, rows, checkpoint=checkpoint
    )
    return part, config.sampling_rate

"""Pocket TTS's codec, made to stream: transformers' modules, with each utterance's padding and KV kept apart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.models.pocket_tts_audio_tokenizer import modeling_pocket_tts_audio_tokenizer as modeling

from quartet_server.engine.vocoder_runner import MAX_FRAMES_PER_PASS, Codec, Synthesizer
from quartet_server.kernels.backend import tensor_bytes
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.family import Part
from quartet_server.models.weights import Weights
from quartet_server.storage.companions import codec_folder, codec_source


class PocketCodec:
    """The weights of the codec's decoder, which all utterances share."""

    def __init__(self, fade_seconds: float, weights: Weights) -> None:
        config = weights.checkpoint.config
        config._attn_implementation = "sdpa"
        self.backend = weights.backend
        self.latent_size = config.latent_dim
        self.fade_in = torch.linspace(0, 1, int(fade_seconds * config.sampling_rate))
        self.latent_proj = weights.load_module(
            lambda: nn.Conv1d(self.latent_size, config.hidden_size, 1, bias=False), "latent_proj."
        )
        self.decoder = weights.load_module(
            lambda: modeling.PocketTTSAudioTokenizerDecoderModel(config.decoder_config), "decoder."
        )
        self.weight_bytes = tensor_bytes(self.latent_proj, self.decoder)

    def stream(self) -> Callable[[Tensor], Tensor]:
        return PocketCodecStream(self)


class PocketCodecStream:
    """Decodes one utterance a few frames at a time, and gives the samples that decoding it whole would give."""

    def __init__(self, codec: PocketCodec) -> None:
        self._codec = codec
        self._cache = DynamicCache(config=codec.decoder.config)
        self._tails: dict[nn.Module, Tensor] = {}
        """The last inputs of each convolution, which take the place of its left padding in the next call."""
        self._remaining_fade = codec.fade_in

    def __call__(self, latents: Tensor) -> Tensor:
        """Turns the utterance's next latents, [frames, latent size], into its next samples."""
        backend = self._codec.backend
        decoder = self._codec.decoder
        # The convolutions take [1, channels, time], and the transformer takes [1, time, channels].
        hidden = self._codec.latent_proj(latents.to(backend.device, backend.dtype).T[None])
        hidden = self._run(decoder.upsample, hidden)
        hidden = decoder.decoder_transformer(hidden.mT, cache=self._cache, use_cache=True).last_hidden_state.mT
        samples = self._run(decoder.decoder_seanet.layers, hidden)[0, 0].float().cpu()
        fade = self._remaining_fade[: len(samples)]
        self._remaining_fade = self._remaining_fade[len(samples) :]
        samples[: len(fade)] *= fade  # or the utterance would begin with a click
        return samples

    def _run(self, module: Any, hidden: Tensor) -> Tensor:
        """Runs one of transformers' modules, with each convolution going on from where the last call left it."""
        if isinstance(module, nn.ModuleList):
            for layer in module:
                hidden = self._run(layer, hidden)
            return hidden
        output: Tensor
        if isinstance(module, modeling.PocketTTSAudioTokenizerResnetBlock):
            output = self._run(module.shortcut, hidden) + self._run(module.block, hidden)
        elif isinstance(module, modeling.PocketTTSAudioTokenizerConv1d):
            output = module.conv(self._prepend_tail(module, hidden, int(module.padding_total)))
        elif isinstance(module, modeling.PocketTTSAudioTokenizerConvTranspose1d):
            # Its kernel is twice its stride, so each input reaches into the next one's outputs.
            (stride,) = module.conv.stride
            output = module.conv(self._prepend_tail(module, hidden, 1))[..., stride:-stride]
        else:
            output = module(hidden)
        return output

    def _prepend_tail(self, module: nn.Module, hidden: Tensor, length: int) -> Tensor:
        """Puts the module's last `length` inputs, at first zeros, before `hidden`, and saves the new last ones."""
        tail = self._tails[module] if module in self._tails else hidden.new_zeros(*hidden.shape[:2], length)
        joined = torch.cat([tail, hidden], dim=2)
        self._tails[module] = joined[..., joined.shape[2] - length :].clone()
        return joined


def codec_part(talker: Checkpoint, fade_seconds: float) -> tuple[Part[Codec | Synthesizer], int]:
    """Describes a talker's codec, which is a checkpoint of its own, and returns its sample rate too."""
    folder = codec_folder(talker.folder)
    if folder is None:
        source = codec_source(talker.folder) or "which no processor_config.json names"
        raise LoadError(f"Its codec, {source}, is missing.")
    checkpoint = Checkpoint(folder)
    config = checkpoint.config
    if config.model_type != "pocket_tts_audio_tokenizer" or config.latent_dim != talker.config.latent_dim:
        raise LoadError(f"{folder} is not a codec for this model.")
    is_causal = config.use_causal_conv and config.pad_mode == "constant" and config.trim_right_ratio == 1
    if not is_causal:
        raise LoadError("Its codec looks ahead, and so cannot stream.")
    part: Part[Codec | Synthesizer] = Part(
        prefixes=("decoder.", "latent_proj."),
        tensor_parallel_sizes=[1],
        load=partial(PocketCodec, fade_seconds),
        width=config.num_filters,
        working_rows=MAX_FRAMES_PER_PASS * config.frame_size,
        checkpoint=checkpoint,
    )
    return part, config.sampling_rate

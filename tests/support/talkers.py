"""Tiny Pocket TTS and Phonon checkpoints, and the speech that transformers makes with them."""

import itertools
from dataclasses import dataclass
from unittest import mock

import safetensors.torch
import tokenizers
import torch
import transformers

from quartet_server.engine.generation.talker import noise
from tests.support.engine import save_tiny

LATENT_SIZE = 8
AUDIO_TOKENS = {
    f"{name}_token": f"<|{name}|>" for name in ("audio_prompt", "audio_latent", "audio_bos", "audio_prompt_bos")
}
SENTENCES = [
    "Hi.",
    "Good morning to you.",
    "It rains on the hill today.",
    "A fox",
    "Where is the nearest station, please?",
    "Nine green bottles.",
    "We sail at dawn if the wind holds.",
    "No, not that one!",
]


@dataclass
class ReferenceTalker:
    """transformers' own model and processor, with the latents of each voice."""

    model: transformers.PreTrainedModel
    processor: transformers.PocketTTSProcessor
    voices: dict

    @torch.inference_mode()
    def say(self, text, seed, voice="anna"):
        """Returns transformers' samples, when its noise is what the server would use for this seed."""
        frames = itertools.count()
        with mock.patch("torch.randn", lambda *_, **__: noise(seed, next(frames), LATENT_SIZE)[None]):
            (latents,) = self.model.generate(**self.inputs(text, voice))
        return self.processor.decode(latents).numpy()

    def inputs(self, text, voice):
        content = [{"type": "audio"}, {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template([{"role": "user", "content": content}])
        return self.processor(prompt, audio_prompt_latents=[self.voices[voice]], return_tensors="pt")


def _tokenizer(audio_tokens):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=audio_tokens
    )


def _save_codec(folder):
    """Saves and returns a codec whose attention window is shorter than an utterance."""
    config = transformers.PocketTTSAudioTokenizerConfig(
        hidden_size=16,
        upsample_groups=16,
        num_filters=4,
        intermediate_size=24,
        latent_dim=LATENT_SIZE,
        num_attention_heads=2,
        num_key_value_heads=2,
        sliding_window=40,
        layer_scale_initial_scale=0.5,
        initializer_range=0.3,
    )
    model = save_tiny(folder, config, transformers.AutoModel)
    with torch.no_grad():
        last_conv = model.decoder.decoder_seanet.layers[-1].conv
        peak = model.decode(2 * torch.randn(1, 20, LATENT_SIZE)).audio_values.abs().max()
        for parameter in last_conv.parameters():
            parameter *= 0.3 / peak  # or every sample would be clipped
    model.save_pretrained(folder)
    return model


def save_talker(folder, model_type, threshold=None):
    """Saves a talker with its codec and voices, and returns it. Speech ends once a frame's score passes `threshold`."""
    is_pocket = model_type == "pocket_tts"
    audio_tokens = dict(AUDIO_TOKENS)
    voice_width = LATENT_SIZE
    phonon_settings = {}
    if not is_pocket:
        del audio_tokens["audio_prompt_bos_token"]
        voice_width = 12
        phonon_settings = {"audio_prompt_dim": voice_width, "duration_delta": 0.2}
    tokenizer = _tokenizer(audio_tokens)
    config = transformers.AutoConfig.for_model(
        model_type,
        flow_head_config={"hidden_size": 24, "num_hidden_layers": 2, "latent_dim": LATENT_SIZE, "condition_dim": 32},
        vocab_size=270,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        latent_dim=LATENT_SIZE,
        num_attention_heads=2,
        initializer_range=0.1,
        pad_token_id=tokenizer.pad_token_id,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in audio_tokens.items()},
        **phonon_settings,
    )
    model = save_tiny(folder, config, transformers.AutoModelForTextToWaveform)
    model.latent_mean.normal_(0, 0.3)
    model.latent_std.uniform_(0.5, 1.5)
    voices = {"anna": torch.randn(5, voice_width), "bert": torch.randn(37, voice_width)}
    opening = audio_tokens.get("audio_prompt_bos_token", "") + audio_tokens["audio_prompt_token"]
    template = "{% for part in messages[0].content %}{{ part.text or '" + opening + "' }}{% endfor %}<|audio_bos|>"
    features = transformers.PocketTTSFeatureExtractor()
    processor = transformers.PocketTTSProcessor(features, tokenizer, _save_codec(folder / "codec"), template)
    talker = ReferenceTalker(model, processor, voices)

    # About one frame in ten ends the speech, so that lengths differ.
    model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=0.7, use_cache=True)
    inputs = talker.inputs(SENTENCES[2], "anna")
    scores = model.generate(**inputs, eos_threshold=1e9, return_dict_in_generate=True, output_scores=True).scores
    model.generation_config.eos_threshold = threshold or float(torch.cat(scores).quantile(0.9))
    model.save_pretrained(folder)
    talker.model = type(model).from_pretrained(folder)
    processor.save_pretrained(folder)
    (folder / "voices").mkdir()
    for name, latents in voices.items():
        safetensors.torch.save_file({"audio_prompt_latents": latents}, folder / f"voices/{name}.safetensors")
    if is_pocket:
        _save_as_kv(talker, "bert", folder / "voices/computed.safetensors")
    return talker


@torch.inference_mode()
def _save_as_kv(talker, voice, file):
    """Saves a voice in the other form that checkpoints use: the keys and values that its rows give."""
    latents = talker.voices[voice]
    ids = talker.inputs("a", voice)["input_ids"][:, :-2]  # without the text and <|audio_bos|>
    layers = talker.model.model(input_ids=ids, audio_prompt_latents=latents[None], use_cache=True).cache.layers
    tensors = {}
    for index, layer in enumerate(layers):
        tensors[f"layers.{index}.keys"] = layer.keys.contiguous()
        tensors[f"layers.{index}.values"] = layer.values.contiguous()
    safetensors.torch.save_file(tensors, file)

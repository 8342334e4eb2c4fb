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

LATENT = 8
MARKS = {f"{name}_token": f"<|{name}|>" for name in ("audio_prompt", "audio_latent", "audio_bos", "audio_prompt_bos")}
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
class Talker:
    model: transformers.PreTrainedModel
    processor: transformers.PocketTTSProcessor
    voices: dict

    @torch.inference_mode()
    def say(self, text, seed, voice="anna"):
        """transformers' samples, for the noise that this seed gives."""
        frames = itertools.count()
        with mock.patch("torch.randn", lambda *_, **__: noise(seed, next(frames), LATENT)[None]):
            (latents,) = self.model.generate(**self.inputs(text, voice))
        return self.processor.decode(latents).numpy()

    def inputs(self, text, voice):
        content = [{"type": "audio"}, {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template([{"role": "user", "content": content}])
        return self.processor(prompt, audio_prompt_latents=[self.voices[voice]], return_tensors="pt")


def _tokenizer(marks):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", extra_special_tokens=marks)


def _codec(folder):
    """Its attention's window is shorter than an utterance."""
    config = transformers.PocketTTSAudioTokenizerConfig(
        **{"hidden_size": 16, "upsample_groups": 16, "num_filters": 4, "intermediate_size": 24, "latent_dim": LATENT},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 40, "layer_scale_initial_scale": 0.5},
        initializer_range=0.3,
    )
    model = save_tiny(folder, config, transformers.AutoModel)
    with torch.no_grad():
        last = model.decoder.decoder_seanet.layers[-1].conv
        peak = model.decode(2 * torch.randn(1, 20, LATENT)).audio_values.abs().max()
        for parameter in last.parameters():
            parameter *= 0.3 / peak  # or every sample would be clipped
    model.save_pretrained(folder)
    return model


def save_talker(folder, model_type, threshold=None):
    pocket = model_type == "pocket_tts"
    marks = dict(list(MARKS.items())[: 4 if pocket else 3])
    tokenizer, width = _tokenizer(marks), LATENT if pocket else 12
    config = transformers.AutoConfig.for_model(
        model_type,
        flow_head_config={"hidden_size": 24, "num_hidden_layers": 2, "latent_dim": LATENT, "condition_dim": 32},
        **{"vocab_size": 270, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "latent_dim": LATENT},
        **{"num_attention_heads": 2, "initializer_range": 0.1, "pad_token_id": tokenizer.pad_token_id},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()},
        **({} if pocket else {"audio_prompt_dim": width, "duration_delta": 0.2}),
    )
    model = save_tiny(folder, config, transformers.AutoModelForTextToWaveform)
    model.latent_mean.normal_(0, 0.3)
    model.latent_std.uniform_(0.5, 1.5)
    voices = {"anna": torch.randn(5, width), "bert": torch.randn(37, width)}
    opening = marks.get("audio_prompt_bos_token", "") + marks["audio_prompt_token"]
    template = "{% for part in messages[0].content %}{{ part.text or '" + opening + "' }}{% endfor %}<|audio_bos|>"
    features = transformers.PocketTTSFeatureExtractor()
    processor = transformers.PocketTTSProcessor(features, tokenizer, _codec(folder / "codec"), template)
    talker = Talker(model, processor, voices)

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
    if pocket:
        _save_as_kv(talker, "bert", folder / "voices/computed.safetensors")
    return talker


@torch.inference_mode()
def _save_as_kv(talker, voice, file):
    latents, ids = talker.voices[voice], talker.inputs("a", voice)["input_ids"][:, :-2]
    layers = talker.model.model(input_ids=ids, audio_prompt_latents=latents[None], use_cache=True).cache.layers
    kinds = ("keys", "values")
    tensors = {f"layers.{n}.{kind}": getattr(it, kind).contiguous() for n, it in enumerate(layers) for kind in kinds}
    safetensors.torch.save_file(tensors, file)

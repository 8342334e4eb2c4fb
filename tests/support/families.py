"""Tiny configurations of each family that is served, and checks that any backend must pass."""

import numpy as np
import torch
import transformers

from quartet_server.contract.roles import Role
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.registry import family_of
from quartet_server.models.weights import Weights
from quartet_server.wire.messages import MediaRef, TranscriptionOptions
from tests.support.engine import Engine, generation, load_decoder, save_tiny, tiny_config

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
MIXED_LAYERS = ["full_attention", "sliding_attention"]
WHISPER_END = 200
WHISPER_START = 201

# Each entry is a model type and its changes to the tiny config. `FUSED` must run on `LlamaDecoder`, and `GENERIC` on
# `GenericDecoder`.
FUSED = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "layer_types": MIXED_LAYERS}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": YARN_ROPE}),
}
GENERIC = {
    "llama with gelu": ("llama", {"hidden_act": "gelu"}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "phi3": ("phi3", {}),
    "gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"head_dim": 16, "sliding_window": 20, "layer_types": MIXED_LAYERS}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}


def save_family(folder, name, **options):
    """Saves the checkpoint of an entry of `FUSED` or `GENERIC`, and returns transformers' model."""
    model_type, changes = (FUSED | GENERIC)[name]
    return save_tiny(folder, tiny_config(model_type, **changes), **options)


def save_whisper(folder):
    """Saves a tiny multilingual Whisper, without a tokenizer, and returns transformers' model."""
    config = transformers.WhisperConfig(
        encoder_layers=2,
        decoder_layers=2,
        encoder_ffn_dim=40,
        decoder_ffn_dim=40,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        vocab_size=211,
        d_model=32,
        init_std=0.3,
        max_target_positions=64,
        pad_token_id=WHISPER_END,
        bos_token_id=WHISPER_END,
        eos_token_id=WHISPER_END,
        decoder_start_token_id=WHISPER_START,
    )
    model = save_tiny(folder, config, transformers.AutoModelForSpeechSeq2Seq)
    # Otherwise it writes one letter over and over, which the gateway takes for a loop.
    model.model.decoder.embed_positions.weight.data *= 8
    model.save_pretrained(folder)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=WHISPER_START,
        eos_token_id=WHISPER_END,
        pad_token_id=WHISPER_END,
        no_timestamps_token_id=210,
        suppress_tokens=[*range(0, 200, 3), *range(201, 211)],
        begin_suppress_tokens=[*range(100), WHISPER_END],
        is_multilingual=True,
        lang_to_id={"<|en|>": 202, "<|de|>": 203, "<|fr|>": 204},
        task_to_id={"transcribe": 205, "translate": 206},
        alignment_heads=[[0, 1], [1, 0], [1, 1]],
    )
    model.generation_config.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return model


def load_encoder(folder, stage: Role, backend):
    checkpoint = Checkpoint(folder)
    with torch.inference_mode():
        return family_of(checkpoint).encoders[stage].load(Weights(checkpoint, backend, TensorParallelGroup()))


@torch.inference_mode()
def check_whisper(folder, backend, tolerance=2e-3, recordings=3):
    """Checks that recordings which join a batch at different steps each get what transformers gives them alone."""
    model = save_whisper(folder)
    features = torch.from_numpy(np.random.default_rng(0).standard_normal((recordings, 80, 3000), dtype=np.float32))
    embeddings = load_encoder(folder, Role.AUDIO, backend).encode([{"spectrum": spectrum} for spectrum in features])
    engine = Engine(load_decoder(folder, backend), end_tokens={WHISPER_END})
    for number, embedding in enumerate(embeddings):
        engine.start(
            number, generation([WHISPER_START], 13, media=[MediaRef("key", 1500)]), feed=[pack_embedding(embedding)]
        )
        engine.step()
    engine.run()
    for number, spectrum in enumerate(features[:, None]):
        answer = engine.answer(number)
        expected = model(spectrum, decoder_input_ids=torch.tensor([[WHISPER_START, *answer[:-1]]])).logits[0]
        torch.testing.assert_close(torch.stack(engine.logits[number]), expected, atol=tolerance, rtol=0)
        generated = model.generate(spectrum, task="transcribe", max_new_tokens=10, return_dict_in_generate=True)
        assert [WHISPER_START, *answer] == generated["sequences"][0].tolist()


@torch.inference_mode()
def check_whisper_alignment(folder, backend, **engine_options):
    """Checks the ticks of two transcripts that are timed together, one of them over a part of its window."""
    model = save_whisper(folder)
    features = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 80, 3000), dtype=np.float32))
    embeddings = load_encoder(folder, Role.AUDIO, backend).encode([{"spectrum": spectrum} for spectrum in features])
    engine = Engine(load_decoder(folder, backend), end_tokens={WHISPER_END}, **engine_options)
    lengths = (1500, 200)
    for number, ticks in enumerate(lengths):
        options = TranscriptionOptions(aligned_ticks=ticks)
        request = generation([WHISPER_START], 23, media=[MediaRef("key", 1500)], transcription=options)
        engine.start(number, request, feed=[pack_embedding(embeddings[number])])
    engine.run()
    for number, ticks in enumerate(lengths):
        expected = model.generate(
            features[number, None],
            attention_mask=(torch.arange(3000) < 2 * ticks)[None].long(),
            task="transcribe",
            max_new_tokens=20,
            return_token_timestamps=True,
            return_dict_in_generate=True,
            force_unique_generate_call=True,
        )
        assert [WHISPER_START, *engine.answer(number)] == expected["sequences"][0].tolist()
        assert engine.events[number][-1].ticks == (expected["token_timestamps"][0, 1:] / 0.02).round().tolist()

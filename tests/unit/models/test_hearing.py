"""Sound on the general path: the encoder and the decoder together, against transformers' whole model."""

import base64
import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers

from quartet_server.contract.roles import Role
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.media.audio import Sound, decode_audio, windows
from quartet_server.media.preparation import ReleasedError, never_stop
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.errors import LoadError
from quartet_server.models.generic import audio_processing
from quartet_server.models.registry import family_of
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, MediaRef
from tests.support.engine import Engine, generation, largest_error, load_decoder
from tests.support.families import load_encoder
from tests.support.hearing import (
    prompt_text,
    reference_inputs,
    save_sound_model,
    save_sound_processor,
)
from tests.support.paths import POOL_TOKENS, TOLERANCE, native_backend
from tests.support.prompts import RATE, picture, sound, wav
from tests.unit.models.test_generic import change_tensors
from tests.unit.models.test_vision import encode as encode_image

QUICK = ("qwen3_asr", "qwen3_omni_moe")
HEARD = [*QUICK, "qwen3_omni_moe_thinker", "gemma4", "gemma4_unified", "glmasr", "moss_transcribe_diarize"]
HEARD += ["muse_spark", "nemo_speechlm", "omniasr", "audioflamingo3", "musicflamingo"]
NEEDS_TORCHAUDIO = {
    "fun_asr_nano": "FunAsrNanoFeatureExtractor",
    "granite_speech": "GraniteSpeechFeatureExtractor",
    "granite_speech_plus": "GraniteSpeechFeatureExtractor",
}
TEXT_ONLY = {
    "apertus1p5": "its language model takes sound in a way that Quartet lacks",
    "phi4_multimodal": "its language model takes sound in a way that Quartet lacks",
    "vibevoice_asr": "its processor writes more into a prompt than a recording's own tokens",
}
REFUSED = ["inkling_mm_model", "kyutai_speech_to_text", "nemotron_h_omni", "voxtral_realtime"]
WITH_ADAPTERS = ["qwen2_5_omni", "qwen2_5_omni_thinker", "qwen2_audio", "voxtral"]
NOT_BUILT = ["dots3_note", "gemma3n"]


def request_for(samples):
    return Encode("m", "f", "audio", base64.b64decode(wav(samples)))


def prepare(encoder, samples, most_bytes=1 << 30):
    return encoder.plan(request_for(samples), most_bytes, never_stop).run(never_stop)


class Served:
    """A tiny model's parts in Quartet, beside transformers' model and processor."""

    def __init__(self, folder, model_type):
        self.folder = folder
        self.model = save_sound_model(folder, model_type)
        self.processor = save_sound_processor(folder, model_type)
        self.encoder = load_encoder(folder, Role.AUDIO, native_backend())
        self._engine = Engine(load_decoder(folder, native_backend()), POOL_TOKENS)

    @torch.inference_mode()
    def logits(self, parts):
        """Returns the prompt, and the logits of three greedy tokens."""
        request_id = len(self._engine.events)
        text = prompt_text(self.processor, parts)
        placeholders, refs, embeddings = [], [], []
        for part in parts:
            if isinstance(part, np.ndarray):
                inputs = prepare(self.encoder, part)
                text = text.replace(self.processor.audio_token, "{}", 1)
                placeholders.append(inputs.placeholder)
                for unit in inputs.units:
                    refs.append(MediaRef(f"{request_id}-{len(refs)}", unit.rows, inputs.token))
                    embeddings.append(pack_embedding(*self.encoder.encode(unit.tiles)))
            elif not isinstance(part, str):
                encoder = load_encoder(self.folder, Role.VISUAL, native_backend())
                placeholder, ref, embedding = encode_image(encoder, part)
                text = text.replace(self.processor.image_token, "{}", 1)
                placeholders.append(placeholder)
                refs.insert(0, ref)  # the gateway lists images before recordings, wherever they are in the prompt
                embeddings.insert(0, embedding)
        prompt = self.processor.tokenizer(text.format(*placeholders))["input_ids"]
        self._engine.start(request_id, generation(prompt, 3, media=refs))
        self._engine.feed(request_id, [embeddings[index] for index in self._engine.events[request_id][0].wanted])
        self._engine.run()
        return prompt, torch.stack(self._engine.logits[request_id])

    def error(self, parts, reference_parts=None):
        """Returns how far the logits are from transformers', whose prompt must be the same."""
        prompt, logits = self.logits(parts)
        inputs = reference_inputs(self.processor, [self._decoded(part) for part in reference_parts or parts])
        assert prompt == inputs["input_ids"][0].tolist()
        output = self.model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return (logits - torch.cat(output.logits)).abs().max()

    def _decoded(self, part):
        """Returns a recording at the model's own sample rate."""
        rate = self.processor._audio_processor.sampling_rate
        if not isinstance(part, np.ndarray) or rate == RATE:
            return part
        return decode_audio(request_for(part).data, rate).samples


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = {}

    def get(model_type):
        if model_type not in models:
            models[model_type] = Served(tmp_path_factory.mktemp(model_type), model_type)
        return models[model_type]

    return get


def marked(model_types):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in model_types]


@pytest.mark.parametrize("model_type", marked(HEARD))
def test_logits_equal_transformers_for_two_recordings(served, model_type, monkeypatch):
    model = served(model_type)
    images = [picture(1, (150, 100))] if "qwen3_omni" in model_type else []
    parts = ["One:", sound(1, 1.36), "and", *images, "another:", sound(2, 3.2), "Why?"]
    assert model.error(parts) < TOLERANCE

    encode = model.encoder.encode
    monkeypatch.setattr(model.encoder, "encode", lambda tiles: [rows.roll(1, 0) for rows in encode(tiles)])
    assert model.error(parts) > 10 * TOLERANCE


@pytest.mark.long
@pytest.mark.skipif(not find_spec("torchaudio"), reason="Their feature extractors need torchaudio.")
@pytest.mark.parametrize("model_type", NEEDS_TORCHAUDIO)
def test_with_torchaudio_logits_equal_transformers_for_one_recording(served, model_type):
    """In transformers, the padding of a batch of two recordings reaches these towers' results."""
    assert served(model_type).error(["One:", sound(1, 3.2), "Why?"]) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["qwen3_asr", "qwen3_omni_moe_thinker"])
def test_a_tower_that_attends_in_blocks_gives_transformers_answer_for_a_long_recording_in_slices(
    served, model_type, monkeypatch
):
    model = served(model_type)
    recording = sound(3, 48.25)
    assert len(prepare(model.encoder, recording).units) == 3
    assert model.error([recording, "Why?"]) < TOLERANCE

    monkeypatch.setattr(model.encoder._processor, "_slice_frames", 1500)  # which is not between blocks
    assert model.error([recording, "Why?"]) > TOLERANCE


@pytest.mark.long
def test_what_the_processor_would_cut_off_becomes_further_recordings(served):
    model = served("gemma4")
    recording = sound(3, 41)
    first, second = windows(recording, RATE, 30)
    assert model.error([recording, "Why?"], [first, second, "Why?"]) < TOLERANCE

    def stop_at_second_window():
        calls.append(None)
        if len(calls) == 2:
            raise ReleasedError

    calls = []
    with pytest.raises(ReleasedError):
        model.encoder._processor.process(Sound(recording, 41), stop_at_second_window)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["glmasr", "moss_transcribe_diarize"])
def test_a_processor_that_makes_its_own_windows_gives_transformers_answer(served, model_type):
    assert served(model_type).error([sound(3, 64.4), "Why?"]) < TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize(("model_type", "seconds"), [("glmasr", 300), ("omniasr", 60)])
def test_a_recording_that_is_too_long_for_one_pass_is_refused(served, model_type, seconds):
    with pytest.raises(ServingError, match=f"longer than the limit of {seconds} seconds"):
        prepare(served(model_type).encoder, sound(0, seconds + 1))


@pytest.mark.long
def test_a_recording_that_the_checkpoints_own_limit_would_cut_off_is_refused(tmp_path):
    save_sound_model(tmp_path, "glmasr")
    save_sound_processor(tmp_path, "glmasr")
    (tmp_path / "processor_config.json").write_text(json.dumps({"audio_token": "<audio>", "max_audio_len": 100}))
    with pytest.raises(ServingError, match="longer than the limit of 90 seconds"):
        prepare(load_encoder(tmp_path, Role.AUDIO, native_backend()), sound(0, 95))


@pytest.mark.parametrize("model_type", marked(HEARD))
def test_a_recording_is_refused_if_it_is_too_short_and_otherwise_encoded(served, model_type):
    encoder = served(model_type).encoder
    with pytest.raises(ServingError, match="too short") as refusal:
        prepare(encoder, sound(0, 0.01))
    assert refusal.value.status == 400
    for seconds in (0.11, 0.333, 1.0051):
        (unit,) = prepare(encoder, sound(0, seconds)).units
        with torch.inference_mode():
            assert len(encoder.encode(unit.tiles)[0]) == unit.rows


def test_a_recording_that_the_pod_has_no_room_for_is_refused(served):
    with pytest.raises(ServingError, match="give the pod more memory"):
        prepare(served("qwen3_asr").encoder, sound(0, 30), most_bytes=50 << 20)


def test_each_role_of_a_whole_omni_checkpoint_has_its_own_tensors_and_none_has_the_talkers(served, tmp_path):
    for file in served("qwen3_omni_moe").folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    talker = {"talker.model.norm.weight": torch.ones(8), "code2wav.code_embedding.weight": torch.ones(8, 8)}
    change_tensors(tmp_path, lambda tensors: tensors.update(talker))
    checkpoint = Checkpoint(tmp_path)
    family = family_of(checkpoint)
    assert family.decoder.notes == ["It answers in text only: its talker is not loaded."]
    names = {name: checkpoint.names(*staged.part.prefixes) for name, staged in family.parts.items()}
    assert names["audio"] == [name for name in checkpoint.names("thinker.") if ".audio_tower." in name]
    assert names["visual"] == [name for name in checkpoint.names("thinker.") if ".visual." in name]
    assert sorted(name for own in names.values() for name in own) == sorted(checkpoint.names("thinker."))
    held = load_encoder(tmp_path, Role.AUDIO, native_backend())._model.model
    assert [name for name, _ in held.named_children()] == ["audio_tower"]


@pytest.mark.long
@pytest.mark.parametrize("model_type", [*TEXT_ONLY, *(() if find_spec("torchaudio") else NEEDS_TORCHAUDIO)])
def test_a_model_whose_sound_cannot_be_served_is_served_for_text_and_says_so(tmp_path, model_type):
    model = save_sound_model(tmp_path, model_type)
    if model_type in NEEDS_TORCHAUDIO:
        saved = {"feature_extractor_type": NEEDS_TORCHAUDIO[model_type]}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved))
    elif model_type == "vibevoice_asr":
        save_sound_processor(tmp_path, model_type)
    family = family_of(Checkpoint(tmp_path))
    reason = TEXT_ONLY.get(model_type, "its processor needs torchaudio, or another package that the image lacks")
    assert Role.AUDIO not in family.encoders
    assert family.card("", 1024).audio_token is None
    assert family.decoder.notes[-1] == f"It takes no sound, since {reason}."
    assert largest_error(load_decoder(tmp_path, native_backend()), model, lengths=[70]) < TOLERANCE


@pytest.mark.long
def test_a_tower_that_adds_noise_is_not_served(tmp_path, monkeypatch):
    save_sound_model(tmp_path, "vibevoice_asr")
    save_sound_processor(tmp_path, "vibevoice_asr")
    monkeypatch.setattr(audio_processing, "_templated_recording", lambda _: "")
    assert "adds random noise" in family_of(Checkpoint(tmp_path)).decoder.notes[-1]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["positions", "mask", "another argument", "embeddings of tokens"])
def test_a_model_in_which_a_recording_changes_more_than_its_own_rows_is_refused(served, monkeypatch, fault):
    folder = served("qwen3_asr").folder

    def forward(self, input_ids, input_features=None, input_features_mask=None, **_):
        hidden = self.get_input_embeddings()(input_ids)
        rows = input_ids.shape[1]
        given = {
            "positions": {"position_ids": torch.zeros(1, rows)},
            "mask": {"attention_mask": torch.zeros(1, 1, rows, rows)},
            "another argument": {"sound": input_features},
        }.get(fault, {})
        if input_features is not None:
            heard = self.get_audio_features(input_features, input_features_mask).pooler_output[None]
            hidden = hidden + heard if fault == "embeddings of tokens" else heard
        return self.language_model(inputs_embeds=hidden, **given)

    family = family_of(Checkpoint(folder))
    monkeypatch.setattr("tests.support.families.family_of", lambda _: family)
    monkeypatch.setattr(transformers.Qwen3ASRModel, "forward", forward)
    with pytest.raises(LoadError, match="takes sound in a way that Quartet lacks"):
        load_encoder(folder, Role.AUDIO, native_backend())


@pytest.mark.long
@pytest.mark.parametrize("model_type", REFUSED)
def test_a_model_whose_decoder_cannot_be_served_is_refused(tmp_path, model_type):
    save_sound_model(tmp_path, model_type)
    with pytest.raises(LoadError, match="not supported"):
        family_of(Checkpoint(tmp_path))


@pytest.mark.long
def test_every_multimodal_architecture_that_takes_sound_has_its_case_here():
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    image_text = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    takes_sound = {
        name
        for name in mapping
        if name not in image_text or "audio_config" in transformers.CONFIG_MAPPING[name].sub_configs_defaults
    }
    assert takes_sound | {"audioflamingo3", "musicflamingo"} == {
        *HEARD,
        *NEEDS_TORCHAUDIO,
        *TEXT_ONLY,
        *REFUSED,
        *WITH_ADAPTERS,
        *NOT_BUILT,
    }

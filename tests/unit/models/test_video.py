"""Video against transformers: its recorded processors, and its whole model on the whole video at once."""

import io
import json

import av
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.video_utils import VideoMetadata

from quartet_server.contract.roles import Role
from quartet_server.engine.kvcache.transfer import pack_embedding
from quartet_server.gateway.openai.chat_request import ChatRequest
from quartet_server.gateway.text.prompts import chat_prompt
from quartet_server.gateway.text.served_model import ServedModel
from quartet_server.media.preparation import Preparation, never_stop
from quartet_server.models.checkpoint import Checkpoint
from quartet_server.models.generic.frames import GenericFrameEncoder
from quartet_server.models.generic.processing import load_processor
from quartet_server.models.registry import family_of
from quartet_server.models.video.layout import VideoPrompter
from quartet_server.models.video.number_words import number_words
from quartet_server.models.video.processors import load_video_processor
from quartet_server.wire.errors import ServingError
from quartet_server.wire.messages import Encode, MediaRef, VideoOptions
from tests.support.engine import Engine, generation, load_decoder
from tests.support.families import load_encoder
from tests.support.paths import POOL_TOKENS, TOLERANCE, native_backend
from tests.support.video_models import RECORD, VIDEO_FAMILIES, save_video_model
from tests.support.videos import noise_clip, pixel_digest, video_part

QUICK = ("qwen2_5_vl",)
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in VIDEO_FAMILIES]


@torch.inference_mode()
def encode(encoder, file, shares=1, **options):
    """Returns a video's placeholder, references and embeddings, from all of its shares."""
    placeholder, references, embeddings = "", [], []
    for share in range(shares):
        request = Encode("m", "f", "video", file, video=VideoOptions(share=share, shares=shares, **options))
        inputs = encoder.plan(request, 1 << 30, never_stop)
        while isinstance(inputs, Preparation):
            inputs = inputs.run(never_stop)
        placeholder += inputs.placeholder
        for unit in inputs.units:
            references.append(MediaRef(str(len(references)), unit.rows, inputs.token, unit.grid, two_way=unit.two_way))
            embeddings.append(pack_embedding(*encoder.encode(unit.tiles)))
    return placeholder, references, embeddings


def whole_inputs(folder, file, record, image_after=None):
    """Returns the model's inputs for the whole video, and checks that they are those that torchvision gave."""
    checkpoint = Checkpoint(folder)
    processor = load_processor(checkpoint)
    processor.video_processor = load_video_processor(checkpoint)
    with av.open(io.BytesIO(file)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    content = [{"type": "video"}, {"type": "text", "text": "Why?"}, *([{"type": "image"}] if image_after else [])]
    messages = [{"role": "user", "content": content}]
    inputs = processor(
        images=image_after and [image_after],
        text=[processor.tokenizer.apply_chat_template(messages, tokenize=False)],
        videos=[frames[record["frames"]]],
        video_metadata=[VideoMetadata(len(frames), 5.0, frames_indices=list(record["frames"]))],
        do_sample_frames=False,
        padding=False,
        return_tensors="pt",
    )
    if image_after:
        return inputs
    assert inputs["input_ids"][0].tolist() == record["prompt"]
    (pixels,) = (inputs[name] for name in inputs if name.startswith("pixel_values"))
    assert pixel_digest(pixels) == pytest.approx(record["pixels"], abs=0.01)
    return inputs


@pytest.mark.parametrize("model_type", FAMILIES)
def test_logits_equal_transformers_for_a_video_in_three_shares(tmp_path, model_type):
    model = save_video_model(tmp_path, model_type)
    record = json.loads(RECORD.read_text())[model_type]
    inputs = whole_inputs(tmp_path, noise_clip(), record)
    expected = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits

    encoder = load_encoder(tmp_path, Role.VISUAL, native_backend())
    placeholder, references, embeddings = encode(encoder, noise_clip(), shares=3)
    served = ServedModel.of("m", family_of(Checkpoint(tmp_path)).card("f", 4096))
    messages = [{"role": "user", "content": [video_part(b"file"), "Why?"]}]
    conversation = ChatRequest.parse({"model": "m", "messages": messages}).to_conversation()
    prompt = chat_prompt(served, conversation, [("video", placeholder)]).ids
    assert prompt == record["prompt"]
    engine = Engine(load_decoder(tmp_path, native_backend()), POOL_TOKENS)

    def error(request_id, media, fed):
        engine.start(request_id, generation(prompt, 3, media=media))
        engine.feed(request_id, [fed[index] for index in engine.events[request_id][0].wanted])
        engine.run()
        return (torch.stack(engine.logits[request_id]) - torch.cat(expected)).abs().max()

    assert error(0, references, embeddings) < TOLERANCE
    assert error(1, references, embeddings) < TOLERANCE
    assert engine.events[1][0].cached
    assert error(2, [replace(ref, key="reversed") for ref in references], embeddings[::-1]) > 10 * TOLERANCE
    if model_type.startswith("qwen2"):
        without_time = [replace(ref, key="timeless", grid=ref.grid[-2:]) for ref in references]
        assert error(3, without_time, embeddings) > 10 * TOLERANCE


@pytest.mark.parametrize("model_type", FAMILIES)
def test_any_video_gets_a_sample_within_its_bounds(tmp_path, model_type):
    save_video_model(tmp_path, model_type)
    prompter = VideoPrompter(Checkpoint(tmp_path))
    options = [{}, {"fps": 0.01}, {"fps": 1000}, {"frames": 1}, {"frames": 7}, {"most_frames": 1}]
    for count, rate in [(1, 25), (2, 0.1), (3, 30), (50, 29.97), (100_000, 60)]:
        for option in options:
            bounded = VideoOptions(**{"most_frames": 20} | option)
            frames = prompter.sample(count, rate, bounded)
            assert frames == sorted(frames)
            assert 0 <= frames[0] <= frames[-1] < count
            assert len(frames) <= bounded.most_frames
            assert len(frames) == min(option.get("frames", len(frames)), count)
            assert prompter.layout(count, rate, (64, 48), frames).rows


@pytest.mark.long
def test_a_tower_that_mixes_frames_is_found_out_and_takes_no_video(tmp_path, monkeypatch):
    save_video_model(tmp_path, "qwen2_vl")
    apart = GenericFrameEncoder.encode_frames
    monkeypatch.setattr(GenericFrameEncoder, "encode_frames", lambda *given: [rows.cumsum(0) for rows in apart(*given)])
    with pytest.raises(ServingError, match="mixes the frames"):
        encode(load_encoder(tmp_path, Role.VISUAL, native_backend()), noise_clip())


def test_numbers_are_spelt_as_smolvlm2_was_trained_on_them():
    spelt = {7: "seven", 13: "thirteen", 40: "forty", 64: "sixty-four", 256: "two hundred and fifty-six"}
    spelt |= {1001: "one thousand and one", 4096: "four thousand and ninety-six", 1200: "one thousand, two hundred"}
    assert {number: number_words(number) for number in spelt} == spelt

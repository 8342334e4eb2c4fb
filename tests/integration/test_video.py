"""Video through the gateway and separate pods, of which two are visual."""

import json

import openai
import pytest

from tests.support.deployment import ONE_POD, eventually, serve
from tests.support.media import sample
from tests.support.prompts import image_part, picture
from tests.support.video_models import RECORD, save_video_model
from tests.support.videos import PHOTOS, SLIDE_QUESTION, SMOLVLM2, noise_clip, slide_show, video_part
from tests.support.zoo import save_llava
from tests.unit.models.test_video import whole_inputs

pytestmark = pytest.mark.long

RECORDS = json.loads(RECORD.read_text())
EXACT = {"kvCache": {"dtype": "float32"}}
TINY = ("qwen2_5_vl", "internvl")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in (*TINY, "llava")}
    save_llava(folders["llava"])
    return folders, {name: save_video_model(folders[name], name) for name in TINY}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, tiny):
    models = [{"name": name, "uri": f"file://{folder}", "maxContext": 400, **EXACT} for name, folder in tiny[0].items()]
    roles = {"visual": {"replicas": 2}, "prefill": {"replicas": 1}, "decode": {"replicas": 1}}
    spec = {"models": models, "gateway": {"limits": {"videoFrames": 12, "videoMegapixels": 1}}, **roles}
    with serve(tmp_path_factory.mktemp("serve"), spec) as deployment:
        eventually(deployment.healthy)
        yield deployment


def ask(deployment, model, *parts, max_tokens=6, **extra):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return deployment.client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"return_token_ids": True, **extra},
    )


def tokens(reply):
    return reply.prompt_token_ids + reply.choices[0].token_ids


@pytest.mark.parametrize("model_type", TINY)
def test_both_visual_pods_encode_a_share_and_the_answer_is_transformers(deployment, tiny, model_type):
    folders, models = tiny
    inputs = whole_inputs(folders[model_type], noise_clip(), RECORDS[model_type])
    expected = models[model_type].generate(**inputs, max_new_tokens=6, do_sample=False)[0].tolist()
    assert tokens(ask(deployment, model_type, video_part(noise_clip()), "Why?")) == expected
    for pod in deployment.pods("visual"):
        eventually(lambda pod=pod: deployment.pod_metric(pod, "quartet_encoded_items_total", model=model_type) == 1)
    again = ask(deployment, model_type, video_part(noise_clip()), "Why?")
    assert tokens(again) == expected
    assert again.usage.prompt_tokens_details.cached_tokens


def test_images_and_videos_keep_their_order_where_they_share_a_token(deployment, tiny):
    folders, models = tiny
    image = picture(0, (56, 56))
    inputs = whole_inputs(folders["internvl"], noise_clip(), RECORDS["internvl"], image_after=image)
    expected = models["internvl"].generate(**inputs, max_new_tokens=6, do_sample=False)[0].tolist()
    assert tokens(ask(deployment, "internvl", video_part(noise_clip()), "Why?", image_part(image))) == expected


def test_a_request_chooses_the_frames_within_the_limit(deployment):
    def frames(options, **extra):
        reply = ask(deployment, "internvl", video_part(noise_clip(), **options), "<video>", **extra)
        return reply.prompt_token_ids.count(RECORDS["internvl"]["prompt"][14]) // 4

    assert frames({}) == 10
    assert frames({"fps": 1}) == 5
    assert frames({"fps": 5}) == 12
    assert frames({"num_frames": 1}) == 1
    assert frames({"fps": 5, "max_frames": 7}) == 7
    assert frames({}, media_io_kwargs={"video": {"num_frames": 3}}) == 3


def test_what_cannot_be_served_gets_a_400_that_says_why(deployment):
    refused = {
        "takes no video": ("llava", video_part(noise_clip())),
        "13 frames of a video are asked for, and the limit is 12": ("internvl", video_part(b"x", num_frames=13)),
        "megapixels, and the limit is 1": ("internvl", video_part(noise_clip(size=(640, 480)))),
        "The prompt has over": ("qwen2_5_vl", *[video_part(noise_clip())] * 32),
        "cannot be read": ("internvl", video_part(noise_clip()[:3000])),
        "a list of frames": ("internvl", {"type": "video_url", "video_url": "data:video/jpeg;base64,AAAA,AAAA"}),
    }
    for cause, (model, *parts) in refused.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(deployment, model, *parts)
    eventually(deployment.idle)
    listed = {model.id: model.input_modalities for model in deployment.client.models.list()}
    assert listed["internvl"] == ["text", "image", "video"]
    assert listed["llava"] == ["text", "image"]


def test_a_video_is_answered_the_same_after_a_visual_pod_has_died(deployment):
    parts = [video_part(noise_clip(30)), "Why?"]
    before = tokens(ask(deployment, "qwen2_5_vl", *parts, disable_prompt_cache=True))
    deployment.listener(deployment.pods("visual")[0]).kill()
    assert tokens(ask(deployment, "qwen2_5_vl", *parts, disable_prompt_cache=True)) == before


def test_smolvlm2_gives_transformers_answer_for_a_clip_of_photos(tmp_path):
    clip = slide_show([sample(name) for name in PHOTOS])
    models = [{"uri": f"hf://{SMOLVLM2}", **EXACT}]
    with serve(tmp_path, {"models": models, **ONE_POD}) as deployment:
        reply = ask(deployment, SMOLVLM2, video_part(clip), SLIDE_QUESTION, max_tokens=40)
    assert tokens(reply) == RECORDS[SMOLVLM2]["prompt"] + RECORDS[SMOLVLM2]["answer"]
    assert "cat" in reply.choices[0].message.content

"""Questions for the tiny checkpoints, and the check of an answer against transformers."""

import base64

import torch

from tests.support.prompts import content, picture, sound, user, wav

TOLERANCE = 2e-3


def question(reference, seed=0):
    """Two of each kind of media that the model takes, one of them across the end of the first prefill chunk."""
    images = [picture(seed, (300, 200)), picture(seed + 1, (40, 90))] if "image" in reference.takes else []
    sounds = [sound(seed, 0.83), sound(seed + 1, 1.5)] if "audio" in reference.takes else []
    rest = [*images[:1], *sounds[:1], "Then", *sounds[1:], *images[1:], "Why?"] if reference.takes else []
    return [f"{seed} and so on. " * (20 if rest else 24), *rest]


def ask(deployment, model, parts, **options):
    extra = {"return_token_ids": True, **options.pop("extra_body", {})}
    options = {"temperature": 0, "max_tokens": 8, "extra_body": extra, **options}
    return deployment.client.chat.completions.create(model=model, messages=[user(content(parts))], **options)


def transcribe(deployment, samples, **options):
    return deployment.client.audio.transcriptions.create(
        model="whisper", file=base64.b64decode(wav(samples)), **options
    ).text


def check(deployment, model, reference, parts, **options):
    """The prompt is transformers', and so are the 20 highest log-probabilities at each place of the greedy answer."""
    reply = ask(deployment, model, parts, logprobs=True, top_logprobs=20, **options)
    choice = reply.choices[0]
    prompt, logits = reference.logits(parts, choice.token_ids)
    assert reply.prompt_token_ids == prompt
    assert choice.token_ids == logits.argmax(-1).tolist()
    assert choice.logprobs.content
    expected = iter(logits.log_softmax(-1).topk(20).values)
    for score in choice.logprobs.content:  # special tokens have none
        ours = torch.tensor([top.logprob for top in score.top_logprobs])
        assert any((ours - theirs).abs().max() < TOLERANCE for theirs in expected)
    return reply

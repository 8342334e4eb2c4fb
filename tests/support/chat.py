"""Questions for the tiny checkpoints, and the check of an answer against transformers."""

import base64
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.deployment import eventually
from tests.support.prompts import content, picture, sound, user, wav

TOLERANCE = 2e-3


def question(reference, seed=0):
    """Returns a message's parts: text, and two of each kind of media that the model takes.

    The opening text is so long that the first image or recording lies across the end of a prefill chunk.
    """
    if not reference.takes:
        return [f"{seed} and so on. " * 24]
    images = [picture(seed, (300, 200)), picture(seed + 1, (40, 90))] if "image" in reference.takes else []
    sounds = [sound(seed, 0.83), sound(seed + 1, 1.5)] if "audio" in reference.takes else []
    return [f"{seed} and so on. " * 20, *images[:1], *sounds[:1], "Then", *sounds[1:], *images[1:], "Why?"]


def ask(deployment, model, parts, **options):
    """Sends one user message, by default for eight greedy tokens. The reply carries token ids."""
    extra_body = {"return_token_ids": True, **options.pop("extra_body", {})}
    options = {"temperature": 0, "max_tokens": 8, "extra_body": extra_body, **options}
    return deployment.client.chat.completions.create(model=model, messages=[user(content(parts))], **options)


@contextlib.contextmanager
def crowded_by_choices(deployment, model):
    """Fills decode with the 128 endless choices of one request. None of them may end during the block."""

    def open_choices():
        return sum(deployment.metric("decode", f"quartet_requests_{state}") for state in ("running", "waiting"))

    def read_until_done():
        """A preempted choice is sent again only once the client has read its earlier tokens."""
        with ask(deployment, model, ["Hi"], n=128, max_tokens=None, stream=True) as stream:
            for _ in stream.response.iter_bytes():
                if done.is_set():
                    return

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_until_done)
        try:
            eventually(lambda: open_choices() == 128)
            yield
            eventually(lambda: open_choices() == 128)
        finally:
            done.set()
        reading.result()
    eventually(deployment.idle)


def transcribe(deployment, samples, **options):
    """Returns the text that the model named "whisper" makes of these samples, which need not be speech."""
    file = base64.b64decode(wav(samples))
    options = {"extra_body": {"vad_filter": False}, **options}
    return deployment.client.audio.transcriptions.create(model="whisper", file=file, **options).text


def check(deployment, model, reference, parts, **options):
    """Asks a question, compares the reply with transformers', and returns it.

    The prompt and the greedy answer must be the same, and the 20 highest log-probabilities close at each position.
    """
    reply = ask(deployment, model, parts, logprobs=True, top_logprobs=20, **options)
    choice = reply.choices[0]
    prompt, logits = reference.logits(parts, choice.token_ids)
    assert reply.prompt_token_ids == prompt
    assert choice.token_ids == logits.argmax(-1).tolist()
    assert choice.logprobs.content
    # Special tokens have no entry in the reply, so each entry is looked for among the positions that remain.
    remaining_positions = iter(logits.log_softmax(-1).topk(20).values)
    for entry in choice.logprobs.content:
        actual = torch.tensor([top.logprob for top in entry.top_logprobs])
        assert any((actual - expected).abs().max() < TOLERANCE for expected in remaining_positions)
    return reply

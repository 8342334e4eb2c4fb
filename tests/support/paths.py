"""Takes a decoder along every path that a request can go, and compares its logits with transformers' on each."""

import torch

from quartet_server.kernels.choice import select_backend
from tests.support.device import DEVICE
from tests.support.engine import Engine, generation, load_decoder, random_prompt, reference_logits
from tests.support.handoffs import hand_off
from tests.support.thread_ranks import sharded_engine

TOLERANCE = 2e-3
POOL_TOKENS = 1 << 16
"""The size of a pool. A tiny model's pages are tiny, so its state takes many."""


def native_backend():
    """Returns the device's own backend, with steps so small that every prompt is cut, and every ring goes round."""
    backend = select_backend(torch.device("cuda:0" if DEVICE == "cuda" else "cpu"), None, torch.float32)
    backend.step_tokens = 50
    return backend


def error_of(engine, request_id, model, prompt):
    """Returns how far a request's logits are from transformers'. Not-a-number is infinitely far."""
    ours = torch.stack(engine.logits[request_id])
    answer = engine.answer(request_id)
    positions = torch.arange(len(prompt) + len(answer) - 1)[None]  # as `generate` gives them
    expected = reference_logits(model, prompt, answer, position_ids=positions)[-len(ours) :]
    return float((ours - expected).abs().nan_to_num(torch.inf).max())


def errors_by_path(folder, model, make_backend=native_backend, *, two_ranks=False):
    """Returns the largest error of any logit, on each path."""
    decoder = load_decoder(folder, make_backend())
    engine = Engine(decoder, POOL_TOKENS)
    prompts = [random_prompt(length) for length in (1, 33, 230, 2)]
    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt, 4))
        engine.step()
    engine.run()
    errors = {
        "cold, in a batch and in chunks": max(error_of(engine, index, model, prompts[index]) for index in range(4))
    }

    longer = prompts[2] + random_prompt(40)
    engine.start(10, generation(longer, 2))
    engine.run()
    assert engine.events[10][0].cached >= 192
    errors["from the prefix cache"] = error_of(engine, 10, model, longer)

    other = Engine(decoder, POOL_TOKENS)
    hand_off(engine, other, 11, generation(prompts[2], 4, generated=engine.answer(2)[:1]))
    errors["handed off after a failover"] = error_of(other, 11, model, prompts[2] + engine.answer(2)[:1])

    if two_ranks:
        with sharded_engine(folder, make_backend, tokens=POOL_TOKENS) as sharded:
            prompt = random_prompt(70)
            hand_off(sharded, other, 12, generation(prompt, 2))
            errors["from two ranks"] = error_of(other, 12, model, prompt)
            hand_off(engine, sharded, 13, generation(prompts[1], 3))
            errors["to two ranks"] = error_of(sharded, 13, model, prompts[1])
    return errors

"""YaRN and LongRoPE, past the lengths that they were scaled from."""

import pytest
import torch

from tests.support.engine import (
    Engine,
    generation,
    load_decoder,
    random_prompt,
    reference_logits,
    save_tiny,
    tiny_config,
)
from tests.support.handoffs import hand_off
from tests.support.paths import TOLERANCE, error_of, native_backend

SHORT = 64
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "original_max_position_embeddings": SHORT,
    "short_factor": [1.0] * 6,
    "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
}


def test_yarn_reaches_its_scaled_length(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
    model = save_tiny(tmp_path, tiny_config("qwen2", max_position_embeddings=SHORT, rope_parameters=rope))
    engine = Engine(load_decoder(tmp_path, native_backend()))
    assert engine.generator.context == 4 * SHORT
    engine.start(0, generation(random_prompt(250)))
    engine.run()
    assert error_of(engine, 0, model, random_prompt(250)) < TOLERANCE


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_each_request_gets_the_factors_of_its_own_length(tmp_path, model_type):
    config = tiny_config(model_type, rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=SHORT)
    model = save_tiny(tmp_path, config)
    decoder = load_decoder(tmp_path, native_backend())
    engine = Engine(decoder)
    text = random_prompt(100)
    prompts = [text[:40], text, text[: SHORT - 3]]  # the last one crosses, and all share pages of tokens

    def check(engine, request_id, prompt):
        answer = engine.answer(request_id)
        assert len(answer) == 8
        for index, logits in enumerate(engine.logits[request_id], len(answer) - len(engine.logits[request_id])):
            expected = reference_logits(model, prompt + answer[:index], [0])[0]
            torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)

    for request_id, prompt in enumerate(prompts):
        engine.start(request_id, generation(prompt, 8))
        engine.step()
    engine.run()
    assert engine.generator.stats.paused == 1
    for request_id, prompt in enumerate(prompts):
        check(engine, request_id, prompt)
    decode = Engine(decoder)
    hand_off(engine, decode, 5, generation(text, 8))
    check(decode, 5, text)

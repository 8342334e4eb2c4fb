"""What a chat model's card says of its checkpoint."""

import json

import pytest

from quartet_server.models.cards import recommended_sampling


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token_id": 2}, {}),
        ({"do_sample": True, "temperature": 1.0, "top_p": 1, "top_k": 0}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20.0}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "top_p": 0.9, "repetition_penalty": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
        ({"temperature": None, "top_p": 0, "top_k": -1, "min_p": "low"}, {}),
    ],
)
def test_only_usable_sampling_that_differs_from_the_apis_is_recommended(tmp_path, config, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    recommended = recommended_sampling(tmp_path)
    assert recommended == expected
    assert isinstance(recommended.get("top_k", 0), int)

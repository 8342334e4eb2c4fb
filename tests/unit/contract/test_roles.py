"""Which pod runs each stage."""

import pytest

from quartet_server.contract.roles import Role, placement


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("", "decode decode decode decode"),
        ("visual audio prefill decode", "visual audio prefill decode"),
        ("prefill decode", "prefill prefill prefill decode"),
        ("audio decode", "decode audio decode decode"),
        ("visual prefill", "visual prefill prefill prefill"),
        ("visual audio", "visual audio audio audio"),
        ("visual", "visual visual visual visual"),
    ],
)
def test_a_role_that_is_left_out_runs_in_the_next_or_else_the_last(listed, expected):
    assert list(placement([Role(name) for name in listed.split()]).values()) == expected.split()

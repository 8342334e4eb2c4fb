"""How an alias's conversations are dealt out to its targets."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.contract.settings import AliasTarget
from quartet_server.gateway.routing.splitting import conversation_key, ranked

CONVERSATIONS = [str(number).encode() for number in range(2000)]
WEIGHTS = st.lists(st.integers(0, 100), min_size=2, max_size=4).filter(any)


def chosen(weights):
    targets = [AliasTarget(model=str(index), weight=weight) for index, weight in enumerate(weights)]
    return [int(ranked(targets, conversation)[0].model) for conversation in CONVERSATIONS]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(WEIGHTS)
def test_each_target_gets_the_share_of_its_weight(weights):
    counts = Counter(chosen(weights))
    for index, weight in enumerate(weights):
        assert counts[index] / len(CONVERSATIONS) == pytest.approx(weight / sum(weights), abs=0.04 if weight else 0)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(WEIGHTS, st.integers(1, 100))
def test_raising_a_weight_moves_conversations_only_to_its_target(weights, rise):
    before = chosen(weights)
    after = chosen([weights[0] + rise, *weights[1:]])
    assert {new for old, new in zip(before, after, strict=True) if old != new} <= {0}


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    "later",
    [
        "Hello",
        [{"role": "assistant", "content": "Welcome"}, user("Hello")],
        [user("Hello"), {"role": "assistant", "content": "Hi"}, user("Go on")],
        [{"role": "system", "content": "It is noon."}, user("Hello")],
        [user([{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral", "ttl": "1h"}}])],
        [user([{"type": "input_text", "text": "Hello"}]), {"type": "function_call", "name": "f"}, user("More")],
    ],
)
def test_every_turn_of_a_conversation_has_its_key_in_any_form(later):
    assert conversation_key(later) == conversation_key([user("Hello")])


def test_conversations_that_open_alike_are_told_apart_by_the_rest_of_their_first_turn():
    image = {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}
    openings = [[user("Context")], [user("Context"), user("A task")], [user([{"text": "Context"}, image])]]
    assert len(set(map(conversation_key, openings))) == len(openings)


@pytest.mark.parametrize("history", [None, 3, [], [3], [{"role": []}], [user(None)], [{"role": "assistant"}]])
def test_what_is_no_conversation_has_no_key(history):
    assert conversation_key(history) is None

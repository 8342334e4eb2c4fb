"""`maxWaiting` counts clients' requests, and not their choices or files."""

from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from quartet_server.contract.roles import Role
from quartet_server.wire.errors import ServingError
from quartet_server.worker.queues import StageQueues


@pytest.fixture
def enter():
    """A function that queues one call for a claimant, where two requests may wait."""
    queues = StageQueues()
    model = Mock()
    with ExitStack() as until_the_end:

        def enter(claimant, stage=Role.DECODE, max_waiting=2, scope=until_the_end, caller=""):
            return scope.enter_context(queues.place(model, stage, claimant, max_waiting, caller))

        yield enter


def test_a_request_with_many_choices_takes_one_place(enter):
    for _ in range(64):
        enter("many")
    enter("second")
    with pytest.raises(ServingError, match="2 requests already wait") as refusal:
        enter("third")
    assert refusal.value.status == 429


def test_a_full_queue_still_takes_a_running_request_s_other_choices_and_a_resumed_answer(enter):
    enter("running").begin_running()
    enter("first")
    enter("second")
    assert not enter("running").running
    assert not enter("resumed", max_waiting=None).running
    assert not enter("elsewhere", Role.VISUAL).running


def test_a_place_is_free_again_when_its_request_runs_or_leaves(enter):
    first = enter("first")
    with ExitStack() as leaving:
        enter("second", scope=leaving)
    enter("third")
    first.begin_running()
    enter("fourth")
    with pytest.raises(ServingError):
        enter("second")


def test_a_request_has_begun_from_when_one_of_its_calls_runs_until_all_have_left(enter):
    with ExitStack() as second_choice:
        with ExitStack() as first_choice:
            first = enter("many", scope=first_choice)
            second = enter("many", scope=second_choice)
            assert not second.request_has_begun
            first.begin_running()
        assert second.request_has_begun
        assert not enter("other").request_has_begun
    assert not enter("many").request_has_begun


def test_one_callers_flood_leaves_another_its_equal_share_of_the_queue(enter):
    for number in range(4):
        enter(f"flood {number}", max_waiting=4, caller="flood")
    for number in range(2):
        enter(f"other {number}", max_waiting=4, caller="other")
    for caller in ("flood", "other"):
        with pytest.raises(ServingError):
            enter("one more", max_waiting=4, caller=caller)

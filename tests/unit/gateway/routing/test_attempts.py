"""When a request is sent again, and when it is isolated."""

import pytest

from quartet_server.contract.roles import Role
from quartet_server.gateway.metrics import GatewayMetrics
from quartet_server.gateway.routing.attempts import ATTEMPTS, Attempts
from quartet_server.gateway.routing.dispatch import AttemptError
from quartet_server.wire.claim import Claim, current_claim
from quartet_server.wire.errors import ServingError

RANK_LOST = AttemptError(503, "A rank ended.", code="rank_lost", param="decode")
POD_LOST = AttemptError(503, "A pod stopped.", code="worker_lost", param="visual")
UNREACHABLE = AttemptError(503, "A pod stopped.", code="worker_lost")
DISPLACED = AttemptError(503, "Send it again.", code="displaced")


@pytest.fixture
def claim():
    token = current_claim.set(Claim())
    yield current_claim.get()
    current_claim.reset(token)


def isolated_in(claim):
    """The stages in which a worker would isolate the request's next call."""
    received = Claim.from_headers(claim.headers())
    assert received.claimant == claim.claimant
    return [stage for stage in Role if received.is_isolated_in(stage)]


@pytest.mark.parametrize(
    ("errors", "stages"),
    [
        ([RANK_LOST], [Role.DECODE]),
        ([POD_LOST], []),
        ([POD_LOST, POD_LOST], [Role.VISUAL]),
        ([POD_LOST, UNREACHABLE, UNREACHABLE], []),
        ([RANK_LOST, *[DISPLACED] * 2 * ATTEMPTS], [Role.DECODE]),
    ],
)
def test_a_request_is_isolated_where_it_may_have_caused_a_crash_until_it_gets_an_answer(claim, errors, stages):
    attempts = Attempts(GatewayMetrics(), "chat")
    for error in errors:
        attempts.fail(error)
    assert isolated_in(claim) == stages
    attempts.succeed()
    attempts.fail(UNREACHABLE)
    assert isolated_in(claim) == []


def test_a_request_that_gets_a_token_before_each_lost_pod_is_isolated_too(claim):
    attempts = Attempts(GatewayMetrics(), "chat")
    attempts.fail(POD_LOST)
    attempts.succeed()
    attempts.fail(POD_LOST)
    assert isolated_in(claim) == [Role.VISUAL]


def test_a_request_stays_isolated_until_each_of_its_lost_choices_has_got_an_answer(claim):
    choices = [Attempts(GatewayMetrics(), "chat") for _ in range(2)]
    for choice in choices:
        choice.fail(RANK_LOST)
    choices[0].succeed()
    assert isolated_in(claim) == [Role.DECODE]
    choices[1].succeed()
    assert isolated_in(claim) == []


def test_a_client_is_told_of_lost_ranks_by_the_public_code(claim):
    attempts = Attempts(GatewayMetrics(), "chat")
    for _ in range(ATTEMPTS - 1):
        attempts.fail(RANK_LOST)
    with pytest.raises(ServingError) as refusal:
        attempts.fail(RANK_LOST)
    assert refusal.value.code == "worker_lost"
    assert refusal.value.param is None


def test_calls_from_a_pod_that_sends_no_claim_are_claimants_by_themselves():
    assert Claim.from_headers({}).claimant != Claim.from_headers({}).claimant

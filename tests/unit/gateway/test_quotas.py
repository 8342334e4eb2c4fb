"""The buckets, on a clock of the tests' own."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.contract.settings import CallerSettings
from quartet_server.gateway.quotas import Quota, RateLimitError


def quota_of(**limits):
    quota = Quota()
    quota.configure(CallerSettings(name="a", **limits), now=0)
    return quota


@given(st.integers(1, 50), st.lists(st.floats(0, 5), max_size=200))
def test_no_span_has_more_requests_than_one_allowance_and_what_refills_during_it(limit, pauses):
    quota = quota_of(requests_per_minute=limit)
    now = 0
    admitted = []
    for pause in pauses:
        now += pause
        with contextlib.suppress(RateLimitError):
            quota.admit(now)
            admitted.append(now)
    assert len(admitted) >= min(limit, len(pauses))
    for first, start in enumerate(admitted):
        for count, end in enumerate(admitted[first:], 1):
            assert count <= limit + (end - start) * limit / 60 + 1e-6


def test_tokens_that_are_overdrawn_are_paid_off_and_the_refusal_says_when():
    quota = quota_of(tokens_per_minute=600)
    quota.admit(0)
    quota.charge(864, 0)
    with pytest.raises(RateLimitError, match="600 tokens a minute") as refusal:
        quota.admit(0)
    assert refusal.value.retry_seconds == 27
    assert quota.headers(0) == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m26.4s",
    }
    with pytest.raises(RateLimitError):
        quota.admit(26)
    quota.admit(27)


def test_a_new_limit_forgets_nothing_that_was_spent():
    quota = quota_of(requests_per_minute=2)
    quota.admit(0)
    quota.admit(0)
    quota.configure(CallerSettings(name="a", requests_per_minute=3), now=0)
    quota.admit(0)
    with pytest.raises(RateLimitError):
        quota.admit(0)

"""From times to figures. tests/integration/test_bench_command.py runs the command."""

import pytest

from quartet_operator.bench.client import Call
from quartet_operator.bench.load import Run
from quartet_operator.bench.measures import Limits, measure, ratio
from quartet_operator.bench.workloads import WORKLOADS

RUN = Run(
    [Call(10, [11, 11.5, 12], 100, 3), Call(10, [13, 13.25, 14, 18], 60, 4), Call(11, [12], error="cut")],
    interruptions=[Call(12, [20], 70, 1)],
)


def test_figures_follow_from_the_times_of_the_requests_that_succeeded():
    found = measure(RUN, Limits())
    assert (found.seconds, found.failed, found.requests_per_second) == (10, 1, 0.2)
    assert (found.prompt_tokens_per_second, found.output_tokens_per_second, found.stream_tokens_per_second) == (
        16,
        0.7,
        0.6,
    )
    assert (found.first_p50, found.first_p99, found.gap_p50, found.gap_max) == (1, 3, 0.5, 4)


@pytest.mark.parametrize(
    ("limits", "good"), [(Limits(), 2), (Limits(first=2), 1), (Limits(gap=1), 1), (Limits(0.5, 9), 0)]
)
def test_goodput_counts_the_requests_that_keep_to_both_limits(limits, good):
    assert measure(RUN, limits).good_requests_per_second == good / 10


def test_a_ratio_is_taken_round_by_round_and_above_one_is_better():
    def rounds(*seconds):
        return [measure(Run([Call(0, [it], 100, 1)]), Limits()) for it in seconds]

    for name in ("prompt", "image"):
        assert ratio(WORKLOADS[name].headline, rounds(1, 2, 8), rounds(2, 8, 8)) == (2, 1, 4)

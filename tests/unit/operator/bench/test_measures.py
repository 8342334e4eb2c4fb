"""The figures that follow from a run's timings. tests/integration/test_bench_command.py runs the command."""

import pytest

from quartet_operator.bench.client import RequestTiming
from quartet_operator.bench.load import Run
from quartet_operator.bench.measures import GoodputLimits, measure, ratio
from quartet_operator.bench.workloads import WORKLOADS

RUN = Run(
    requests=[
        RequestTiming(start=10, arrivals=[11, 11.5, 12], prompt_tokens=100, output_tokens=3),
        RequestTiming(start=10, arrivals=[13, 13.25, 14, 18], prompt_tokens=60, output_tokens=4),
        RequestTiming(start=11, arrivals=[12], error="cut"),
    ],
    interruptions=[RequestTiming(start=12, arrivals=[20], prompt_tokens=70, output_tokens=1)],
)


def test_figures_follow_from_the_times_of_the_requests_that_succeeded():
    figures = measure(RUN, GoodputLimits())
    assert figures.seconds == 10
    assert figures.failed == 1
    assert figures.requests_per_second == 0.2
    assert figures.prompt_tokens_per_second == 16
    assert figures.output_tokens_per_second == 0.7
    assert figures.stream_tokens_per_second == 0.6
    assert figures.first_p50 == 1
    assert figures.first_p99 == 3
    assert figures.gap_p50 == 0.5
    assert figures.gap_max == 4


@pytest.mark.parametrize(
    ("limits", "good"),
    [(GoodputLimits(), 2), (GoodputLimits(first=2), 1), (GoodputLimits(gap=1), 1), (GoodputLimits(0.5, 9), 0)],
)
def test_goodput_counts_the_requests_that_keep_to_both_limits(limits, good):
    assert measure(RUN, limits).good_requests_per_second == good / 10


def test_a_ratio_is_taken_round_by_round_and_above_one_is_better():
    def rounds(*latencies):
        return [measure(Run([RequestTiming(0, [latency], 100, 1)]), GoodputLimits()) for latency in latencies]

    for name in ("prompt", "image"):
        assert ratio(WORKLOADS[name].headline, rounds(1, 2, 8), rounds(2, 8, 8)) == (2, 1, 4)

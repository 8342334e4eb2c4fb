"""Turns a run's timings into its figures: throughput, goodput, time to first token and inter-token latency."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quartet_operator.bench.client import RequestTiming
from quartet_operator.bench.load import Run
from quartet_operator.bench.workloads import Headline


@dataclass(frozen=True)
class GoodputLimits:
    """The latencies, in seconds, that a request must keep to if it is to count towards goodput."""

    first: float = math.inf
    """The longest time to the first token."""
    gap: float = math.inf
    """The longest time between two tokens."""

    def are_kept_by(self, request: RequestTiming) -> bool:
        return request.time_to_first_chunk <= self.first and max(gaps(request), default=0) <= self.gap


@dataclass(frozen=True)
class Measures:
    """The figures of one run, under the names that `--json` gives them. Failed requests count only in `failed`.

    Times are in seconds. `first` is the time to the first token or audio, and `gap` the time between two chunks.
    """

    seconds: float
    failed: int
    requests_per_second: float
    good_requests_per_second: float
    prompt_tokens: float | None
    output_tokens: float | None
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    stream_tokens_per_second: float | None
    first_p50: float | None
    first_p99: float | None
    gap_p50: float | None
    gap_p99: float | None
    gap_max: float | None
    latency_p50: float | None
    real_time_factor: float | None


class Spread(NamedTuple):
    """The median and the range of one figure over the rounds."""

    median: float
    least: float
    most: float


def gaps(request: RequestTiming) -> list[float]:
    """The seconds between each two chunks of an answer."""
    return [after - before for before, after in itertools.pairwise(request.arrivals)]


def percentile(values: Iterable[float], share: float) -> float | None:
    """The percentile by nearest rank, so that it is a value that was seen. It is None if there are no values."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None


def measure(run: Run, limits: GoodputLimits) -> Measures:
    """The figures of a run. Its interruptions count only in its length and its failures."""
    started = min(request.start for request in run.all_requests)
    ended = max(request.end for request in run.all_requests)
    seconds = (ended - started) or math.inf  # if nothing arrived, every rate is 0

    succeeded = [request for request in run.requests if not request.error]
    within_limits = [request for request in succeeded if limits.are_kept_by(request)]
    times_to_first = [request.time_to_first_chunk for request in succeeded]
    all_gaps = [gap for request in succeeded for gap in gaps(request)]
    streams = [request for request in succeeded if request.output_tokens > 1 and request.end > request.arrivals[0]]
    stream_rates = [(stream.output_tokens - 1) / sum(gaps(stream)) for stream in streams]
    real_time_factors = [request.latency / request.audio_seconds for request in succeeded if request.audio_seconds]
    return Measures(
        seconds=seconds if succeeded else 0,
        failed=sum(bool(request.error) for request in run.all_requests),
        requests_per_second=len(succeeded) / seconds,
        good_requests_per_second=len(within_limits) / seconds,
        prompt_tokens=percentile((request.prompt_tokens for request in succeeded), 0.5),
        output_tokens=percentile((request.output_tokens for request in succeeded), 0.5),
        prompt_tokens_per_second=sum(request.prompt_tokens for request in succeeded) / seconds,
        output_tokens_per_second=sum(request.output_tokens for request in succeeded) / seconds,
        stream_tokens_per_second=percentile(stream_rates, 0.5),
        first_p50=percentile(times_to_first, 0.5),
        first_p99=percentile(times_to_first, 0.99),
        gap_p50=percentile(all_gaps, 0.5),
        gap_p99=percentile(all_gaps, 0.99),
        gap_max=percentile(all_gaps, 1),
        latency_p50=percentile((request.latency for request in succeeded), 0.5),
        real_time_factor=percentile(real_time_factors, 0.5),
    )


def spread(values: Iterable[float | None]) -> Spread | None:
    """The spread of the values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    return Spread(statistics.median(known), min(known), max(known)) if known else None


def ratio(headline: Headline, ours: Sequence[Measures], baseline: Sequence[Measures]) -> Spread | None:
    """Compares a figure with the baseline's, round by round. Above 1 is better, whichever way the figure runs."""
    ratios = []
    for our_round, baseline_round in zip(ours, baseline, strict=True):
        our_figure = getattr(our_round, headline.measure)
        baseline_figure = getattr(baseline_round, headline.measure)
        if our_figure and baseline_figure:
            ratios.append(our_figure / baseline_figure if headline.more_is_better else baseline_figure / our_figure)
    return spread(ratios)

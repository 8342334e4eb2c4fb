"""From a run's times to its figures."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quartet_operator.bench.client import Call
from quartet_operator.bench.load import Run
from quartet_operator.bench.workloads import Headline


@dataclass(frozen=True)
class Limits:
    """In seconds. A request that keeps to both counts towards goodput."""

    first: float = math.inf
    gap: float = math.inf


@dataclass(frozen=True)
class Measures:
    """Times are in seconds. `first` is to the first token or sound. Failed requests count only in `failed`."""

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
    median: float
    least: float
    most: float


def gaps(call: Call) -> list[float]:
    return [after - before for before, after in itertools.pairwise(call.arrivals)]


def percentile(values: Iterable[float], share: float) -> float | None:
    """By nearest rank, so it is a value that was seen."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None


def measure(run: Run, limits: Limits) -> Measures:
    everything, calls = run.calls + run.interruptions, [call for call in run.calls if not call.error]
    seconds = max((it.arrivals or [it.start])[-1] for it in everything) - min(it.start for it in everything) or math.inf
    firsts, between = [it.arrivals[0] - it.start for it in calls], [gap for it in calls for gap in gaps(it)]
    good = [it for it in calls if it.arrivals[0] - it.start <= limits.first and max(gaps(it), default=0) <= limits.gap]
    streams = [it for it in calls if it.output_tokens > 1 and it.arrivals[-1] > it.arrivals[0]]
    return Measures(
        seconds=seconds if calls else 0,
        failed=sum(bool(it.error) for it in everything),
        requests_per_second=len(calls) / seconds,
        good_requests_per_second=len(good) / seconds,
        prompt_tokens=percentile((it.prompt_tokens for it in calls), 0.5),
        output_tokens=percentile((it.output_tokens for it in calls), 0.5),
        prompt_tokens_per_second=sum(it.prompt_tokens for it in calls) / seconds,
        output_tokens_per_second=sum(it.output_tokens for it in calls) / seconds,
        stream_tokens_per_second=percentile(((it.output_tokens - 1) / sum(gaps(it)) for it in streams), 0.5),
        first_p50=percentile(firsts, 0.5),
        first_p99=percentile(firsts, 0.99),
        gap_p50=percentile(between, 0.5),
        gap_p99=percentile(between, 0.99),
        gap_max=percentile(between, 1),
        latency_p50=percentile((it.arrivals[-1] - it.start for it in calls), 0.5),
        real_time_factor=percentile(
            ((it.arrivals[-1] - it.start) / it.sound_seconds for it in calls if it.sound_seconds), 0.5
        ),
    )


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(statistics.median(known), min(known), max(known)) if known else None


def ratio(headline: Headline, ours: Sequence[Measures], baseline: Sequence[Measures]) -> Spread | None:
    """Round by round. Above 1 is better than the baseline, whichever way the figure runs."""
    pairs = ((getattr(a, headline.measure), getattr(b, headline.measure)) for a, b in zip(ours, baseline, strict=True))
    return spread(a / b if headline.more_is_better else b / a for a, b in pairs if a and b)

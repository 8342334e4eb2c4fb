"""Plots every wait of the last round over time, with a row for each workload and a column for each server."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from quartet_operator.bench.load import Run
from quartet_operator.bench.measures import gaps
from quartet_operator.bench.report import Result

_SHORTEST_WAIT_SECONDS = 1e-3  # a logarithmic axis cannot show 0


def plot(results: Mapping[str, Result], file: Path) -> None:
    """Writes the plot of these results, by workload, in the format that the file's suffix names."""
    columns = max(len(result.runs) for result in results.values())
    figure = Figure(figsize=(max(6, 3.8 * columns), 3.2 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), columns, sharex="row", sharey="row", squeeze=False)
    for row, (name, result) in zip(rows, results.items(), strict=True):
        for axes, (server, runs) in zip(row, result.runs.items(), strict=False):
            _plot_run(axes, runs[-1])
            axes.set_title(f"{name}: {server}", parse_math=False)
    figure.savefig(file, dpi=110)


def _plot_run(axes: Axes, run: Run) -> None:
    """Draws a dot for each gap between tokens or, if nothing was streamed, for each request's latency."""
    started = min(request.start for request in run.requests)
    answered = [request for request in run.requests if request.arrivals]
    is_streamed = any(map(gaps, answered))
    if is_streamed:
        times = [arrival - started for request in answered for arrival in request.arrivals[1:]]
        waits = [gap for request in answered for gap in gaps(request)]
    else:
        times = [request.end - started for request in answered]
        waits = [request.latency for request in answered]

    interruptions = [request for request in run.interruptions if request.arrivals]
    if interruptions:
        first_sent = min(request.start for request in interruptions) - started
        last_answered = max(request.arrivals[0] for request in interruptions) - started
        axes.axvspan(first_sent, last_answered, color="tab:orange", alpha=0.15, linewidth=0, label="images wait")
        axes.legend(loc="upper right", frameon=False)
    axes.scatter(times, [max(wait, _SHORTEST_WAIT_SECONDS) for wait in waits], s=9)
    axes.set(xlabel="Seconds", yscale="log", ylabel="Gap between tokens, s" if is_streamed else "Latency, s")
    axes.grid(alpha=0.3)

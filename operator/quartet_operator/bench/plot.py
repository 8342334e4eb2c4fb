"""Each wait of the last round, over time: a row for each workload, and a column for each server."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from quartet_operator.bench.measures import gaps
from quartet_operator.bench.report import Result


def plot(results: Mapping[str, Result], file: Path) -> None:
    columns = max(len(result.runs) for result in results.values())
    figure = Figure(figsize=(max(6, 3.8 * columns), 3.2 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), columns, sharex="row", sharey="row", squeeze=False)
    for row, (name, result) in zip(rows, results.items(), strict=True):
        for axes, (server, runs) in zip(row, result.runs.items(), strict=False):
            run = runs[-1]
            zero, calls = min(it.start for it in run.calls), [it for it in run.calls if it.arrivals]
            streamed = any(map(gaps, calls))
            times = [time - zero for it in calls for time in (it.arrivals[1:] if streamed else it.arrivals)]
            waits = [wait for it in calls for wait in (gaps(it) if streamed else [it.arrivals[0] - it.start])]
            if served := [it for it in run.interruptions if it.arrivals]:
                span = min(it.start for it in served) - zero, max(it.arrivals[0] for it in served) - zero
                axes.axvspan(*span, color="tab:orange", alpha=0.15, linewidth=0, label="images wait")
                axes.legend(loc="upper right", frameon=False)
            axes.scatter(times, [max(wait, 1e-3) for wait in waits], s=9)
            axes.set_title(f"{name}: {server}", parse_math=False)
            axes.set(xlabel="Seconds", yscale="log", ylabel="Gap between tokens, s" if streamed else "Latency, s")
            axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)

"""Presents the results as a table and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from quartet_operator.bench.load import Runs
from quartet_operator.bench.measures import GoodputLimits, Measures, Spread, measure, ratio, spread
from quartet_operator.bench.workloads import Workload

_COLUMNS = {
    "Tokens in/out": ("prompt_tokens", "output_tokens"),
    "First p50/p99, s": ("first_p50", "first_p99"),
    "Gap p50/p99/max, s": ("gap_p50", "gap_p99", "gap_max"),
    "Req/s all/good": ("requests_per_second", "good_requests_per_second"),
    "Wall, s": ("seconds",),
}
"""The fields of `Measures` that each column of the table shows."""


@dataclass(frozen=True)
class Result:
    """The runs of one workload on every server. The first server is the baseline."""

    workload: Workload
    runs: Runs
    limits: GoodputLimits

    def rounds(self, server: str) -> list[Measures]:
        """The server's figures in each round."""
        return [measure(run, self.limits) for run in self.runs[server]]

    def figure(self, server: str, name: str | None = None) -> Spread | None:
        """One field of `Measures` over the rounds. The default is the workload's headline figure."""
        name = name or self.workload.headline.measure
        return spread(getattr(measures, name) for measures in self.rounds(server))

    def ratio(self, server: str) -> Spread | None:
        """How many times better than the baseline's the server's headline figure is. The baseline itself has None."""
        baseline = next(iter(self.runs))
        if server == baseline:
            return None
        return ratio(self.workload.headline, self.rounds(server), self.rounds(baseline))

    def errors(self, server: str) -> list[str]:
        """The error of each request to the server that failed."""
        return [request.error for run in self.runs[server] for request in run.all_requests if request.error]


def number(value: float) -> str:
    """A figure with three significant digits, or with all the digits of its whole part."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def ratio_text(ratios: Spread | None) -> str:
    """The median ratio and its range, or nothing."""
    return f"{ratios.median:.2f}\u00d7 ({ratios.least:.2f} to {ratios.most:.2f})" if ratios else ""


def table(results: Mapping[str, Result]) -> Table:
    """A table of the medians, with a row for each workload on each server."""
    medians = Table("Workload", "Server", "Result", "Ratio", *_COLUMNS, "Failed", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, result in results.items():
        for server in result.runs:
            cells = [name, server, *_figure_cells(result, server)]
            medians.add_row(*map(Text, cells))
    return medians


def as_json(results: Mapping[str, Result]) -> dict[str, Any]:
    """The figures of every round, as `--json` writes them."""
    return {
        name: {
            "workload": asdict(result.workload) | {"headline": result.workload.headline._asdict()},
            "servers": {server: _server_json(result, server) for server in result.runs},
        }
        for name, result in results.items()
    }


def _figure_cells(result: Result, server: str) -> list[str]:
    headline = result.figure(server)
    headline_text = f"{number(headline.median)} {result.workload.headline.unit}" if headline else ""
    cells = [headline_text, ratio_text(result.ratio(server))]
    for fields in _COLUMNS.values():
        figures = [result.figure(server, field) for field in fields]
        cells.append("/".join(number(figure.median) for figure in figures if figure and figure.most))
    cells.append(str(len(result.errors(server))))
    return cells


def _server_json(result: Result, server: str) -> dict[str, Any]:
    headline = result.figure(server)
    ratios = result.ratio(server)
    return {
        "result": headline._asdict() if headline else None,
        "ratio": ratios._asdict() if ratios else None,
        "rounds": [asdict(measures) for measures in result.rounds(server)],
        "errors": sorted(set(result.errors(server))),
    }

"""The results, as a table and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from quartet_operator.bench.load import Runs
from quartet_operator.bench.measures import Limits, Measures, Spread, measure, ratio, spread
from quartet_operator.bench.workloads import Workload

_COLUMNS = {
    "Tokens in/out": ("prompt_tokens", "output_tokens"),
    "First p50/p99, s": ("first_p50", "first_p99"),
    "Gap p50/p99/max, s": ("gap_p50", "gap_p99", "gap_max"),
    "Req/s all/good": ("requests_per_second", "good_requests_per_second"),
    "Wall, s": ("seconds",),
}


@dataclass(frozen=True)
class Result:
    """Of one workload. The first server is the baseline."""

    workload: Workload
    runs: Runs
    limits: Limits

    def rounds(self, server: str) -> list[Measures]:
        return [measure(run, self.limits) for run in self.runs[server]]

    def figure(self, server: str, name: str | None = None) -> Spread | None:
        return spread(getattr(it, name or self.workload.headline.measure) for it in self.rounds(server))

    def ratio(self, server: str) -> Spread | None:
        baseline = next(iter(self.runs))
        return None if server == baseline else ratio(self.workload.headline, self.rounds(server), self.rounds(baseline))

    def errors(self, server: str) -> list[str]:
        return [call.error for run in self.runs[server] for call in run.calls + run.interruptions if call.error]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def ratio_text(found: Spread | None) -> str:
    return f"{found.median:.2f}\u00d7 ({found.least:.2f} to {found.most:.2f})" if found else ""


def table(results: Mapping[str, Result]) -> Table:
    view = Table("Workload", "Server", "Result", "Ratio", *_COLUMNS, "Failed", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, result in results.items():
        for server in result.runs:
            found = result.figure(server)
            cells = [name, server, f"{number(found.median)} {result.workload.headline.unit}" if found else ""]
            cells.append(ratio_text(result.ratio(server)))
            for fields in _COLUMNS.values():
                figures = (result.figure(server, field) for field in fields)
                cells.append("/".join(number(it.median) for it in figures if it and it.most))
            view.add_row(*map(Text, [*cells, str(len(result.errors(server)))]))
    return view


def as_json(results: Mapping[str, Result]) -> dict[str, Any]:
    def of_server(result: Result, server: str) -> dict[str, Any]:
        spreads = {"result": result.figure(server), "ratio": result.ratio(server)}
        return {
            **{key: it and it._asdict() for key, it in spreads.items()},
            "rounds": list(map(asdict, result.rounds(server))),
            "errors": sorted(set(result.errors(server))),
        }

    return {
        name: {
            "workload": asdict(result.workload) | {"headline": result.workload.headline._asdict()},
            "servers": {server: of_server(result, server) for server in result.runs},
        }
        for name, result in results.items()
    }

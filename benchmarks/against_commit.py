"""Measures this tree beside another checkout of Quartet, in one pod and split, with the two taking turns.

Each cell is the median of the rounds, with the least and the most. A ratio is taken round by round, and is above 1
when this tree is faster. Name this tree's own command to see the machine's noise.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from servers import LAYOUTS, TEXT_MODEL, quartet
from side_by_side import take_turns

from quartet_operator.bench.client import Server
from quartet_operator.bench.report import Result, number, ratio_text
from quartet_operator.bench.workloads import WORKLOADS

TEXT_WORKLOADS = ["single", "batch", "prompt"]
THEIRS = "Other"
OURS = "This tree"


def figure_text(result: Result, server: str) -> str:
    figure = result.figure(server)
    assert figure is not None
    unit = result.workload.headline.unit
    return f"{number(figure.median)} {unit} ({number(figure.least)} to {number(figure.most)})"


def rows(layout: str, arguments: argparse.Namespace) -> Iterator[str]:
    """Starts both servers in this layout, and yields the table's row for each workload."""
    model = {"uri": f"hf://{arguments.model}"}
    with quartet(LAYOUTS[layout], model, command=arguments.command) as theirs, quartet(LAYOUTS[layout], model) as ours:
        servers = [Server(THEIRS, f"{theirs.url}/v1"), Server(OURS, f"{ours.url}/v1")]
        for name in arguments.workloads:
            result = take_turns(f"{name}, {layout}", servers, [WORKLOADS[name]] * len(servers), arguments.rounds)
            figures = [figure_text(result, server.name) for server in servers]
            yield f"| {name} | {layout} | {' | '.join(figures)} | {ratio_text(result.ratio(OURS))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path, help="the other checkout's .venv/bin/quartet")
    parser.add_argument("--rounds", type=int, default=6, help="an even number lets each go first equally often")
    parser.add_argument("--workloads", nargs="+", choices=TEXT_WORKLOADS, default=TEXT_WORKLOADS)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--model", default=TEXT_MODEL, help="default: %(default)s")
    arguments = parser.parse_args()
    if not arguments.command.is_file():
        parser.error(f"{arguments.command} is not a file. Run `make install` in the other checkout.")

    print(f"| Workload | Layout | {THEIRS} | {OURS} | Ratio |\n" + "|---" * 5 + "|")
    for layout in arguments.layouts:
        for row in rows(layout, arguments):
            print(row, flush=True)


if __name__ == "__main__":
    main()

"""Runs the GPU tests and benchmark with no network and no install, and ends with a table. See docs/gpu.md.

It imports only the standard library, since the bundle is not unpacked when it starts.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

REPOSITORY = Path(__file__).resolve().parents[1]
# pytest's arguments for each part that it runs. The test of compiling needs no GPU, so it stays in `make test-triton`.
TEST_PARTS = {"tests": ["tests/gpu"], "kernels": ["tests/triton", "--ignore=tests/triton/test_compiling.py"]}
PARTS = [*TEST_PARTS, "benchmark"]
# On the CPU the benchmark only shows that it still runs, so it is as short as it can be.
BENCHMARK_ARGUMENTS = {
    "cuda": ["--device=cuda:0"],
    "cpu": ["--device=cpu", "--shape=tiny", "--rounds=1", "--answer-tokens=4", "--longest-prompt=3000"],
}
# After an interrupt, this is the time that pytest has to stop its servers and write its report.
GRACE_SECONDS = 15
PROBE_SECONDS = 120

# The probe runs in the parts' own environment, so it sees the versions that they will.
PROBE = """
import json, platform, torch
from importlib import metadata, util
versions = {"Python": platform.python_version(), "torch": torch.__version__}
versions |= {name: metadata.version(name) for name in ("triton", "transformers") if util.find_spec(name)}
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
print(json.dumps({"versions": versions, "gpus": gpus}))
"""


class SetupError(Exception):
    """Nothing can run. The message names the way out."""


@dataclass(frozen=True)
class Machine:
    """The versions and the GPUs that the parts will find."""

    versions: dict[str, str]
    gpus: list[str]


@dataclass(frozen=True)
class Counts:
    """How the tests of one pytest run ended."""

    passed: int
    failed: int
    skipped: int


@dataclass
class Outcome:
    """How one part ended."""

    part: str
    seconds: float
    exit_code: int | None
    """None means that the part was stopped at its time limit."""
    counts: Counts | None = None
    figures: list[str] = field(default_factory=list)
    """The lines that the benchmark had printed when it ended."""

    @property
    def passed(self) -> bool:
        # pytest also exits with 0 when every test skips, which shows nothing.
        return self.exit_code == 0 and (self.counts is None or self.counts.passed > 0)

    def summary(self) -> str:
        if self.exit_code is None:
            verdict = f"TIMED OUT after {self.seconds:.0f} s"
        elif self.passed:
            verdict = f"ok in {self.seconds:.0f} s"
        else:
            verdict = f"FAILED in {self.seconds:.0f} s, with exit code {self.exit_code}"
        if self.counts is None:
            return verdict
        return f"{verdict}: {self.counts.passed} passed, {self.counts.failed} failed, {self.counts.skipped} skipped"


def table(machine: Machine, device: str, outcomes: Sequence[Outcome]) -> str:
    """Formats the whole run as Markdown, with the benchmark's own table last."""
    rows = {
        "Versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        "Device": ", ".join(machine.gpus) if device == "cuda" else "THE CPU STOOD IN. Nothing ran on a GPU.",
        **{outcome.part.capitalize(): outcome.summary() for outcome in outcomes},
    }
    verdict = "passed" if all(outcome.passed for outcome in outcomes) else "FAILED"
    lines = [f"| make test-gpu | {verdict} |", "|---|---|", *(f"| {name} | {text} |" for name, text in rows.items())]
    for outcome in outcomes:
        if outcome.figures:
            lines += ["", *outcome.figures]
    return "\n".join(lines)


def read_counts(report: Path) -> Counts | None:
    """Reads pytest's JUnit report. A pytest that crashed or was killed leaves none."""
    try:
        (suite,) = ElementTree.parse(report).iter("testsuite")
    except (OSError, ElementTree.ParseError):
        return None
    failed = int(suite.attrib["failures"]) + int(suite.attrib["errors"])
    skipped = int(suite.attrib["skipped"])
    return Counts(int(suite.attrib["tests"]) - failed - skipped, failed, skipped)


def unpack(bundle: Path, site: Path) -> None:
    """Unpacks the bundle's wheels into `site`. The machine may have no pip, and a wheel is only a zip file."""
    note = bundle / "python-version"
    if not note.exists():
        raise SetupError(f"{bundle} is not a bundle. Run `make gpu-bundle` on a machine with a network.")
    wanted = note.read_text().strip()
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if wanted != running:
        raise SetupError(
            f"The bundle is for Python {wanted}, and {sys.executable} is {running}. Set PYTHON, "
            f"or run `make gpu-bundle GPU_PYTHON_VERSION={running}`, or pass GPU_BUNDLE= to use .venv."
        )
    for wheel in bundle.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def choose_python(bundle: Path | None) -> str:
    """Returns this interpreter if there is a bundle to complete it, and otherwise that of .venv."""
    if bundle:
        return sys.executable
    python = REPOSITORY / ".venv/bin/python"
    if not python.exists():
        raise SetupError(
            "There is no bundle and no .venv. Bring the folder that `make gpu-bundle` fills, or run `make install`."
        )
    return str(python)


def make_environment(device: str, site: Path | None) -> dict[str, str]:
    """Returns the parts' environment. With a bundle's `site`, the project is imported straight from the tree."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "0",  # transformers would otherwise look for kernels on the hub
        "NVIDIA_TF32_OVERRIDE": "0",  # the references are computed on the CPU, in full float32
        "PYTHONUNBUFFERED": "1",
        "QUARTET_TEST_DEVICE": device,
    }
    # A dozen processes import the same unpacked modules, and only the first should have to compile them.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        # Tiny models gain nothing from threads, which spin for each other when the cores are shared.
        environment["OMP_NUM_THREADS"] = "1"
    if site:
        folders = [site, REPOSITORY / "server", REPOSITORY / "operator", os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    return environment


def probe(python: str, environment: Mapping[str, str]) -> Machine:
    try:
        answer = subprocess.run(
            [python, "-c", PROBE], env=environment, capture_output=True, text=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"torch did not list the GPUs within {PROBE_SECONDS} s. Check `nvidia-smi`.") from None
    if answer.returncode:
        raise SetupError(f"{answer.stderr}\n{python} cannot run torch. Set PYTHON to the Python that has it.")
    return Machine(**json.loads(answer.stdout.splitlines()[-1]))


def run_limited(
    command: Sequence[str], environment: Mapping[str, str], seconds: float, output: IO[bytes] | None = None
) -> int | None:
    """Returns the command's exit code, or None if it ran out of time. Its whole process group ends with it."""
    process = subprocess.Popen(command, cwd=REPOSITORY, env=environment, stdout=output, start_new_session=True)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@dataclass(frozen=True)
class Runner:
    """Runs one part at a time, each within the same time limit."""

    python: str
    environment: Mapping[str, str]
    seconds: float
    scratch: Path

    def tests(self, part: str) -> Outcome:
        report = self.scratch / f"{part}.xml"
        command = [self.python, "-m", "pytest", *TEST_PARTS[part], "-v", f"--junitxml={report}"]
        start = time.monotonic()
        exit_code = run_limited(command, self.environment, self.seconds)
        return Outcome(part, time.monotonic() - start, exit_code, counts=read_counts(report))

    def benchmark(self, device: str, shape: str | None) -> Outcome:
        printed = self.scratch / "benchmark.txt"
        command = [self.python, "benchmarks/gpu.py", *BENCHMARK_ARGUMENTS[device]]
        if shape:
            command.append(f"--shape={shape}")
        start = time.monotonic()
        with printed.open("wb") as output:
            exit_code = run_limited(command, self.environment, self.seconds, output)
        return Outcome("benchmark", time.monotonic() - start, exit_code, figures=printed.read_text().splitlines())


def check(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Runs every part, also after one has failed, prints the table, and says whether all of them passed."""
    python = choose_python(arguments.bundle)
    site = None
    if arguments.bundle:
        site = scratch / "site"
        unpack(arguments.bundle, site)
    environment = make_environment(arguments.device, site)
    machine = probe(python, environment)
    if arguments.device == "cuda" and not machine.gpus:
        raise SetupError(
            f"torch {machine.versions['torch']} sees no GPU. To have the CPU stand in, run `make test-gpu DEVICE=cpu`."
        )

    runner = Runner(python, environment, arguments.seconds, scratch)
    outcomes = []
    for part in arguments.parts:
        print(f"==> {part}, for at most {arguments.seconds:.0f} s", flush=True)
        if part in TEST_PARTS:
            outcomes.append(runner.tests(part))
        else:
            outcomes.append(runner.benchmark(arguments.device, arguments.shape))
    print(f"\n{table(machine, arguments.device, outcomes)}")
    return all(outcome.passed for outcome in outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--bundle", type=Path, help="the folder that `make gpu-bundle` filled; without it, .venv runs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each part")
    parser.add_argument("--shape", help="the benchmark's model: by default 8b, or tiny on the CPU")
    arguments = parser.parse_args()
    # The parts have sessions of their own, so these signals reach them only through `run_limited`'s clean-up.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="quartet-gpu-") as scratch:
            return 0 if check(arguments, Path(scratch)) else 1
    except SetupError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())

"""The table that `make test-gpu` ends with, its time limits, and its refusals."""

import os
import sys
import zipfile
from argparse import Namespace

import psutil
import pytest

from scripts import gpu_check
from scripts.gpu_check import Counts, Machine, Outcome, Runner, SetupError, table
from tests.support.deployment import eventually

MACHINE = Machine({"Python": "3.12.3", "torch": "2.11.0"}, ["NVIDIA H100"])
TESTS = Outcome("tests", 61.2, 0, Counts(passed=20, failed=0, skipped=4))
BENCHMARK = Outcome("benchmark", 90, 0, figures=["| Quartet | 150 |"])
RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Gives an empty tree that stands for the repository."""
    (tmp_path / "tests/gpu").mkdir(parents=True)
    (tmp_path / "benchmarks").mkdir()
    monkeypatch.setattr(gpu_check, "REPOSITORY", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return tmp_path


def make_bundle(folder, python=RUNNING_PYTHON):
    """Makes a bundle whose one wheel holds a torch that sees no GPU."""
    folder.mkdir()
    (folder / "python-version").write_text(python)
    with zipfile.ZipFile(folder / "torch-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch/__init__.py", "from . import cuda\n__version__ = 'bundled'")
        wheel.writestr("torch/cuda.py", "device_count = is_available = lambda: 0")
    return folder


def check(repository, bundle, device="cpu"):
    arguments = Namespace(parts=["tests", "benchmark"], bundle=bundle, device=device, seconds=120, shape=None)
    return gpu_check.check(arguments, repository)


def test_the_table_has_the_versions_the_device_the_counts_and_the_figures():
    assert table(MACHINE, "cuda", [TESTS, BENCHMARK]).splitlines() == [
        "| make test-gpu | passed |",
        "|---|---|",
        "| Versions | Python 3.12.3, torch 2.11.0 |",
        "| Device | NVIDIA H100 |",
        "| Tests | ok in 61 s: 20 passed, 0 failed, 4 skipped |",
        "| Benchmark | ok in 90 s |",
        "",
        "| Quartet | 150 |",
    ]


@pytest.mark.parametrize(
    ("outcome", "summary"),
    [
        (Outcome("tests", 5, 1, Counts(3, 1, 0)), "FAILED in 5 s, with exit code 1: 3 passed, 1 failed, 0 skipped"),
        (Outcome("tests", 5, 0, Counts(0, 0, 4)), "FAILED in 5 s, with exit code 0: 0 passed, 0 failed, 4 skipped"),
        (Outcome("tests", 5, -11), "FAILED in 5 s, with exit code -11"),
        (Outcome("tests", 540, None, Counts(3, 0, 0)), "TIMED OUT after 540 s: 3 passed, 0 failed, 0 skipped"),
    ],
    ids=["a failure", "nothing ran", "a crash", "a time-out"],
)
def test_one_bad_part_fails_the_table(outcome, summary):
    lines = table(MACHINE, "cuda", [outcome, BENCHMARK]).splitlines()
    assert lines[0] == "| make test-gpu | FAILED |"
    assert f"| Tests | {summary} |" in lines


def test_the_benchmark_and_the_table_follow_failed_tests_on_the_bundles_packages(repository, capsys):
    (repository / "tests/gpu/test_some.py").write_text(
        "import pytest\ndef test_passes(): pass\ndef test_fails(): assert False\ndef test_skips(): pytest.skip()"
    )
    (repository / "benchmarks/gpu.py").write_text("import sys, torch; print(torch.__version__, *sys.argv[1:])")
    assert not check(repository, make_bundle(repository / "bundle"))
    printed = capsys.readouterr().out
    assert "THE CPU STOOD IN" in printed
    assert "1 passed, 1 failed, 1 skipped" in printed
    assert printed.splitlines()[-1].startswith("bundled --device=cpu --shape=tiny")


def test_a_part_that_will_not_stop_is_killed_with_its_children_and_keeps_its_figures(repository, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.1)
    stubborn = repository / "stubborn"
    stubborn.write_text("#!/bin/sh\ntrap '' INT\nsleep 600 &\necho $!\nwait\n")
    stubborn.chmod(0o755)
    outcome = Runner(str(stubborn), os.environ, 2, repository).benchmark("cpu", "tiny")
    assert outcome.exit_code is None
    (child,) = map(int, outcome.figures)

    def child_has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(child_has_ended)


def test_without_a_gpu_the_cpu_stands_in_only_when_asked(repository):
    with pytest.raises(SetupError, match=r"sees no GPU.*DEVICE=cpu"):
        check(repository, make_bundle(repository / "bundle"), device="cuda")


def test_a_bundle_for_another_python_is_refused(repository):
    with pytest.raises(SetupError, match=f"for Python 3.4.*GPU_PYTHON_VERSION={RUNNING_PYTHON}"):
        check(repository, make_bundle(repository / "bundle", python="3.4"))


def test_a_tree_with_no_bundle_and_no_venv_is_refused(repository):
    with pytest.raises(SetupError, match="no bundle and no \\.venv"):
        check(repository, None)

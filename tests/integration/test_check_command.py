"""`quartet check`, against a mirror of the hub that shows what it fetches."""

import os
import subprocess
import sys

import pytest

from tests.support.mirror import Mirror

pytestmark = pytest.mark.long


@pytest.fixture
def mirror():
    with Mirror().running() as mirror:
        yield mirror


def run_check(mirror, cache, *arguments):
    environment = {**os.environ, "HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(cache)}
    command = [sys.executable, "-m", "quartet_operator.cli", "check", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_it_gives_each_roles_sizes_and_fetches_no_weights(zoo, mirror, tmp_path):
    assert zoo["idefics3"]
    mirror.publish("org/tiny", zoo.root / "idefics3")
    run = run_check(mirror, tmp_path, "org/tiny", "--device", "cuda", "--tensor-parallel", "4")
    assert run.returncode == 0, run.stderr
    assert '"org/tiny" is served. Its task is chat, with a context of 4,608 tokens.' in run.stdout
    rows = {line.split()[0]: line for line in run.stdout.splitlines() if line}
    assert "audio" not in rows
    assert " 1, 2  " in rows["visual"]
    assert " 1, 2, 4  " in rows["decode"]
    assert "Its visual part cannot be cut 4 ways" in run.stdout
    assert not list(tmp_path.rglob("snapshots/*/*.safetensors"))


def test_it_says_why_a_model_is_not_served_or_not_found(zoo, mirror, tmp_path):
    assert zoo["llama"]
    mirror.publish("org/tiny", zoo.root / "llama", **{"adapter_config.json": b"{}"})
    refused = run_check(mirror, tmp_path, "org/tiny")
    assert refused.returncode == 1
    assert '"org/tiny" is not served. There is a PEFT adapter' in refused.stdout
    missing = run_check(mirror, tmp_path, "org/other")
    assert missing.returncode == 2
    assert "org/other" in missing.stderr

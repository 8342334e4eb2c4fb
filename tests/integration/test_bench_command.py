"""`quartet bench`, against real pods. No test here depends on how fast they are."""

import json
import socket

import pytest
from PIL import Image
from typer.testing import CliRunner

from quartet_operator.cli.main import app
from tests.unit.operator.specs import REPOSITORY


@pytest.fixture
def bench(tmp_path):
    """Runs the command for one round. Returns its result, and what it wrote to `--json` if anything."""
    json_file = tmp_path / "out.json"

    def run(*arguments):
        result = CliRunner().invoke(app, ["bench", "--rounds=1", f"--json={json_file}", *map(str, arguments)])
        figures = json.loads(json_file.read_text()) if json_file.exists() else None
        return result, figures

    return run


def test_two_urls_do_the_same_work_and_get_a_ratio_a_table_and_a_plot(split, bench, tmp_path):
    options = ["--prompt-tokens=50", "--output-tokens=6", "--concurrency=2", "--rounds=2", "--model=text"]
    with split.growth("prefill", "prefill_tokens", "cached_tokens") as grown:
        result, figures = bench(split.url, f"{split.url}/v1/", "-w", "batch", *options, "--plot", tmp_path / "gaps.png")
    assert result.exit_code == 0, result.output
    baseline, other = figures["batch"]["servers"].values()
    rounds = baseline["rounds"] + other["rounds"]
    assert {(measures["prompt_tokens"], measures["output_tokens"]) for measures in rounds} == {(50, 6)}
    assert sum(grown) == 8 * 50 + 4 * 31
    assert baseline["ratio"] is None
    assert f"{other['ratio']['median']:.2f}×" in result.stdout
    assert Image.open(tmp_path / "gaps.png").width > 600


def test_a_rate_sends_its_requests_and_a_limit_that_none_keeps_gives_no_goodput(split, bench):
    options = ["--rate=50", "--requests=5", "--prompt-tokens=1", "--output-tokens=2", "--first-limit=0"]
    _, figures = bench(split.url, "-w", "single", "--model=text", *options)
    [measures] = figures["single"]["servers"][split.url]["rounds"]
    assert round(measures["requests_per_second"] * measures["seconds"]) == 5
    assert measures["good_requests_per_second"] == 0


@pytest.mark.long
def test_one_encoder_is_loaded_alone(split, bench):
    options = ["--requests=1", "--audio", REPOSITORY / "examples/question.mp3"]
    with split.growth("decode", "steps") as decode, split.growth("audio", "encoded_items") as audio:
        result, figures = bench(split.url, "-w", "visual,audio", *options)
    assert result.exit_code == 0
    assert decode == [0]
    assert audio == [2]
    first_rounds = [workload["servers"][split.url]["rounds"][0] for workload in figures.values()]
    assert [measures["prompt_tokens"] for measures in first_rounds] == [64, 1500]


def test_each_workload_finds_its_model_and_one_without_any_is_reported(split, bench):
    options = ["--requests=1", "--audio", REPOSITORY / "examples/question.mp3"]
    result, figures = bench(split.url, "-w", "speech", "-w", "embeddings", "-w", "transcribe", *options)
    assert result.exit_code == 1
    assert list(figures) == ["speech", "transcribe"]
    assert "embeddings: " in result.stderr
    assert "lists no model" in result.stderr


def test_wrong_options_and_a_server_that_is_down_are_explained(bench):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"127.0.0.1:{free.getsockname()[1]}"
    for arguments, code, words in [
        ([], 1, "cannot be measured"),
        (["-w", "fast"], 2, "single"),
        (["-w", "audio"], 2, "--audio"),
    ]:
        result, _ = bench(url, *arguments)
        assert result.exit_code == code
        assert words in result.stderr

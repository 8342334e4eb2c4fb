"""Real pods fetch their models from a mirror that this test runs."""

import json
import signal
from pathlib import Path

import openai
import pytest

from quartet_server.contract.settings import HubSource
from quartet_server.storage import download
from quartet_server.storage.file_client import Hub
from tests.support.chat import check
from tests.support.deployment import eventually, serve
from tests.support.mirror import Fault, Mirror

WEIGHTS = "model.safetensors"


@pytest.fixture
def mirror(zoo):
    """A hub with one model, beside files that no pod should fetch."""
    assert zoo["llama"]  # writes the checkpoint
    with Mirror().running() as mirror:
        mirror.publish("org/tiny", zoo.root / "llama", **{"run.py": b"exit()", "model.bin": b"x"})
        yield mirror


def model(name):
    return {"name": name, "uri": f"hf://org/{name}", "kvCache": {"dtype": "float32"}}


def test_two_pods_fetch_the_weights_once_and_no_code_and_log_no_secret(zoo, mirror, tmp_path):
    mirror.headers = {"X-HF-Warning": "load; The mirror is busy."}
    spec = {"models": [model("tiny")], "prefill": {}, "decode": {}, "hub": {"endpoint": mirror.url}}
    variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "hf_secret", "QUARTET_LOG_FORMAT": "json"}
    with serve(tmp_path, spec, variables) as pods:
        reply = check(pods, "tiny", zoo["llama"], ["A secret question."])
        reports = [pod["report"]["models"]["tiny"] for pod in pods.status()["pods"]]
        eventually(lambda: (tmp_path / "serve.log").read_text().count(reply._request_id) == 3)
    assert {(report["origin"], report["commit"]) for report in reports} == {("org/tiny@main", mirror.heads["org/tiny"])}
    sent = [request.file for request in mirror.requests]
    assert [sent.count(name) for name in (WEIGHTS, "run.py", "model.bin")] == [1, 0, 0]
    assert {request.token for request in mirror.requests} == {"Bearer hf_secret"}
    log = (tmp_path / "serve.log").read_text()
    lines = [json.loads(line) for line in log.splitlines() if reply._request_id in line]
    assert {line.get("route") or line["call"] for line in lines} == {"chat", "generate", "prefill"}
    assert {json.loads(line)["level"] for line in log.splitlines() if "The mirror is busy." in line} == {"warning"}
    assert "secret" not in log
    assert "a-token-for-tests" not in log


@pytest.mark.long
def test_a_pod_serves_through_a_silent_mirror_429s_a_stall_and_its_own_death(zoo, mirror, tmp_path):
    cache = tmp_path / "cache"
    original = zoo.root / "llama"
    mirror.publish("org/cached", original)
    download.fetch(HubSource(repo="org/cached"), Hub(mirror.url, cache, offline=False))
    quantised = json.loads((original / "config.json").read_text()) | {"quantization_config": {"quant_method": "hqq"}}
    mirror.publish("org/quantised", original, **{"config.json": json.dumps(quantised).encode()})
    mirror.requests.clear()
    stall = Fault("stall", "org/tiny/cdn", after=30_000, times=1)
    silence = Fault("silence", "org/tiny/cdn")
    mirror.faults = [
        Fault("silence", "org/cached"),
        Fault("status", "org/busy", status=503),
        Fault("status", "api/models/org/tiny", times=2, status=429, headers={"Retry-After": 1}),
        stall,
        silence,
    ]
    spec = {"models": [model(name) for name in ("cached", "tiny", "quantised", "busy")], "decode": {}}
    variables = {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": mirror.url, "HF_HUB_DOWNLOAD_TIMEOUT": "2"}

    def report(name):
        reports = [pod["report"] for pod in pods.status()["pods"] if pod["report"]]
        return reports[0]["models"][name] if reports else {}

    def requests_for(text):
        return [request for request in mirror.requests if text in request.path]

    with serve(tmp_path, spec, variables) as pods:
        check(pods, "cached", zoo["llama"], ["Hello."])
        with pytest.raises(openai.InternalServerError, match="quantised"):
            pods.client.chat.completions.create(model="quantised", messages=[{"role": "user", "content": "Hello."}])
        assert "answered 503" in eventually(lambda: report("busy").get("error"))
        assert report("busy")["error_is_passing"]
        assert not report("quantised")["error_is_passing"]
        assert len(requests_for("org/quantised/tree")) == 1
        assert len(requests_for("api/models/org/quantised")) == 2
        stalled = report("tiny")
        assert stalled["download_total_bytes"] - stalled["downloaded_bytes"] == (
            (original / WEIGHTS).stat().st_size - stall.after
        )

        [worker] = pods.processes("quartet_server.worker")
        worker.send_signal(signal.SIGKILL)
        eventually(lambda: not worker.is_running())
        mirror.faults = []
        eventually(lambda: report("tiny").get("state") == "ready", seconds=240)
        check(pods, "tiny", zoo["llama"], ["Hello."])
    assert [request.start for request in requests_for("org/tiny/cdn") if request.file] == [0, stall.after]
    assert not requests_for(f"org/quantised/resolve/{mirror.heads['org/quantised']}/{WEIGHTS}")
    assert not list(cache.rglob("*.incomplete"))


@pytest.mark.long
def test_the_gateway_follows_a_larger_cache_and_a_revision_with_only_a_new_template(zoo, mirror, tmp_path):
    spec = {"models": [model("tiny") | {"kvCache": {"size": "128Ki"}}], "decode": {}, "hub": {"endpoint": mirror.url}}

    def change_model(**changes):
        [worker] = pods.processes("quartet_server.worker")
        command = worker.cmdline()
        file = Path(command[command.index("--settings") + 1])
        settings = json.loads(file.read_text())
        settings["models"][0] |= changes
        file.write_text(json.dumps(settings))

    def context():
        return pods.client.models.retrieve("tiny").max_model_len or 0

    def prompt_tokens():
        messages = [{"role": "user", "content": "Hello."}]
        client = pods.client.with_options(max_retries=3)  # the one pod is changing its model
        return client.chat.completions.create(model="tiny", messages=messages, max_tokens=1).usage.prompt_tokens

    with serve(tmp_path, spec, {"HF_HUB_CACHE": str(tmp_path / "cache")}) as pods:
        first_context = context()
        assert first_context
        change_model(kv_cache_bytes=1 << 20)
        eventually(lambda: context() > first_context)

        assert prompt_tokens() > len("abc")
        commit = mirror.publish("org/tiny", zoo.root / "llama", **{"chat_template.jinja": b"abc"})
        change_model(source=HubSource(repo="org/tiny", revision=commit).model_dump(), commit=None)
        eventually(lambda: prompt_tokens() == len("abc"))
    assert [request.file for request in mirror.requests].count(WEIGHTS) == 1

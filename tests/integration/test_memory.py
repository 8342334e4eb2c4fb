"""Real weights come and go in real processes."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.chat import ask, check
from tests.support.deployment import SMOLLM, eventually, serve

EMBED = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def pods(zoo, tmp_path_factory):
    models = [{"name": "chat", "uri": f"hf://{SMOLLM}"}, {"name": "embed", "uri": f"hf://{EMBED}"}, zoo.model("llama")]
    models.append(zoo.model("llama", name="huge", kvCache={"size": "3Gi"}))
    spec = {"models": models, "decode": {"resources": {"limits": {"memory": "3Gi"}}}, "memory": {"minResidency": "1h"}}
    with serve(tmp_path_factory.mktemp("memory"), spec) as deployment:
        yield deployment


def measured_bytes(pods):
    """The decode pod's memory as the kernel counts it, independently of the pod's own report."""
    processes = (*pods.ranks("decode"), *pods.processes("quartet_server.worker"))
    return sum(process.memory_full_info().pss for process in processes)


def states(pods):
    return {model.id: model.state for model in pods.client.models.list()}


@pytest.mark.long
def test_ten_rounds_of_load_and_unload_leave_the_process_as_the_first_did(pods):
    sizes = []
    answers = set()
    for _ in range(10):
        answers.add(ask(pods, "chat", ["What is the capital of France?"]).choices[0].message.content)
        pods.client.embeddings.create(model="embed", input="Hello")
        full = measured_bytes(pods)
        results = [pods.order("decode", "evict", name) for name in ("chat", "embed")]
        assert [result["done"] for result in results] == [True, True]
        assert full - measured_bytes(pods) > 0.9 * sum(result["size"] for result in results) > 300e6
        sizes.append(pods.ranks("decode")[0].memory_info().rss)
    print("MB after each round:", [size // 10**6 for size in sizes])
    assert max(sizes) < 1.05 * sizes[0]
    assert len(answers) == 1
    eventually(lambda: states(pods) == {"chat": "evicted", "embed": "evicted", "llama": "ready", "huge": "failed"})


def test_the_report_and_the_prediction_agree_with_a_measure_from_outside(pods):
    pods.order("decode", "evict", "chat")
    before = measured_bytes(pods)
    predicted = pods.metric("decode", "quartet_model_load_bytes", model="chat")
    ask(pods, "chat", ["Tell a story. " * 100])
    assert pods.metric("decode", "quartet_memory_used_bytes") == pytest.approx(measured_bytes(pods), rel=0.05)
    assert predicted / 2 < measured_bytes(pods) - before < predicted


def test_a_release_gives_back_the_kv_that_was_used_and_the_next_request_builds_it_again(pods):
    first = ask(pods, "chat", ["Tell a story. " * 250])
    before = measured_bytes(pods)
    released = pods.order("decode", "release", "chat")
    assert before - measured_bytes(pods) > 0.9 * released["size"] > 20e6
    assert not pods.order("decode", "release", "chat")["done"]
    again = ask(pods, "chat", ["Tell a story. " * 250])
    assert again.choices == first.choices
    assert again.usage.prompt_tokens_details.cached_tokens == 0


def test_a_release_runs_on_the_inference_thread_and_is_not_waited_out(pods):
    ask(pods, "chat", ["Hi"])
    with pods.suspended("decode"):
        result = pods.order("decode", "release", "chat")
        chat = result["report"]["models"]["chat"]
        assert result["done"] is False
        assert chat["releasing"] is True
        assert chat["state"] == "ready"
        assert not pods.order("decode", "evict", "chat")["done"]
    assert ask(pods, "chat", ["Hi"]).usage.completion_tokens > 0


def test_a_model_that_can_never_fit_gives_the_bytes_and_the_budget(pods):
    with pytest.raises(openai.InternalServerError, match=r"needs 3\.0\d GiB on decode, whose budget is 3\.00 GiB"):
        ask(pods, "huge", ["Hi"])


def test_the_status_command_shows_pods_and_models(pods):
    def status(url):
        return subprocess.run(
            [Path(sys.executable).with_name("quartet"), "status", url], capture_output=True, text=True
        )

    pods.order("decode", "evict", "embed")
    eventually(lambda: states(pods)["embed"] == "evicted")
    lines = [line.split() for line in status(f"{pods.url}/v1/").stdout.splitlines()]
    rows = {words[0]: words[1:] for words in lines if words}
    assert rows["llama"][:2] == ["ready", "decode"]
    assert rows["embed"][:2] == ["evicted", "-"]
    assert rows["huge"] == ["failed", "-"]
    assert rows[pods.pods("decode")[0]][4:6] == ["3.00", "GiB"]
    refused = status(pods.pods("decode")[0])
    assert refused.returncode == 1
    assert "Cannot read the status" in refused.stderr


def test_the_list_of_models_changes_under_a_running_stream(pods, zoo):
    def change(process, entries):
        """Rewrites the process's settings file, with these entries in place of all models but two."""
        file = Path(process.cmdline()[process.cmdline().index("--settings") + 1])
        settings = json.loads(file.read_text())
        kept = [model for model in settings["models"] if model["name"] in ("chat", "huge")]
        file.write_text(json.dumps(settings | {"models": kept + entries}))

    assert zoo["qwen2"]  # writes the checkpoint
    assert zoo["qwen3"]
    sources = {"llama": zoo.root / "qwen2", "added": zoo.root / "qwen3"}
    processes_before = set(psutil.Process(pods.process.pid).children(recursive=True))
    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    with ask(pods, "chat", ["Hi"], stream=True, **options) as stream:
        entries = [
            {"name": name, "source": {"path": str(path)}, "kv_cache_dtype": "float32"} for name, path in sources.items()
        ]
        change(*pods.processes("quartet_server.worker"), entries)
        change(*pods.processes("quartet_server.gateway"), [{"name": name} for name in sources])
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 300
    eventually(lambda: states(pods) == {"chat": "ready", "huge": "failed", "llama": "ready", "added": "ready"})
    check(pods, "added", zoo["qwen3"], ["Hi"])
    check(pods, "llama", zoo["qwen2"], ["Hi"])
    assert set(psutil.Process(pods.process.pid).children(recursive=True)) == processes_before

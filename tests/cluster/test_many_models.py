"""examples/many-models.yaml: more models than the pod holds, and every request answered."""

import contextlib
import functools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from quartet_operator.spec.quantity import whole
from scripts.demo import drawing
from tests.cluster.kubectl import KIND, until
from tests.cluster.questions import SPOKEN_QUESTION, image
from tests.cluster.resources import example

NAME = "many-models"
RESOURCE = example(NAME)
MODELS = RESOURCE["spec"]["models"]
MEMORY_LIMIT = whole(RESOURCE["spec"]["decode"]["resources"]["limits"]["memory"])


@pytest.fixture(scope="module")
def client(namespace):
    namespace.apply(RESOURCE)
    namespace.wait_ready(NAME)
    until(lambda: namespace.get(KIND, NAME)["status"]["readyModels"] == "12/12")
    with namespace.client(NAME) as client:
        yield client
    namespace.kubectl("delete", KIND, NAME)


@pytest.fixture(autouse=True)
def no_pod_restarts(namespace, client):
    def restart_counts():
        pods = namespace.find("pods", NAME)
        return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods}

    before = restart_counts()
    yield
    assert restart_counts() == dict.fromkeys(before, 0)
    assert worker_metric(namespace, "group_restarts_total") == 0


def worker_metric(namespace, name):
    return sum(sample.value for sample in namespace.samples(NAME, "decode") if sample.name == f"quartet_{name}")


def worker_processes(namespace):
    """Returns the folders in /proc of the worker's HTTP process and its rank. Their node is this machine."""
    [pod] = namespace.find("pods", NAME, "decode")
    processes = []
    for mounts in Path("/proc").glob("[0-9]*/mountinfo"):
        with contextlib.suppress(OSError):
            if f"pods/{pod['metadata']['uid']}/containers/" in mounts.read_text():
                processes.append(mounts.parent)
    try:
        memory_of(processes)
    except PermissionError:
        pytest.skip("only root can measure another user's processes")
    assert len(processes) == 2
    return processes


def memory_of(processes):
    """Returns the bytes that the processes use, with shared pages counted once."""
    summaries = [(process / "smaps_rollup").read_text() for process in processes]
    return sum(1024 * int(re.search(r"Pss: +(\d+)", summary)[1]) for summary in summaries)


def checkpoint_bytes(model):
    repository = model["uri"].removeprefix("hf://")
    folder = snapshot_download(repository, allow_patterns="model.safetensors", local_files_only=True)
    return Path(folder, "model.safetensors").stat().st_size


def answers_rightly(client, model):
    """Asks the model an easy question that suits its task."""

    def post(route, **body):
        return json.loads(client.post(route, body={"model": model, **body}, cast_to=str))

    def chat(*content):
        messages = [{"role": "user", "content": list(content)}]
        reply = post("/chat/completions", messages=messages, temperature=0, max_tokens=8)
        return reply["choices"][0]["message"]["content"]

    if model.startswith("chat"):
        return "Paris" in chat("What is the capital of France?")
    if model == "vision":
        return "red" in chat(image(drawing()), "What colour is it?").lower()
    if model.startswith("whisper"):
        return "picture" in client.audio.transcriptions.create(model=model, file=SPOKEN_QUESTION).text
    if model.startswith("embed"):
        reply = post("/embeddings", input=["a cat", "a kitten", "tax law"])
        cat, kitten, tax = (entry["embedding"] for entry in reply["data"])
        return np.dot(cat, kitten) > np.dot(cat, tax)
    if model == "rerank":
        return post("/rerank", query="cats", documents=["Tax law.", "Cats purr."])["results"][0]["index"] == 1
    return post("/classify", input="A wonderful film.")["data"][0]["label"] == "POSITIVE"


def wrong_answers(client, count):
    """Sends `count` requests, spread over all models in a shuffled order, and returns the models that were wrong."""
    models = [MODELS[number % len(MODELS)]["name"] for number in range(count)]
    random.Random(count).shuffle(models)
    with ThreadPoolExecutor(16) as pool:
        verdicts = pool.map(functools.partial(answers_rightly, client), models)
        return [model for model, is_right in zip(models, verdicts, strict=True) if not is_right]


@pytest.mark.long
def test_200_shuffled_requests_are_answered_within_the_limit_and_with_few_loads(namespace, client):
    assert sum(map(checkpoint_bytes, MODELS)) >= 2 * MEMORY_LIMIT
    processes = worker_processes(namespace)
    done = threading.Event()
    sizes = []

    def watch_memory():
        while not done.wait(0.05):
            sizes.append(memory_of(processes))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch_memory)
        try:
            assert wrong_answers(client, 200) == []
        finally:
            done.set()
    watching.result()
    loads = worker_metric(namespace, "model_loads_total")
    reported = worker_metric(namespace, "memory_used_bytes")
    measured = memory_of(processes)
    print(
        f"{loads:.0f} loads; peak {max(sizes) / MEMORY_LIMIT:.0%} of the limit; report {reported / measured:.1%} of use"
    )
    assert len(MODELS) <= loads <= 60
    assert max(sizes) <= 0.95 * MEMORY_LIMIT
    assert reported == pytest.approx(measured, rel=0.1)


def test_the_operator_releases_evicts_and_reloads_as_its_watermarks_move(namespace, client):
    def event_messages(reason):
        return [event.message for event in namespace.events(NAME) if event.reason == reason]

    def resident_models():
        return [model["name"] for model in namespace.get(KIND, NAME)["status"]["models"] if model["resident"]]

    assert answers_rightly(client, "chat")
    namespace.change(NAME, memory={"highWatermark": 0.3, "lowWatermark": 0.2, "minResidency": "2s"})
    # The Event comes first, since the status may still be from before "chat" was loaded.
    eviction = r'Evicted model "chat" from decode, freeing 2\d\d MiB'
    until(lambda: any(re.match(eviction, message) for message in event_messages("Evicted")))
    until(lambda: resident_models() == ["embed"])
    memory_release = r'Released \d+ MiB that model ".*" could spare on decode, since decode was using'
    assert re.match(memory_release, event_messages("Released")[-1])
    assert namespace.condition(NAME, "Ready")["status"] == "True"
    until(lambda: {model.id: model.state for model in client.models.list()}["chat"] == "evicted")

    namespace.change(NAME, memory={"highWatermark": 0.8, "lowWatermark": 0.7})
    until(lambda: "chat" in resident_models())
    until(lambda: any(message.startswith('Reloading model "chat"') for message in event_messages("Reloading")))


def test_models_are_added_and_removed_in_the_running_pods(namespace, client):
    added = {"name": "chat-again", "uri": MODELS[0]["uri"], "maxContext": 64}
    too_large = {"name": "too-large", "uri": MODELS[0]["uri"], "kvCache": {"size": "2Gi"}}
    namespace.change(NAME, models=[*MODELS, added, too_large])
    degraded = namespace.wait_degraded(NAME, '"too-large" needs')
    assert re.search(r"needs 2\.\d\d GiB on decode, whose budget is", degraded["message"])
    until(lambda: "chat-again" in [model.id for model in client.models.list()])
    assert answers_rightly(client, "chat-again")
    namespace.change(NAME, models=MODELS)
    until(lambda: len(list(client.models.list())) == len(MODELS))


def test_requests_are_answered_without_the_operator(helm_release, client):
    helm_release.namespace.kubectl("scale", "deployment/quartet-operator", "--replicas=0")
    try:
        helm_release.namespace.kubectl("wait", "--for=delete", "pods", "--all", "--timeout=120s")
        assert wrong_answers(client, 12) == []
    finally:
        helm_release.namespace.kubectl("scale", "deployment/quartet-operator", "--replicas=1")
        helm_release.wait_for_operator()

"""examples/many-models.yaml: more models than the pod holds, and every request answered."""

import contextlib
import functools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from quartet_operator.spec.quantity import whole
from tests.cluster.kubectl import KIND, until
from tests.cluster.test_answers import QUESTION, drawing, image
from tests.unit.operator.specs import REPOSITORY

NAME = "many-models"
RESOURCE = yaml.safe_load((REPOSITORY / f"examples/{NAME}.yaml").read_text())
MODELS = RESOURCE["spec"]["models"]
LIMIT = whole(RESOURCE["spec"]["decode"]["resources"]["limits"]["memory"])


@pytest.fixture(scope="module")
def client(team):
    team.apply(RESOURCE | {"spec": RESOURCE["spec"] | {"hub": {"cacheClaim": "models", "offline": True}}})
    team.wait_ready(NAME)
    until(lambda: team.get(KIND, NAME)["status"]["readyModels"] == "12/12")
    with team.client(NAME) as client:
        yield client
    team.kubectl("delete", KIND, NAME)


@pytest.fixture(autouse=True)
def no_pod_restarts(team, client):
    def pods():
        return {
            it["metadata"]["uid"]: it["status"]["containerStatuses"][0]["restartCount"]
            for it in team.find("pods", NAME)
        }

    before = pods()
    yield
    assert pods() == dict.fromkeys(before, 0)
    assert total(team, "group_restarts_total") == 0


def total(team, name):
    return sum(it.value for it in team.samples(NAME, "decode") if it.name == f"quartet_{name}")


def outside(team):
    """A function that measures the worker from its node, which is this machine."""
    [pod] = team.find("pods", NAME, "decode")
    folders = []
    for mounts in Path("/proc").glob("[0-9]*/mountinfo"):
        with contextlib.suppress(OSError):
            folders += [mounts.parent] * (f"pods/{pod['metadata']['uid']}/containers/" in mounts.read_text())
    try:
        assert len([(folder / "smaps_rollup").read_text() for folder in folders]) == 2
    except PermissionError:
        pytest.skip("only root can measure another user's processes")
    return lambda: sum(1024 * int(re.search(r"Pss: +(\d+)", (it / "smaps_rollup").read_text())[1]) for it in folders)


def is_right(client, model):
    def post(route, **body):
        return json.loads(client.post(route, body={"model": model, **body}, cast_to=str))

    def chat(*content):
        messages = [{"role": "user", "content": list(content)}]
        return post("/chat/completions", messages=messages, temperature=0, max_tokens=8)["choices"][0]["message"][
            "content"
        ]

    if model.startswith("chat"):
        return "Paris" in chat("What is the capital of France?")
    if model == "vision":
        return "red" in chat(image(drawing()), "What colour is it?").lower()
    if model.startswith("whisper"):
        return "picture" in client.audio.transcriptions.create(model=model, file=QUESTION).text
    if model.startswith("embed"):
        cat, kitten, tax = (
            it["embedding"] for it in post("/embeddings", input=["a cat", "a kitten", "tax law"])["data"]
        )
        return sum(a * (b - c) for a, b, c in zip(cat, kitten, tax, strict=True)) > 0
    if model == "rerank":
        return post("/rerank", query="cats", documents=["Tax law.", "Cats purr."])["results"][0]["index"] == 1
    return post("/classify", input="A wonderful film.")["data"][0]["label"] == "POSITIVE"


def wrong_answers(client, count):
    models = ([model["name"] for model in MODELS] * count)[:count]
    random.Random(count).shuffle(models)
    with ThreadPoolExecutor(16) as pool:
        return [
            m
            for m, right in zip(models, pool.map(functools.partial(is_right, client), models), strict=True)
            if not right
        ]


@pytest.mark.long
def test_200_shuffled_requests_are_answered_within_the_limit_and_with_few_loads(team, client):
    folders = (
        snapshot_download(it["uri"].removeprefix("hf://"), allow_patterns="model.safetensors", local_files_only=True)
        for it in MODELS
    )
    assert sum(Path(folder, "model.safetensors").stat().st_size for folder in folders) >= 2 * LIMIT
    measure, done, sizes = outside(team), threading.Event(), []

    def watch():
        while not done.wait(0.05):
            sizes.append(measure())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            assert wrong_answers(client, 200) == []
        finally:
            done.set()
    watching.result()
    loads, reported = total(team, "model_loads_total"), total(team, "memory_used_bytes")
    print(f"{loads:.0f} loads; peak {max(sizes) / LIMIT:.0%} of the limit; report {reported / measure():.1%} of use")
    assert len(MODELS) <= loads <= 60
    assert max(sizes) < LIMIT
    assert reported == pytest.approx(measure(), rel=0.1)


def test_the_operator_releases_evicts_and_reloads_as_its_watermarks_move(team, client):
    def seen(reason):
        return [message for _, found, message in team.events(NAME) if found == reason]

    def resident():
        return [model["name"] for model in team.get(KIND, NAME)["status"]["models"] if model["resident"]]

    assert is_right(client, "chat")
    team.change(NAME, memory={"highWatermark": 0.3, "lowWatermark": 0.2, "minResidency": "2s"})
    # The Event comes first, since the status may still be from before "chat" was loaded.
    until(lambda: any(re.match(r'Evicted model "chat" from decode, freeing 2\d\d MiB', it) for it in seen("Evicted")))
    until(lambda: resident() == ["embed"])
    assert re.match(
        r'Released \d+ MiB that model ".*" could spare on decode, since decode was using', seen("Released")[-1]
    )
    assert team.condition(NAME, "Ready")["status"] == "True"
    until(lambda: {model.id: model.state for model in client.models.list()}["chat"] == "evicted")

    team.change(NAME, memory={"highWatermark": 0.8, "lowWatermark": 0.7})
    until(lambda: "chat" in resident())
    until(lambda: any(it.startswith('Reloading model "chat"') for it in seen("Reloading")))


def test_models_are_added_and_removed_in_the_running_pods(team, client):
    added = {"name": "chat-again", "uri": MODELS[0]["uri"], "maxContext": 64}
    too_large = {"name": "too-large", "uri": MODELS[0]["uri"], "kvCache": {"size": "2Gi"}}
    team.change(NAME, models=[*MODELS, added, too_large])
    assert re.search(
        r"needs 2\.\d\d GiB on decode, whose budget is", team.degraded_by(NAME, '"too-large" needs')["message"]
    )
    until(lambda: "chat-again" in [model.id for model in client.models.list()])
    assert is_right(client, "chat-again")
    team.change(NAME, models=MODELS)
    until(lambda: len(list(client.models.list())) == len(MODELS))


def test_requests_are_answered_without_the_operator(release, client):
    release.namespace.kubectl("scale", "deployment/quartet-operator", "--replicas=0")
    try:
        release.namespace.kubectl("wait", "--for=delete", "pods", "--all", "--timeout=120s")
        assert wrong_answers(client, 12) == []
    finally:
        release.namespace.kubectl("scale", "deployment/quartet-operator", "--replicas=1")
        release.namespace.kubectl("rollout", "status", "deployment/quartet-operator", "--timeout=180s")

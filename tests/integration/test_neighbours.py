"""Ordinary requests among heavy and malformed ones, in pods of 2 GiB: none is harmed, and no process dies."""

import contextlib
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import sentence_transformers
import torch

from quartet_server.contract.roles import Role
from tests.support.chat import check, transcribe
from tests.support.deployment import SMOLVLM, eventually, serve
from tests.support.heavy_requests import HEAVY_REQUESTS, POISONED_TOKEN, post, stalled_uploads
from tests.support.prompts import picture, sound

pytestmark = pytest.mark.long

OMNI = "qwen2.5-omni"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BUDGET = 2 << 30
ORDINARY_REQUESTS = 500


def save_poisoned(source, folder):
    shutil.copytree(source, folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISONED_TOKEN] = float("inf")
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def deployment(zoo, tmp_path):
    models = [zoo.model(name) for name in ("llama", "ending", OMNI, "whisper")]
    save_poisoned(zoo.root / "ending", tmp_path / "poisoned")
    models += [
        {"name": "poisoned", "uri": f"file://{tmp_path / 'poisoned'}"},
        {"name": "smolvlm", "uri": f"hf://{SMOLVLM}"},
        {"name": "rerank", "uri": f"hf://{RERANKER}"},
    ]
    limited = {"resources": {"limits": {"memory": "2Gi"}}}
    roles = {role.value: {**limited, "maxWaiting": 16} for role in Role}
    with serve(tmp_path, {"models": models, "gateway": limited, **roles}) as deployment:
        yield deployment


def pod_processes(deployment):
    """Returns the main process of each pod, by the pod's name."""
    (gateway,) = deployment.processes("quartet_server.gateway")
    return {"gateway": gateway} | {role.value: deployment.listener(*deployment.pods(role)) for role in Role}


def peak_bytes(pod):
    """Sums the most that each of a pod's processes has had resident, which is no less than the pod's own peak."""
    total = 0
    for process in (pod, *pod.children(recursive=True)):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += sum(1024 * int(size) for size in re.findall(r"VmHWM:\s+(\d+)", status))
    return total


@contextlib.contextmanager
def watching_memory(pods):
    """Yields each pod's peak so far. It is sampled, because a pod may start processes that end again."""
    peaks = dict.fromkeys(pods, 0)
    done = threading.Event()

    def watch():
        while not done.wait(0.2):
            for name, pod in pods.items():
                peaks[name] = max(peaks[name], peak_bytes(pod))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peaks
        finally:
            done.set()
    watching.result()


def test_500_ordinary_requests_among_heavy_ones_are_right_and_every_pod_stays_in_its_budget(deployment, zoo):
    reranker = sentence_transformers.CrossEncoder(RERANKER, device="cpu")
    reference_lock = threading.Lock()

    @cache
    def transcript(seed):
        with reference_lock:
            return zoo["whisper"](sound(seed, 0.5))

    def ordinary(number):
        rng = random.Random(number)
        seed = rng.randrange(10)
        kind = rng.choice(["text", "text", "text", "image", "sound", "transcription", "rerank"])
        if kind == "transcription":
            assert transcribe(deployment, sound(seed, 0.5)) == transcript(seed)
        elif kind == "rerank":
            query, document = f"Who has {number} cats?", f"Ada has {seed} cats."
            _, reply = post(deployment, "/v1/rerank", {"model": "rerank", "query": query, "documents": [document]})
            with reference_lock:
                (expected,) = reranker.predict([(query, document)], activation_fn=torch.sigmoid)
            assert reply["results"][0]["relevance_score"] == pytest.approx(expected, abs=1e-3)
        else:
            media = {"text": [], "image": [picture(number)], "sound": [sound(number, 0.5)]}[kind]
            model = OMNI if media else "llama"
            check(deployment, model, zoo[model], [f"Story {number}. " * rng.randrange(1, 20), *media])

    pods = pod_processes(deployment)
    ranks = deployment.processes("quartet_server.rank")
    heavy_requests = random.Random(0).sample(HEAVY_REQUESTS, len(HEAVY_REQUESTS))
    share = ORDINARY_REQUESTS / len(heavy_requests)
    with (
        watching_memory(pods) as peaks,
        stalled_uploads(deployment, 500),
        ThreadPoolExecutor(4) as clients,
        ThreadPoolExecutor(len(heavy_requests)) as heavy_clients,
    ):
        heavy_results = []
        for turn, send in enumerate(heavy_requests):  # each goes on beside later ones for as long as it takes
            heavy_results.append(heavy_clients.submit(send, deployment))
            list(clients.map(ordinary, range(round(turn * share), round((turn + 1) * share))))
        for result in heavy_results:
            result.result()
    print({name: f"{peak / BUDGET:.0%}" for name, peak in peaks.items()})
    assert max(peaks.values()) < BUDGET
    assert all(process.status() != psutil.STATUS_ZOMBIE for process in (*pods.values(), *ranks))
    assert deployment.gateway_metric("retries_total") == 0
    eventually(deployment.idle)

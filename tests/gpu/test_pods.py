"""Every family through a real `quartet serve` on the CUDA path, with visual, prefill and decode in separate pods."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.chat import check, question
from tests.support.deployment import serve
from tests.support.zoo import ZOO

DECODE_LAYOUTS = {"one rank": {"replicas": 1}, "tensor": {"tensorParallel": 2}, "data": {"dataParallel": 2}}
# `make gpu-bundle` leaves these modules out when they do not fit.
OPTIONAL_MODULES = {
    "qwen2.5-omni": ["av"],
    "qwen2-audio": ["av"],
    "voxtral": ["av", "mistral_common", "soundfile"],
}


def missing_modules(family):
    return [module for module in OPTIONAL_MODULES.get(family, []) if not find_spec(module)]


def skipped_if_incomplete(family):
    missing = missing_modules(family)
    reason = f"{family} needs what is not installed: {', '.join(missing)}"
    return pytest.param(family, marks=pytest.mark.skipif(bool(missing), reason=reason))


@pytest.fixture(scope="module", params=DECODE_LAYOUTS)
def served(request, tmp_path_factory, device, zoo):
    """Serves all of the families at once for each layout, and gives the deployment and its log file."""
    decode = DECODE_LAYOUTS[request.param]
    # With no prefix cache on the device, a hit has to come back from the host's memory.
    kv_cache = {"size": "8Mi", "prefixSize": 0, "hostSize": "8Mi"}
    spec = {
        "device": device.type,
        "models": [zoo.model(family, kvCache=kv_cache) for family in ZOO if not missing_modules(family)],
        "visual": {"replicas": 1},
        "prefill": {"replicas": 1},
        "decode": decode,
    }
    for role in ("prefill", "decode"):  # every model's warm-up then records few graphs
        spec[role] = spec[role] | {"maxBatchSize": 4}
    folder = tmp_path_factory.mktemp("pods")
    with serve(folder, spec) as deployment:
        yield deployment, folder / "serve.log"


@pytest.fixture
def deployment(served):
    """Gives the deployment, and prints what it logs during the test, so that a failure comes with its own lines."""
    deployment, log = served
    with log.open() as lines:
        lines.read()
        yield deployment
        print(lines.read())


@pytest.mark.parametrize("family", [skipped_if_incomplete(family) for family in ZOO])
def test_a_family_passes_through_separate_pods(deployment, zoo, family):
    reference = zoo[family]
    check(deployment, family, reference, question(reference))
    repeated = check(deployment, family, reference, question(reference))
    assert repeated.usage.prompt_tokens_details.cached_tokens >= 256


def test_decode_had_its_graphs_before_it_was_ready_on_each_of_its_gpus(gpu, deployment, zoo):
    with deployment.growth("decode", "graph_steps", "eager_steps", "steps", model="llama", part="decoder") as grown:
        check(deployment, "llama", zoo["llama"], ["Why is this?"])
    graph_steps, eager_steps, steps = grown
    assert graph_steps >= steps > 0
    assert eager_steps == 0


def test_each_pod_has_gpus_of_its_own_while_there_are_enough(gpu, deployment):
    reports = [pod["report"] for pod in deployment.status()["pods"]]
    gpus = [device["device"] for report in reports for device in report["devices"][1:]]
    assert len(set(gpus)) == min(len(gpus), torch.cuda.device_count())

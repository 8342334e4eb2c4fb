"""The operator's process. kopf watches; every event wakes the pass over the resource that it concerns."""

import argparse
import asyncio
import logging
from typing import Any

import aiohttp
import kopf
from kubernetes.aio import client, config

from quartet_operator.kube.api import API_VERSIONS, Api, plural
from quartet_operator.kube.children import LISTED_KINDS
from quartet_operator.kube.names import DEPLOYMENT_LABEL, MANAGED_BY_LABEL, MANAGER
from quartet_operator.kube.pods import Images
from quartet_operator.kube.policies import Network
from quartet_operator.kube.queue import KeyedQueue
from quartet_operator.kube.reconciler import Reconciler
from quartet_operator.spec.resource import KIND

HEALTH_PORT = 8080
STUCK_SECONDS = 300

Queue = KeyedQueue[tuple[str, str]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m quartet_operator.kube")
    parser.add_argument("--cpu-image", default=Images.cpu)
    parser.add_argument("--cuda-image", default=Images.cuda)
    parser.add_argument("--pull-policy", default=Images.pull_policy)
    parser.add_argument("--pull-secret", action="append", default=[])
    parser.add_argument("--watch-namespace", help="default: all")
    parser.add_argument("--own-namespace", help="with this, workers get a NetworkPolicy that lets the operator in")
    parser.add_argument("--scraper-namespace", action="append", default=[], help="that policy lets these in too")
    given = parser.parse_args()
    kopf.configure(quiet=True, log_format=kopf.LogFormat.JSON)
    logging.getLogger("quartet_operator").setLevel(logging.INFO)
    images = Images(given.cpu_image, given.cuda_image, given.pull_policy, tuple(given.pull_secret))
    network = Network(given.own_namespace, tuple(given.scraper_namespace)) if given.own_namespace else None
    asyncio.run(_operate(images, network, given.watch_namespace))


async def _operate(images: Images, network: Network | None, namespace: str | None) -> None:
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    async with (
        client.ApiClient(configuration) as api_client,
        aiohttp.ClientSession() as http,
        asyncio.TaskGroup() as tasks,
    ):
        api = Api(api_client)
        await api.find(KIND, namespace, {})  # without the CRD, kopf would idle; this fails, and the pod restarts
        queue: Queue = KeyedQueue(tasks, lambda key: Reconciler(api, http, images, network, *key))
        try:
            await kopf.operator(
                registry=_handlers(queue),
                settings=_settings(),
                standalone=True,
                clusterwide=namespace is None,
                namespaces=[namespace] if namespace else [],
                liveness_endpoint=f"http://0.0.0.0:{HEALTH_PORT}/healthz",
            )
        finally:
            queue.close()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need to watch CRDs and namespaces
    settings.posting.enabled = False  # it would turn log lines into Events
    settings.networking.connect_timeout = 10
    for kind in (*LISTED_KINDS, "Pod"):
        settings.watching.label_selectors[_resource(kind)] = f"{MANAGED_BY_LABEL}={MANAGER},{DEPLOYMENT_LABEL}"
    return settings


def _handlers(queue: Queue) -> kopf.OperatorRegistry:
    """Only `on.event`: kopf's other handlers write annotations, or add a finalizer that outlives the operator."""
    registry = kopf.OperatorRegistry()

    async def login(settings: kopf.OperatorSettings, logger: kopf.Logger, **_: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(settings=settings, logger=logger)

    async def resource_changed(body: kopf.Body, **_: Any) -> None:
        queue.wake((body["metadata"]["namespace"], body["metadata"]["name"]))

    async def child_changed(body: kopf.Body, **_: Any) -> None:
        if name := body.metadata.labels.get(DEPLOYMENT_LABEL):
            queue.wake((body["metadata"]["namespace"], name))

    async def oldest_pass_seconds(**_: Any) -> float:
        if (age := queue.oldest_pass_age()) > STUCK_SECONDS:
            raise kopf.PermanentError(f"A resource has had no pass for {age:.0f} s.")
        return round(age, 1)

    kopf.on.login(registry=registry)(login)
    kopf.on.probe(registry=registry, id="oldestPassSeconds")(oldest_pass_seconds)
    kopf.on.event(*_resource(KIND), registry=registry)(resource_changed)
    for kind in (*LISTED_KINDS, "Pod"):
        kopf.on.event(*_resource(kind), registry=registry, id=f"{kind}Changed")(child_changed)
    return registry


def _resource(kind: str) -> tuple[str, str, str]:
    group, _, version = API_VERSIONS[kind].rpartition("/")
    return group, version, plural(kind)


if __name__ == "__main__":
    main()

"""The operator's process. kopf runs the watches, and each event wakes the reconciler of the resource it concerns."""

import argparse
import asyncio
import logging
from typing import Any

import aiohttp
import kopf
from kubernetes.aio import client, config

from quartet_operator.kube.api import API_VERSIONS, KubeApi, plural
from quartet_operator.kube.children import LISTED_KINDS
from quartet_operator.kube.liveness import serving_liveness
from quartet_operator.kube.names import DEPLOYMENT_LABEL, MANAGED_BY_LABEL, MANAGER
from quartet_operator.kube.pods import Images, PodRules
from quartet_operator.kube.policies import NetworkPeers
from quartet_operator.kube.queue import KeyedQueue
from quartet_operator.kube.reconciler import Reconciler
from quartet_operator.spec.resource import KIND

_WATCHED_CHILD_KINDS = (*LISTED_KINDS, "Pod")

ResourceQueue = KeyedQueue[tuple[str, str]]
"""A queue whose keys are the namespace and the name of a ModelDeployment."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m quartet_operator.kube")
    parser.add_argument("--cpu-image", default=Images.cpu)
    parser.add_argument("--cuda-image", default=Images.cuda)
    parser.add_argument("--pull-policy", default=Images.pull_policy)
    parser.add_argument("--pull-secret", action="append", default=[])
    parser.add_argument("--watch-namespace", help="default: all")
    parser.add_argument("--own-namespace", help="with this, workers get a NetworkPolicy that lets the operator in")
    parser.add_argument("--scraper-namespace", action="append", default=[], help="that policy lets these in too")
    parser.add_argument("--istio-ambient", action="store_true", help="and the tunnel and the probes of that mesh")
    parser.add_argument("--no-fs-group", action="store_true", help="leave the group of a pod's volumes to the cluster")
    arguments = parser.parse_args()
    kopf.configure(quiet=True, log_format=kopf.LogFormat.JSON)
    logging.getLogger("quartet_operator").setLevel(logging.INFO)
    images = Images(arguments.cpu_image, arguments.cuda_image, arguments.pull_policy, tuple(arguments.pull_secret))
    network_peers = None
    if arguments.own_namespace:
        scrapers = tuple(arguments.scraper_namespace)
        network_peers = NetworkPeers(arguments.own_namespace, scrapers, arguments.istio_ambient)
    pod_rules = PodRules(sets_fs_group=not arguments.no_fs_group)
    asyncio.run(_operate(images, network_peers, pod_rules, arguments.watch_namespace))


async def _operate(
    images: Images, network_peers: NetworkPeers | None, pod_rules: PodRules, namespace: str | None
) -> None:
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    async with (
        client.ApiClient(configuration) as api_client,
        aiohttp.ClientSession() as http,
        asyncio.TaskGroup() as tasks,
    ):
        api = KubeApi(api_client)
        # Without the CRD, kopf would idle for ever. This call fails instead, and the pod is restarted.
        await api.list_objects(KIND, namespace, {})
        queue: ResourceQueue = KeyedQueue(
            tasks, lambda key: Reconciler(api, http, images, network_peers, *key, pod_rules)
        )
        try:
            async with serving_liveness(queue.oldest_pass_age):
                await kopf.operator(
                    registry=_handlers(queue),
                    settings=_kopf_settings(),
                    standalone=True,
                    clusterwide=namespace is None,
                    namespaces=[namespace] if namespace else [],
                )
        finally:
            queue.close()


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need to watch CRDs and namespaces
    settings.posting.enabled = False  # it would turn log lines into Events
    settings.networking.connect_timeout = 10
    for kind in _WATCHED_CHILD_KINDS:
        settings.watching.label_selectors[_group_version_plural(kind)] = (
            f"{MANAGED_BY_LABEL}={MANAGER},{DEPLOYMENT_LABEL}"
        )
    return settings


def _handlers(queue: ResourceQueue) -> kopf.OperatorRegistry:
    """Registers the handlers that wake the queue.

    Changes are handled only by `on.event`. kopf's other handlers write annotations, or add a finalizer that would
    outlive the operator.
    """
    registry = kopf.OperatorRegistry()

    async def login(settings: kopf.OperatorSettings, logger: kopf.Logger, **_: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(settings=settings, logger=logger)

    async def resource_changed(body: kopf.Body, **_: Any) -> None:
        queue.wake((body["metadata"]["namespace"], body["metadata"]["name"]))

    async def child_changed(body: kopf.Body, **_: Any) -> None:
        name = body.metadata.labels.get(DEPLOYMENT_LABEL)
        if name:
            queue.wake((body["metadata"]["namespace"], name))

    kopf.on.login(registry=registry)(login)
    kopf.on.event(*_group_version_plural(KIND), registry=registry)(resource_changed)
    for kind in _WATCHED_CHILD_KINDS:
        kopf.on.event(*_group_version_plural(kind), registry=registry, id=f"{kind}Changed")(child_changed)
    return registry


def _group_version_plural(kind: str) -> tuple[str, str, str]:
    group, _, version = API_VERSIONS[kind].rpartition("/")
    return group, version, plural(kind)

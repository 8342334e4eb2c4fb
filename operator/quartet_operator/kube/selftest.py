"""`helm test`: checks that a resource with no workers becomes Ready and its gateway answers. It downloads nothing."""

import argparse
import asyncio
import contextlib

import aiohttp
from kubernetes.aio import client, config

from quartet_operator.kube.api import KubeApi
from quartet_operator.spec.resource import API_VERSION, KIND
from quartet_operator.spec.status import Status

TIMEOUT_SECONDS = 240
SPEC = {
    "device": "cpu",
    "models": [{"name": "none", "uri": "hf://quartet/never-fetched"}],
    "decode": {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}},
}


async def check(namespace: str, name: str) -> None:
    """Creates a ModelDeployment, waits until it answers, and deletes it. Exits with a message if it never does."""
    configuration = client.Configuration()
    config.load_incluster_config(configuration)
    async with client.ApiClient(configuration) as api_client, aiohttp.ClientSession() as http:
        api = KubeApi(api_client)
        metadata = {"name": name, "namespace": namespace}
        resource = await api.apply({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": SPEC})
        status = Status()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while not (status.holds("Ready") and await _answers(http, f"{status.url}/models/none")):
                    await asyncio.sleep(1)
                    latest = await api.get(KIND, namespace, name) or {}
                    status = Status.model_validate(latest.get("status", {}))
        except TimeoutError:
            ready = status.condition("Ready")
            hint = ready.message if ready else "Is the operator up?"
            raise SystemExit(f"No answer within {TIMEOUT_SECONDS} s. {hint}") from None
        finally:
            await api.delete(resource)
    print("The operator made a gateway, and it answered.")


async def _answers(http: aiohttp.ClientSession, url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with http.get(url, timeout=aiohttp.ClientTimeout(total=3)) as response:
            return response.ok
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespace")
    parser.add_argument("name")
    arguments = parser.parse_args()
    asyncio.run(check(arguments.namespace, arguments.name))

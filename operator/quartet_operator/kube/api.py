"""The few calls that the operator makes to the API server, on plain dictionaries."""

import json
from typing import Any

from kubernetes.aio.client import ApiClient

from quartet_operator.kube.names import MANAGER, Object
from quartet_operator.spec.resource import API_VERSION, KIND

TIMEOUT_SECONDS = 20
_APPLY = "application/apply-patch+yaml"

API_VERSIONS = {
    KIND: API_VERSION,
    "ConfigMap": "v1",
    "Deployment": "apps/v1",
    "Event": "v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "Pod": "v1",
    "PodDisruptionBudget": "policy/v1",
    "Secret": "v1",
    "Service": "v1",
}


def plural(kind: str) -> str:
    return "networkpolicies" if kind == "NetworkPolicy" else f"{kind.lower()}s"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The object itself is at fault. An apply with an unknown or mistyped field is answered with a 500."""
        return self.status in (400, 403, 422) or "failed to create typed patch object" in str(self)


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def find(self, kind: str, namespace: str | None, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{label}={value}" for label, value in labels.items())
        found = await self._call("GET", _path(kind, namespace), query={"labelSelector": selector})
        return [item | {"kind": kind} for item in found["items"]]

    async def apply(self, body: Object, *, subresource: str = "", dry_run: bool = False) -> Object:
        """Server-side, taking back any of our fields that someone else has set."""
        query = {"fieldManager": MANAGER, "force": "true", "fieldValidation": "Strict"}
        path = _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"], subresource)
        return await self._call("PATCH", path, body, query | ({"dryRun": "All"} if dry_run else {}), _APPLY)

    async def share_replicas(self, deployment: Object) -> None:
        """Gives the count a second owner, so that it stays when we stop applying it. Else it would be reset to 1."""
        metadata = {key: deployment["metadata"][key] for key in ("name", "namespace", "uid")}
        body: Object = {"apiVersion": API_VERSIONS["Deployment"], "kind": "Deployment", "metadata": metadata}
        body["spec"] = {"replicas": deployment["spec"]["replicas"]}
        path = _path("Deployment", metadata["namespace"], metadata["name"])
        try:
            await self._call("PATCH", path, body, {"fieldManager": f"{MANAGER}-handover"}, _APPLY)
        except ApiError as error:
            if error.status != 409:  # another scaler has changed it since, and so owns it
                raise

    async def annotate(self, body: Object, annotations: dict[str, str]) -> None:
        path = _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
        await self._call(
            "PATCH", path, {"metadata": {"annotations": annotations}}, None, "application/merge-patch+json"
        )

    async def create(self, body: Object) -> None:
        await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), body)

    async def delete(self, body: Object) -> None:
        metadata = body["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "propagationPolicy": "Background"}
        await self._call("DELETE", _path(body["kind"], metadata["namespace"], metadata["name"]), options)

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        content = await response.read()
        if response.status >= 400:
            raise ApiError(response.status, _message(content))
        answer: Object = json.loads(content)
        return answer


def _path(kind: str, namespace: str | None, *rest: str) -> str:
    version = API_VERSIONS[kind]
    parts = ("apis" if "/" in version else "api", version, namespace and f"namespaces/{namespace}", plural(kind), *rest)
    return "".join(f"/{part}" for part in parts if part)


def _message(content: bytes) -> Any:
    try:
        return json.loads(content)["message"]
    except (ValueError, KeyError, TypeError):  # from a proxy on the way
        return content.decode(errors="replace")

"""The few calls that the operator makes to the API server, on plain dictionaries."""

import json
from typing import Any

from kubernetes.aio.client import ApiClient

from quartet_operator.kube.names import MANAGER, KubeObject
from quartet_operator.spec.resource import API_VERSION, KIND

TIMEOUT_SECONDS = 20
_APPLY_PATCH = "application/apply-patch+yaml"
_MERGE_PATCH = "application/merge-patch+json"

API_VERSIONS = {
    KIND: API_VERSION,
    "ConfigMap": "v1",
    "Deployment": "apps/v1",
    "Event": "v1",
    "LimitRange": "v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "Pod": "v1",
    "PodDisruptionBudget": "policy/v1",
    "ResourceQuota": "v1",
    "Secret": "v1",
    "Service": "v1",
    "StatefulSet": "apps/v1",
}


def plural(kind: str) -> str:
    """The name that a kind has in the API's paths."""
    return "networkpolicies" if kind == "NetworkPolicy" else f"{kind.lower()}s"


class ApiError(Exception):
    """The API server answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the object itself is at fault. An apply with an unknown or mistyped field is answered with a 500."""
        return self.status in (400, 403, 422) or "failed to create typed patch object" in str(self)


class KubeApi:
    """A client for the kinds in `API_VERSIONS`. Its calls raise ApiError when the API server refuses them."""

    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def get(self, kind: str, namespace: str, name: str) -> KubeObject | None:
        """Reads one object. Returns None if there is none of this name."""
        try:
            return await self._call("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list_objects(
        self, kind: str, namespace: str | None, labels: dict[str, str], fields: dict[str, str] | None = None
    ) -> list[KubeObject]:
        """Lists the objects that have these labels and fields, in one namespace or, with None, in all."""
        query = {"labelSelector": _selector(labels)}
        if fields:
            query["fieldSelector"] = _selector(fields)
        listing = await self._call("GET", _path(kind, namespace), query=query)
        return [item | {"kind": kind} for item in listing["items"]]  # the items of a list come without their kind

    async def apply(self, body: KubeObject, *, subresource: str = "", dry_run: bool = False) -> KubeObject:
        """Applies an object server-side, taking back any of the operator's fields that someone else has set."""
        query = {"fieldManager": MANAGER, "force": "true", "fieldValidation": "Strict"}
        if dry_run:
            query["dryRun"] = "All"
        return await self._call("PATCH", _path_of(body, subresource), body, query, _APPLY_PATCH)

    async def hand_over_replicas(self, deployment: KubeObject) -> None:
        """Gives a Deployment's replica count a second field manager, before the operator stops applying it.

        A field that its only manager stops applying is reset, and the Deployment would go back to one pod.
        """
        metadata = {key: deployment["metadata"][key] for key in ("name", "namespace", "uid")}
        body: KubeObject = {"apiVersion": API_VERSIONS["Deployment"], "kind": "Deployment", "metadata": metadata}
        body["spec"] = {"replicas": deployment["spec"]["replicas"]}
        try:
            await self._call("PATCH", _path_of(body), body, {"fieldManager": f"{MANAGER}-handover"}, _APPLY_PATCH)
        except ApiError as error:
            if error.status != 409:  # another scaler has changed it since, and so owns it
                raise

    async def annotate(self, body: KubeObject, annotations: dict[str, str]) -> None:
        patch = {"metadata": {"annotations": annotations}}
        await self._call("PATCH", _path_of(body), patch, content_type=_MERGE_PATCH)

    async def create(self, body: KubeObject) -> None:
        await self._call("POST", _path(body["kind"], body["metadata"]["namespace"]), body)

    async def delete(self, body: KubeObject) -> None:
        """Deletes this very object, and not a newer one of the same name."""
        options = {"preconditions": {"uid": body["metadata"]["uid"]}, "propagationPolicy": "Background"}
        await self._call("DELETE", _path_of(body), options)

    async def _call(
        self,
        method: str,
        path: str,
        body: KubeObject | None = None,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> KubeObject:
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
            raise ApiError(response.status, _error_message(content))
        answer: KubeObject = json.loads(content)
        return answer


def _path(kind: str, namespace: str | None, *rest: str) -> str:
    api_version = API_VERSIONS[kind]
    root = "apis" if "/" in api_version else "api"  # the core group has a root of its own
    scope = f"namespaces/{namespace}" if namespace else ""
    return "".join(f"/{part}" for part in (root, api_version, scope, plural(kind), *rest) if part)


def _path_of(body: KubeObject, subresource: str = "") -> str:
    return _path(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"], subresource)


def _selector(values: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def _error_message(content: bytes) -> Any:
    try:
        return json.loads(content)["message"]
    except (ValueError, KeyError, TypeError):  # the answer came from a proxy on the way
        return content.decode(errors="replace")

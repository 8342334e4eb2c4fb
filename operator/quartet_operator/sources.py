"""From a model's `uri` to the source that workers download it from, and the variables by which they reach that."""

import re

from quartet_operator.spec.resource import HubSpec, Spec
from quartet_server.contract.settings import PLAIN_REGISTRIES_VARIABLE, TAG_PREFIX, HubSource, StoreSource

_OCI_PARTS = re.compile(r"(?P<repo>oci://[^/]+/[^:@]+)(:(?P<tag>[^/@]+))?(@sha256:(?P<digest>\w+))?/?(?P<path>.*)")


def remote_source(uri: str) -> HubSource | StoreSource | None:
    """Parses a URI that the spec has accepted. Returns None for one that needs no download."""
    location, _, revision = uri.partition("@")
    location = location.rstrip("/")
    if uri.startswith("hf://"):
        parts = location.removeprefix("hf://").split("/")
        return HubSource(repo="/".join(parts[:2]), revision=revision or None, path="/".join(parts[2:]))
    if uri.startswith("s3://"):
        folder, _, name = location.rpartition("/")
        if not name.endswith((".gguf", ".onnx")) or folder == "s3:/":
            folder, name = location, ""
        return StoreSource(uri=uri, repo=folder, revision=TAG_PREFIX + revision if revision else None, path=name)
    oci = _OCI_PARTS.fullmatch(uri)
    if oci:
        revision = oci["digest"] or TAG_PREFIX + (oci["tag"] or "latest")
        return StoreSource(uri=uri, repo=oci["repo"], revision=revision, path=oci["path"])
    return None


def origins_of(spec: Spec) -> set[str]:
    """The origins, each a repository and a revision, that the spec's models and adapters are downloaded from."""
    sources = [remote_source(uri) for model in spec.models for uri in model.uris.values()]
    return {source.origin for source in sources if source}


def download_variables(spec: Spec) -> dict[str, str]:
    """The environment variables that tell a worker where its sources are."""
    storage = spec.storage
    of_stores = {
        "AWS_ENDPOINT_URL": storage.s3.endpoint,
        "AWS_REGION": storage.s3.region,
        PLAIN_REGISTRIES_VARIABLE: " ".join(storage.oci.plain_http),
    }
    return _hub_variables(spec.hub) | {name: value for name, value in of_stores.items() if value}


def _hub_variables(hub: HubSpec) -> dict[str, str]:
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if hub.offline:
        variables["HF_HUB_OFFLINE"] = "1"
    if hub.endpoint:
        variables["HF_ENDPOINT"] = hub.endpoint
    return variables

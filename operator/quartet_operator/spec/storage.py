"""The fields of `spec.storage`."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated

from pydantic import Field

from quartet_operator.spec.base import ObjectName, SchemaObject, Url
from quartet_operator.spec.rules import Rule, matching

REGISTRY_PATTERN = "[-a-z0-9.]+(:[0-9]{1,5})?"


class S3Spec(SchemaObject):
    """The object store that `s3://` models are in."""

    endpoint: (
        Annotated[Url, Rule("must hold no password", "!self.contains('@')", lambda url: "@" not in url)] | None
    ) = None
    """Gives the URL of a store other than Amazon's, such as `http://minio.storage:9000`."""
    region: Annotated[str, Field(max_length=64), matching("[-a-zA-Z0-9_]+", "must be a region's name")] | None = None
    """Names the buckets' region. The default is `us-east-1`."""
    secret: ObjectName | None = None
    """Names a Secret with `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`. By default the
    pod's own identity is used if it has one, and requests are otherwise anonymous."""


class OciSpec(SchemaObject):
    """The way that workers reach the registries that `oci://` models are in."""

    pull_secret: ObjectName | None = None
    """Names a Secret of the type `kubernetes.io/dockerconfigjson`, as for pulling images."""
    plain_http: Annotated[
        list[Annotated[str, Field(max_length=260), matching(REGISTRY_PATTERN, "must be host or host:port")]],
        Field(max_length=16),
    ] = []
    """Lists the registries that have no TLS, each as it stands in a model's `uri`."""


class StorageSpec(SchemaObject):
    """The stores, other than the hub, that workers download models from."""

    s3: S3Spec = S3Spec()
    """Configures `s3://` models."""
    oci: OciSpec = OciSpec()
    """Configures `oci://` models."""

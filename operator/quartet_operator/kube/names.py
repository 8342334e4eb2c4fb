"""The names and labels of a resource's children."""

from dataclasses import dataclass
from typing import Any

from quartet_operator.spec.resource import API_VERSION, GROUP, KIND
from quartet_server.contract.roles import Role

Object = dict[str, Any]

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGER = "quartet-operator"
DEPLOYMENT_LABEL = f"{GROUP}/deployment"
ROLE_LABEL = f"{GROUP}/role"
CHECKSUM_ANNOTATION = f"{GROUP}/settings-checksum"
VERSION_ANNOTATION = f"{GROUP}/template-version"


@dataclass(frozen=True)
class Owner:
    """No two resources can get the same name for children of one kind: see `NAME_RULES`."""

    name: str
    namespace: str
    uid: str | None = None

    @property
    def secret(self) -> str:
        return f"{self.name}-worker-token"

    def group(self, role: str) -> str:
        """The name of a role's Deployment and ConfigMap, or the gateway's."""
        return f"{self.name}-{role}"

    def headless_service(self, role: Role) -> str:
        return f"{self.name}-{role}-pods"

    def selector(self, role: str) -> dict[str, str]:
        """A Deployment's selector can never change, so this holds no more than it must."""
        return {DEPLOYMENT_LABEL: self.name, ROLE_LABEL: str(role)}

    @property
    def mark(self) -> dict[str, str]:
        """The labels by which the operator finds every child and pod."""
        return {MANAGED_BY_LABEL: MANAGER, DEPLOYMENT_LABEL: self.name}

    def controls(self, child: Object) -> bool:
        return any(it["uid"] == self.uid for it in child["metadata"].get("ownerReferences", []))

    def owns(self, child: Object) -> bool:
        """Also what we made for an earlier resource of this name, and what a backup restored. Labels are not enough."""
        metadata = child["metadata"]
        if owners := metadata.get("ownerReferences"):
            return any((it["kind"], it["name"]) == (KIND, self.name) for it in owners)
        ours = any(it["manager"] == MANAGER for it in metadata.get("managedFields", []))
        return ours and self.mark.items() <= metadata.get("labels", {}).items()

    def labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "quartet", "app.kubernetes.io/instance": self.name} | self.mark
        return labels if role is None else labels | {"app.kubernetes.io/component": str(role)} | self.selector(role)

    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def metadata(self, name: str, role: str | None = None) -> Object:
        metadata: Object = {"name": name, "namespace": self.namespace, "labels": self.labels(role)}
        if self.uid:
            # The garbage collector removes the children, so deletion needs no finalizer and no operator.
            metadata["ownerReferences"] = [self.reference() | {"controller": True, "blockOwnerDeletion": True}]
        return metadata

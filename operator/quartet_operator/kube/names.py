"""The names, labels and owner references of a resource's children, which are the objects that the operator makes."""

from dataclasses import dataclass
from typing import Any

from quartet_operator.spec.resource import API_VERSION, GROUP, KIND
from quartet_server.contract.roles import Role

KubeObject = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""

MANAGER = "quartet-operator"
"""The operator's name, as a field manager and in the managed-by label."""
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
DEPLOYMENT_LABEL = f"{GROUP}/deployment"
ROLE_LABEL = f"{GROUP}/role"
CHECKSUM_ANNOTATION = f"{GROUP}/settings-checksum"
"""On a pod, the hash of the settings that it reads only at its start."""
VERSION_ANNOTATION = f"{GROUP}/template-version"
"""On a pod, the hash of its template. A rollout tells new pods from old ones by it."""
NODES_ANNOTATION = f"{GROUP}/nodes"
"""On a StatefulSet, how many of its pods form a group."""
POD_INDEX_LABEL = "apps.kubernetes.io/pod-index"
REVISION_LABEL = "controller-revision-hash"
"""Kubernetes puts these two on the pods of a StatefulSet."""


def role_of(child: KubeObject) -> str:
    """The role that a child or a pod belongs to, or `gateway`."""
    return str(child["metadata"]["labels"].get(ROLE_LABEL))


@dataclass(frozen=True)
class Owner:
    """The identity of one ModelDeployment, from which the names and labels of its children follow.

    Two resources never get the same name for children of one kind. The spec's `NAME_RULES` see to that.
    """

    name: str
    namespace: str
    uid: str | None = None

    @property
    def secret_name(self) -> str:
        return f"{self.name}-worker-token"

    def workload_name(self, role: str) -> str:
        """The name of the workload, the ConfigMap and the PodDisruptionBudget of a role or of the gateway."""
        return f"{self.name}-{role}"

    def headless_service_name(self, role: Role) -> str:
        return f"{self.name}-{role}-pods"

    def selector(self, role: str) -> dict[str, str]:
        """The labels that select a role's pods. They are as few as can be, since a selector can never change."""
        return {DEPLOYMENT_LABEL: self.name, ROLE_LABEL: str(role)}

    @property
    def managed_labels(self) -> dict[str, str]:
        """The labels by which the operator finds every child and pod of this resource."""
        return {MANAGED_BY_LABEL: MANAGER, DEPLOYMENT_LABEL: self.name}

    def controls(self, child: KubeObject) -> bool:
        """Whether the child has an owner reference to this very resource. Only such a child may be deleted."""
        return any(reference["uid"] == self.uid for reference in child["metadata"].get("ownerReferences", []))

    def owns(self, child: KubeObject) -> bool:
        """Whether the operator may overwrite the child.

        That includes what it made for an earlier resource of this name, and what a backup restored without its owner
        reference. The labels alone are not enough, since anyone can copy them.
        """
        metadata = child["metadata"]
        references = metadata.get("ownerReferences")
        if references:
            return any(reference["kind"] == KIND and reference["name"] == self.name for reference in references)
        applied_by_operator = any(entry["manager"] == MANAGER for entry in metadata.get("managedFields", []))
        return applied_by_operator and self.managed_labels.items() <= metadata.get("labels", {}).items()

    def labels(self, role: str | None = None) -> dict[str, str]:
        """All the labels of a child or a pod. `role` is None for a child that belongs to no one role."""
        labels = {"app.kubernetes.io/name": "quartet", "app.kubernetes.io/instance": self.name} | self.managed_labels
        if role is not None:
            labels |= {"app.kubernetes.io/component": str(role)} | self.selector(role)
        return labels

    def reference(self) -> KubeObject:
        """A reference to the resource, for an owner reference or an Event."""
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def metadata(self, name: str, role: str | None = None) -> KubeObject:
        """The metadata of the child with this name."""
        metadata: KubeObject = {"name": name, "namespace": self.namespace, "labels": self.labels(role)}
        if self.uid:
            # The garbage collector removes the children, so deletion needs no finalizer and no operator.
            metadata["ownerReferences"] = [self.reference() | {"controller": True, "blockOwnerDeletion": True}]
        return metadata

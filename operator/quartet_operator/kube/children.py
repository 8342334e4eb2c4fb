"""Brings a resource's children to their desired state: it applies those that differ, and deletes those left over."""

import asyncio
import base64
import contextlib
import secrets
from dataclasses import dataclass

from pydantic import ValidationError

from quartet_operator.kube.api import ApiError, KubeApi
from quartet_operator.kube.diagnosis import PodFailure
from quartet_operator.kube.groups import pods_to_replace
from quartet_operator.kube.names import CHECKSUM_ANNOTATION, MANAGER, KubeObject, Owner, role_of
from quartet_operator.kube.objects import ROLLOUT_STATE_KEY
from quartet_operator.kube.pods import TOKEN_KEY
from quartet_operator.kube.rollout import RolloutState
from quartet_operator.notice import Notice
from quartet_operator.spec.resource import GROUP

SETTINGS_ANNOTATION = f"{GROUP}/settings-version"
LISTED_KINDS = ("ConfigMap", "Service", "Deployment", "StatefulSet", "PodDisruptionBudget", "NetworkPolicy")
"""The kinds of children that are listed and watched. The Secret is read by its name, so the operator needs no right to
list or watch Secrets."""


class NotAppliedError(Exception):
    """A child could not be applied, for a reason that the user should hear of."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.failure = PodFailure(reason, message)


@dataclass(frozen=True)
class _LastApplied:
    """What was last sent for a child, and the `_edit_stamp` that the child had as a result."""

    desired: KubeObject
    edit_stamp: str


class Children:
    """The children of one resource, for as long as the resource keeps its uid. Each is known by its `Kind/name`.

    The token and the rollout state are read from the Secret once, and kept here from then on. So a Secret that is
    deleted or edited comes back as the running pods know it.
    """

    def __init__(self, api: KubeApi, owner: Owner) -> None:
        self.owner = owner
        self.token = ""
        self.rollout_state: RolloutState | None = None
        self._api = api
        self._live: dict[str, KubeObject] = {}
        self._last_applied: dict[str, _LastApplied] = {}

    @property
    def deployments(self) -> list[KubeObject]:
        """The workloads, of which that of a role with `nodes` is a StatefulSet."""
        return [*self._live_of_kind("Deployment"), *self._live_of_kind("StatefulSet")]

    async def read(self) -> None:
        """Reads the children from the API server. A resource that has no token yet is given one."""
        owner = self.owner
        secret = await self._api.get("Secret", owner.namespace, owner.secret_name)
        lists = await asyncio.gather(
            *(self._api.list_objects(kind, owner.namespace, owner.managed_labels) for kind in LISTED_KINDS)
        )
        self._live = {_key(child): child for children in lists for child in children if owner.owns(child)}
        if secret and owner.owns(secret):
            self._live[_key(secret)] = secret
            if not self.token:
                self.token = _secret_value(secret, TOKEN_KEY).decode("latin-1")
            if self.rollout_state is None:
                with contextlib.suppress(ValidationError):
                    self.rollout_state = RolloutState.model_validate_json(_secret_value(secret, ROLLOUT_STATE_KEY))
        if not self.token:
            self.token = secrets.token_urlsafe(32)

    def settings_in_use(self, pods: list[KubeObject]) -> dict[str, dict[str, str]]:
        """The settings files that a pod or a Deployment's template still mounts, by role and checksum."""
        readers = [*pods, *(deployment["spec"]["template"] for deployment in self.deployments)]
        checksums = {reader["metadata"].get("annotations", {}).get(CHECKSUM_ANNOTATION) for reader in readers}
        in_use = {}
        for config_map in self._live_of_kind("ConfigMap"):
            files = config_map.get("data", {})
            in_use[role_of(config_map)] = {checksum: text for checksum, text in files.items() if checksum in checksums}
        return in_use

    async def converge(self, objects: list[KubeObject], was_suspended: bool) -> list[Notice]:
        """Makes these objects the resource's only children, and returns notices of what changed.

        Raises NotAppliedError if one of them is refused, or has a name that something else holds.
        """
        desired = {_key(child): child for child in objects}
        outdated = {key: child for key, child in desired.items() if not self._is_up_to_date(key, child)}
        # All are checked before any is written, so a bad spec leaves the last good one whole.
        for key, child in outdated.items():
            await self._check(key, child)

        changes: dict[str, list[str]] = {"Created": [], "Updated": [], "Deleted": []}
        for key, child in outdated.items():
            before = self._live.get(key)
            # The role has just been given to an external autoscaler, and keeps its count. But an HPA never leaves zero,
            # so after a suspension the count is left to fall back to its default of one.
            if before and _operator_owns_replicas(before) and "replicas" not in child["spec"] and not was_suspended:
                await self._api.hand_over_replicas(before)
            after = await self._apply(key, child)
            self._live[key] = after
            self._last_applied[key] = _LastApplied(child, _edit_stamp(after))
            if before is None:
                changes["Created"].append(key)
            # The Secret changes with each step of a rollout, which is not worth an Event.
            elif _revision(before) != _revision(after) and child["kind"] != "Secret":
                changes["Updated"].append(key)
                if child["kind"] == "ConfigMap":
                    await self._refresh_mounted_settings(after)

        for key in sorted(self._live.keys() - desired.keys()):
            self._last_applied.pop(key, None)
            leftover = self._live.pop(key)
            if self.owner.controls(leftover):
                await self._api.delete(leftover)
                changes["Deleted"].append(key)
        return [Notice(verb, f"{verb} {', '.join(keys)}.") for verb, keys in changes.items() if keys]

    async def replace_outdated_groups(self, pods: list[KubeObject]) -> None:
        """Deletes the pods whose turn has come. Their StatefulSet makes them anew, from its present template."""
        for stateful_set in self._live_of_kind("StatefulSet"):
            for pod in pods_to_replace(stateful_set, pods):
                try:
                    await self._api.delete(pod)
                except ApiError as error:
                    if error.status not in (404, 409):  # it has gone, or been replaced, since it was listed
                        raise

    def _live_of_kind(self, kind: str) -> list[KubeObject]:
        return [child for child in self._live.values() if child["kind"] == kind]

    def _is_up_to_date(self, key: str, desired: KubeObject) -> bool:
        """Whether this very object was the last one applied, and nobody has edited or deleted the child since."""
        if key not in self._live:
            return False
        return self._last_applied.get(key) == _LastApplied(desired, _edit_stamp(self._live[key]))

    async def _refresh_mounted_settings(self, config_map: KubeObject) -> None:
        """Annotates the pods that mount a ConfigMap, so that they see its new content at once.

        The kubelet refreshes a pod's files when the pod changes, and otherwise only once a minute.
        """
        labels = self.owner.managed_labels | self.owner.selector(role_of(config_map))
        for pod in await self._api.list_objects("Pod", self.owner.namespace, labels):
            with contextlib.suppress(ApiError):  # the pod may be gone, and the kubelet's own turn comes anyway
                await self._api.annotate(pod, {SETTINGS_ANNOTATION: config_map["metadata"]["resourceVersion"]})

    async def _check(self, key: str, child: KubeObject) -> None:
        """Raises NotAppliedError if the child could not be applied. It changes nothing."""
        if key not in self._live:
            existing = await self._api.get(child["kind"], self.owner.namespace, child["metadata"]["name"])
            if existing and not self.owner.owns(existing):
                raise NotAppliedError("NameTaken", f"{key} belongs to something else. Remove it, or use another name.")
        accepted_before = key in self._last_applied and self._last_applied[key].desired == child
        # Only these kinds hold something that the user wrote and the CRD did not check.
        if child["kind"] in ("Deployment", "StatefulSet", "Service") and not accepted_before:
            await self._apply(key, child, dry_run=True)

    async def _apply(self, key: str, child: KubeObject, dry_run: bool = False) -> KubeObject:
        try:
            return await self._api.apply(child, dry_run=dry_run)
        except ApiError as error:
            if "failed calling webhook" in str(error):
                raise NotAppliedError("NotApplied", f"{key} could not be applied: {error}") from error
            if not error.is_refusal:
                raise
            # The message of a 500 opens with "failed to create typed patch object (...): ".
            detail = str(error).partition("): ")[2] if error.status == 500 else str(error)
            raise NotAppliedError("InvalidSpec", f"The API server refused {key}: {detail}") from error


def _key(child: KubeObject) -> str:
    return f"{child['kind']}/{child['metadata']['name']}"


def _secret_value(secret: KubeObject, key: str) -> bytes:
    return base64.b64decode(secret.get("data", {}).get(key, ""))


def _operator_owns_replicas(child: KubeObject) -> bool:
    """Whether the operator is a field manager of the child's `spec.replicas`."""
    entries = [entry for entry in child["metadata"].get("managedFields", []) if entry["manager"] == MANAGER]
    return any("f:replicas" in entry.get("fieldsV1", {}).get("f:spec", {}) for entry in entries)


def _edit_stamp(child: KubeObject) -> str:
    """A value that changes when someone edits or recreates the child, and not when its controller writes its status."""
    metadata = child["metadata"]
    return repr((_revision(child), metadata.get("uid"), metadata.get("labels"), metadata.get("ownerReferences")))


def _revision(child: KubeObject) -> object:
    """The child's generation, or its resourceVersion if it has none. A resourceVersion also moves with the status."""
    return child["metadata"].get("generation") or child["metadata"]["resourceVersion"]

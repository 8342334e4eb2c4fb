"""Makes a resource's children what they should be: applies those that differ, then prunes."""

import asyncio
import base64
import contextlib
import secrets

from pydantic import ValidationError

from quartet_operator.kube.api import Api, ApiError
from quartet_operator.kube.names import CHECKSUM_ANNOTATION, MANAGER, Object, Owner
from quartet_operator.kube.objects import RECORD_KEY
from quartet_operator.kube.pods import TOKEN_KEY
from quartet_operator.kube.rollout import Record
from quartet_operator.kube.troubles import Trouble, role_of
from quartet_operator.notice import Notice
from quartet_operator.spec.resource import GROUP

SETTINGS_ANNOTATION = f"{GROUP}/settings-version"
LISTED_KINDS = ("ConfigMap", "Service", "Deployment", "PodDisruptionBudget", "NetworkPolicy")
"""The Secret is read by its name, so the operator needs no right to list or watch Secrets."""


class NotAppliedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.trouble = Trouble(reason, message)


class Children:
    """Of one resource, for as long as it keeps its uid."""

    def __init__(self, api: Api, owner: Owner) -> None:
        self.owner = owner
        self.token = ""
        self.record: Record | None = None
        self._api = api
        self._live: dict[str, Object] = {}
        self._applied: dict[str, tuple[Object, str]] = {}
        """What was last sent, and the version that it gave. While both stand, there is nothing to send."""

    @property
    def deployments(self) -> list[Object]:
        return [child for child in self._live.values() if child["kind"] == "Deployment"]

    async def read(self) -> None:
        owner = self.owner
        secret = await self._api.get("Secret", owner.namespace, owner.secret)
        lists = await asyncio.gather(*(self._api.find(kind, owner.namespace, owner.mark) for kind in LISTED_KINDS))
        self._live = {_key(child): child for found in lists for child in found if owner.owns(child)}
        if secret and owner.owns(secret):
            self._live[_key(secret)] = secret
            self.token = self.token or base64.b64decode(secret.get("data", {}).get(TOKEN_KEY, "")).decode("latin-1")
            with contextlib.suppress(ValidationError):
                self.record = self.record or Record.model_validate_json(
                    base64.b64decode(secret.get("data", {}).get(RECORD_KEY, ""))
                )
        # Once known it is kept, so a Secret that is deleted or edited comes back as the running pods have it.
        self.token = self.token or secrets.token_urlsafe(32)

    def settings_in_use(self, pods: list[Object]) -> dict[str, dict[str, str]]:
        """By role and key."""
        templates = [*pods, *(it["spec"]["template"] for it in self.deployments)]
        keys = {it["metadata"].get("annotations", {}).get(CHECKSUM_ANNOTATION) for it in templates}
        maps = (child for child in self._live.values() if child["kind"] == "ConfigMap")
        return {role_of(it): {key: text for key, text in it.get("data", {}).items() if key in keys} for it in maps}

    async def converge(self, objects: list[Object]) -> list[Notice]:
        desired = {_key(child): child for child in objects}
        stale = {key: child for key, child in desired.items() if self._applied.get(key) != (child, self._version(key))}
        # All are checked before any is written, so a bad spec leaves the last good one whole.
        for key, child in stale.items():
            await self._check(key, child)
        changes: dict[str, list[str]] = {"Created": [], "Updated": [], "Deleted": []}
        for key, child in stale.items():
            before = self._live.get(key)
            if before and _sets_replicas(before) and "replicas" not in child["spec"]:
                await self._api.share_replicas(before)
            self._live[key] = after = await self._apply(key, child)
            self._applied[key] = (child, _state(after))
            if before is None or (_revision(before) != _revision(after) and child["kind"] != "Secret"):
                changes["Updated" if before else "Created"].append(key)
                if before and child["kind"] == "ConfigMap":
                    await self._nudge(after)
        for key in sorted(self._live.keys() - desired.keys()):
            self._applied.pop(key, None)
            if self.owner.controls(child := self._live.pop(key)):
                await self._api.delete(child)
                changes["Deleted"].append(key)
        return [Notice(verb, f"{verb} {', '.join(keys)}.") for verb, keys in changes.items() if keys]

    async def _nudge(self, settings: Object) -> None:
        """The kubelet refreshes a pod's files when the pod changes, and otherwise only once a minute."""
        labels = self.owner.mark | self.owner.selector(role_of(settings))
        for pod in await self._api.find("Pod", self.owner.namespace, labels):
            with contextlib.suppress(ApiError):  # it may be gone, and the kubelet's own turn comes anyway
                await self._api.annotate(pod, {SETTINGS_ANNOTATION: settings["metadata"]["resourceVersion"]})

    def _version(self, key: str) -> str | None:
        return _state(self._live[key]) if key in self._live else None

    async def _check(self, key: str, child: Object) -> None:
        if key not in self._live:
            existing = await self._api.get(child["kind"], self.owner.namespace, child["metadata"]["name"])
            if existing and not self.owner.owns(existing):
                raise NotAppliedError("NameTaken", f"{key} belongs to something else. Remove it, or use another name.")
        # Only these hold what the user wrote and the CRD did not check.
        if child["kind"] in ("Deployment", "Service") and self._applied.get(key, (None,))[0] != child:
            await self._apply(key, child, dry_run=True)

    async def _apply(self, key: str, child: Object, dry_run: bool = False) -> Object:
        try:
            return await self._api.apply(child, dry_run=dry_run)
        except ApiError as error:
            if not error.is_refusal:
                raise
            detail = str(error).partition("): ")[2] if error.status == 500 else str(error)
            raise NotAppliedError("InvalidSpec", f"The API server refused {key}: {detail}") from error


def _key(child: Object) -> str:
    return f"{child['kind']}/{child['metadata']['name']}"


def _sets_replicas(child: Object) -> bool:
    """Whether that field is the operator's."""
    entries = (it for it in child["metadata"].get("managedFields", []) if it["manager"] == MANAGER)
    return any("f:replicas" in it.get("fieldsV1", {}).get("f:spec", {}) for it in entries)


def _state(child: Object) -> str:
    """What changes when someone edits it, and not when its controller writes its status."""
    return repr((_revision(child), *map(child["metadata"].get, ("uid", "labels", "ownerReferences"))))


def _revision(child: Object) -> object:
    """A Deployment's version also moves with its status."""
    return child["metadata"].get("generation") or child["metadata"]["resourceVersion"]

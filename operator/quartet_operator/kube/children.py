"""Makes a resource's children what they should be: applies those that differ, then prunes."""

import asyncio
import base64
import contextlib
import secrets

from quartet_operator.kube.api import Api, ApiError
from quartet_operator.kube.names import Object, Owner
from quartet_operator.kube.objects import desired_objects
from quartet_operator.kube.pods import TOKEN_KEY, Images
from quartet_operator.kube.troubles import Trouble, role_of
from quartet_operator.notice import Notice
from quartet_operator.spec.resource import GROUP, Spec

SETTINGS_ANNOTATION = f"{GROUP}/settings-version"
LISTED_KINDS = ("ConfigMap", "Service", "Deployment")
"""The Secret is read by its name, so the operator needs no right to list or watch Secrets."""


class NotAppliedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.trouble = Trouble(reason, message)


class Children:
    """Of one resource, for as long as it keeps its uid."""

    def __init__(self, api: Api, owner: Owner, images: Images) -> None:
        self.owner = owner
        self.token = ""
        self._api = api
        self._images = images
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
        self._live = {_key(child): child for found in lists for child in found}
        if secret and owner.owns(secret):
            self._live[_key(secret)] = secret
            self.token = self.token or base64.b64decode(secret.get("data", {}).get(TOKEN_KEY, "")).decode("latin-1")
        # Once known it is kept, so a Secret that is deleted or edited comes back as the running pods have it.
        self.token = self.token or secrets.token_urlsafe(32)

    async def converge(self, spec: Spec) -> list[Notice]:
        desired = {_key(child): child for child in desired_objects(self.owner, spec, self._images, self.token)}
        stale = {key: child for key, child in desired.items() if self._applied.get(key) != (child, self._version(key))}
        # All are checked before any is written, so a bad spec leaves the last good one whole.
        for key, child in stale.items():
            await self._check(key, child)
        changes: dict[str, list[str]] = {"Created": [], "Updated": [], "Deleted": []}
        for key, child in stale.items():
            before = self._live.get(key)
            self._live[key] = after = await self._apply(key, child)
            self._applied[key] = (child, after["metadata"]["resourceVersion"])
            if before is None or _revision(before) != _revision(after):
                changes["Updated" if before else "Created"].append(key)
                if before and child["kind"] == "ConfigMap":
                    await self._nudge(after)
        for key in sorted(self._live.keys() - desired.keys()):
            self._applied.pop(key, None)
            # Labels alone are not enough here: a user may have copied them to an object of their own.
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
        return self._live[key]["metadata"]["resourceVersion"] if key in self._live else None

    async def _check(self, key: str, child: Object) -> None:
        if key not in self._live:
            existing = await self._api.get(child["kind"], self.owner.namespace, child["metadata"]["name"])
            if existing and not self.owner.owns(existing):
                raise NotAppliedError("NameTaken", f"{key} belongs to something else. Remove it, or use another name.")
        if key not in self._applied or self._applied[key][0] != child:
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


def _revision(child: Object) -> object:
    """A Deployment's version also moves with its status."""
    return child["metadata"].get("generation") or child["metadata"]["resourceVersion"]

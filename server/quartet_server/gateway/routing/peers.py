"""The client with which a gateway calls the gateways of other resources, whose models its aliases name."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import aiohttp

from quartet_server.contract.settings import AliasTarget
from quartet_server.gateway.routing.policy import Availability
from quartet_server.runtime.tracing import onward_headers
from quartet_server.wire.client import CONNECT_SECONDS, SILENCE_SECONDS
from quartet_server.wire.errors import ServingError

FORWARDED_HEADER = "x-quartet-forwarded"
"""Marks a request from another gateway. Its value is the salt of the first caller's cache entries, and may be empty."""
POLL_SECONDS = 2
LOOP_STATUS = 508
REFUSALS = {
    401: "its gateway wants an API key, and `keySecret` has none that it takes",
    404: "its gateway has no such model, or none that this key may use",
    LOOP_STATUS: "it is an alias there. A target must be a model or an adapter, so that aliases cannot form a loop",
}
"""The statuses which mean that an alias is wrong, whatever the request."""


class TargetError(ServingError):
    """A target in another resource did not take a request, or broke off its answer."""

    def __init__(self, target: AliasTarget, problem: str) -> None:
        message = f'Model "{target.model}" of ModelDeployment "{target.deployment}" cannot answer: {problem}.'
        super().__init__(502, message, code="target_failed")


class PeerModel(NamedTuple):
    """What was last heard of a model in another resource."""

    availability: Availability
    description: dict[str, Any]
    """Its entry in `/v1/models`."""


_UNKNOWN = PeerModel(Availability("loading"), {})


class Peers:
    """Calls other resources through their Services, with their own keys, and follows the state of their models."""

    def __init__(self, keys_file: str) -> None:
        self._keys_file = Path(keys_file)
        self._key_by_secret: dict[str, str] = {}
        self._targets: set[AliasTarget] = set()
        self._models: dict[AliasTarget, PeerModel] = {}
        self._has_new_targets = asyncio.Event()
        self._session = aiohttp.ClientSession(
            # One connection a call: it is the call's lease, and the Service spreads connections over its gateways.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        )

    async def __aenter__(self) -> Self:
        self._watcher = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watcher.cancel()
        await asyncio.wait([self._watcher])
        await self._session.close()

    def follow(self, targets: Iterable[AliasTarget]) -> None:
        self._targets = {_without_weight(target) for target in targets if target.deployment}
        self._read_keys()
        self._has_new_targets.set()

    def model(self, target: AliasTarget) -> PeerModel:
        return self._models.get(_without_weight(target), _UNKNOWN)

    async def _watch(self) -> None:
        while True:
            self._has_new_targets.clear()
            self._read_keys()
            targets = list(self._targets)
            self._models = dict(zip(targets, await asyncio.gather(*map(self._ask_after, targets)), strict=True))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_new_targets.wait(), POLL_SECONDS if targets else None)

    @asynccontextmanager
    async def call(
        self, target: AliasTarget, path: str, body: aiohttp.Payload | None = None, salt: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a POST, or a GET if there is no body. Leaving the block closes the connection, which ends the work."""
        headers = self._headers(target, salt)
        method = "GET" if body is None else "POST"
        # The session's own deadline starts only once the body is sent, and a frozen pod takes none of a large one.
        async with asyncio.timeout(CONNECT_SECONDS + SILENCE_SECONDS):
            response = await self._session.request(
                method, f"{target.url}{path}", data=body, headers=headers, allow_redirects=False
            )
        try:
            if response.status != 200:
                raise TargetError(target, REFUSALS.get(response.status, f"it answered with HTTP {response.status}"))
            yield response
        finally:
            response.close()

    async def connect(self, target: AliasTarget, path: str, salt: str) -> aiohttp.ClientWebSocketResponse[bool]:
        """Opens a WebSocket, which the caller must close. Raises `TargetError`."""
        try:
            async with asyncio.timeout(2 * CONNECT_SECONDS):
                return await self._session.ws_connect(
                    f"{target.url}{path}",
                    headers=self._headers(target, salt),
                    timeout=aiohttp.ClientWSTimeout(ws_close=CONNECT_SECONDS),
                    max_msg_size=0,
                )
        except aiohttp.WSServerHandshakeError as error:
            raise TargetError(target, REFUSALS.get(error.status, f"it answered with HTTP {error.status}")) from None
        except (aiohttp.ClientError, OSError):
            raise unreachable(target) from None

    def _headers(self, target: AliasTarget, salt: str) -> dict[str, str]:
        headers = onward_headers() | {FORWARDED_HEADER: salt}
        if target.key_secret in self._key_by_secret:
            headers["authorization"] = f"Bearer {self._key_by_secret[target.key_secret]}"
        return headers

    async def get(self, target: AliasTarget, path: str) -> dict[str, Any]:
        """Reads one of the target's JSON pages. Raises `TargetError`."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS), self.call(target, path) as response:
                return dict(await response.json())
        except (aiohttp.ClientError, OSError, ValueError, TypeError):
            raise unreachable(target) from None

    async def _ask_after(self, target: AliasTarget) -> PeerModel:
        if target.key_secret and target.key_secret not in self._key_by_secret:
            return _UNKNOWN  # the kubelet has yet to bring the key, or else the operator says why there is none
        try:
            description = await self.get(target, f"/v1/models/{quote(target.model, safe='')}")
        except TargetError as error:
            return PeerModel(Availability("failed", error.message), self.model(target).description)
        state = description.get("state", "ready")
        error_text = TargetError(target, "it has failed to load there").message if state == "failed" else None
        return PeerModel(Availability(state, error_text), description)

    def _read_keys(self) -> None:
        try:
            self._key_by_secret = json.loads(self._keys_file.read_bytes())
        except OSError:  # no alias has a key
            self._key_by_secret = {}


def unreachable(target: AliasTarget) -> TargetError:
    return TargetError(target, f"no gateway answers at {target.url}")


def _without_weight(target: AliasTarget) -> AliasTarget:
    return target.model_copy(update={"weight": 1})

"""Answering a registry's challenge, with the credentials in Docker's `config.json`, as a pull Secret has it."""

import base64
import os
from collections.abc import Generator
from http import HTTPStatus
from pathlib import Path
from urllib.request import parse_http_list, parse_keqv_list

import httpx2
import msgspec

from quartet_server.storage.errors import SourceError
from quartet_server.storage.file_client import answered

DOCKER_HUB = "registry-1.docker.io"
DOCKER_HUB_NAMES = ("docker.io", "index.docker.io", DOCKER_HUB)


class _Login(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""


class _DockerConfig(msgspec.Struct):
    auths: dict[str, _Login] = {}


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class RegistryAuth(httpx2.Auth):
    """Only the registry, and the token service that it names, ever get the credentials."""

    def __init__(self, registry: httpx2.URL, repository: str) -> None:
        self._registry = registry
        self._scope = f"repository:{repository}:pull"
        self._authorization: str | None = None

    def sync_auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        if request.url.netloc != self._registry.netloc:
            yield request
            return
        if self._authorization:
            request.headers["Authorization"] = self._authorization
        response = yield request
        if response.status_code != HTTPStatus.UNAUTHORIZED or response.url.netloc != self._registry.netloc:
            return
        scheme, _, parameters = response.headers.get("WWW-Authenticate", "").partition(" ")
        authorization = _basic_authorization(self._registry.netloc.decode())
        if scheme.lower() == "bearer":
            authorization = _bearer((yield self._token_request(request, parameters, authorization)))
        if authorization:
            self._authorization = request.headers["Authorization"] = authorization
            yield request

    def _token_request(self, refused: httpx2.Request, parameters: str, basic: str | None) -> httpx2.Request:
        try:
            challenge = parse_keqv_list(parse_http_list(parameters))
            realm = httpx2.URL(challenge["realm"])
        except (KeyError, IndexError, ValueError, httpx2.InvalidURL):
            raise SourceError("the registry asks for a token, and does not say where to get one.") from None
        if realm.scheme not in ("https", self._registry.scheme):
            raise SourceError("the registry's token service has no TLS.")
        url = realm.copy_merge_params({"service": challenge.get("service", ""), "scope": self._scope})
        headers = {"Authorization": basic} if basic else {}
        return httpx2.Request("GET", url, headers=headers, extensions=refused.extensions)


def _bearer(response: httpx2.Response) -> str:
    if response.is_server_error or response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise SourceError(answered(response), "passing")
    if not response.is_success:
        raise SourceError(f"{answered(response)} Check the image's name, and storage.oci.pullSecret.")
    try:
        answer = msgspec.json.decode(response.read(), type=_Token)
    except (msgspec.DecodeError, UnicodeDecodeError):
        answer = _Token()
    token = answer.token or answer.access_token
    if not (token and token.isascii() and token.isprintable()):
        raise SourceError(f"{response.url.host} answered with no token.")
    return f"Bearer {token}"


def _basic_authorization(host: str) -> str | None:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    if not path.is_file():
        return None
    try:
        logins = msgspec.json.decode(path.read_text("utf-8-sig"), type=_DockerConfig).auths
        for server, login in logins.items():
            if server.rpartition("://")[2].partition("/")[0] in (DOCKER_HUB_NAMES if host == DOCKER_HUB else [host]):
                pair = base64.b64decode(login.auth) or f"{login.username}:{login.password}".encode()
                return f"Basic {base64.b64encode(pair).decode()}" if pair != b":" else None
    except (msgspec.DecodeError, ValueError):
        raise SourceError(f"{path} is not laid out as Docker's config.json is.") from None
    return None

"""Starts the processes of a deployment, says when they serve, restarts those that die, and ends them all."""

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from pydantic import BaseModel

from quartet_operator.health import model_statuses
from quartet_operator.local.adapt import worker_variables
from quartet_operator.local.pod import LocalPod, describe_exit
from quartet_operator.plan import GATEWAY, GATEWAY_MODULE, WORKER_MODULE, WorkerGroup, gateway_settings
from quartet_operator.reports import host_port, read_reports
from quartet_operator.spec.resource import Spec
from quartet_server.contract.report import WorkerReport
from quartet_server.contract.roles import Role
from quartet_server.contract.settings import REFUSED_EXIT_CODE, TOKEN_VARIABLE

PROBE_SECONDS = 0.1
MAX_RESTART_DELAY_SECONDS = 30


class ServeError(Exception):
    """The deployment cannot be served."""


def serve(spec: Spec, groups: dict[Role, WorkerGroup], host: str, port: int) -> None:
    """Returns after SIGTERM, once open requests have ended. Ctrl-C does not wait for them."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(32)
    with contextlib.ExitStack() as stack:
        front = stack.enter_context(_listen(host, port))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quartet-")))

        def pod(name: str, module: str, settings: BaseModel, variables: dict[str, str], on: socket.socket) -> LocalPod:
            (path := folder / f"{name}.json").write_text(settings.model_dump_json(), encoding="utf-8")
            return LocalPod(name, module, path, variables | {TOKEN_VARIABLE: token}, on)

        workers = {
            role: [
                pod(
                    f"{role}-{index}",
                    WORKER_MODULE,
                    group.settings,
                    worker_variables(spec, group.pods),
                    stack.enter_context(_listen("127.0.0.1", 0)),
                )
                for index in range(group.pods.replicas)
            ]
            for role, group in groups.items()
        }
        settings = gateway_settings(spec, {role: [pod.address for pod in pods] for role, pods in workers.items()})
        # Gateways accept from one socket, as they would stand behind one Service.
        gateways = [pod(f"{GATEWAY}-{i}", GATEWAY_MODULE, settings, {}, front) for i in range(spec.gateway.replicas)]
        url = f"http://{host_port(*front.getsockname()[:2])}"
        asyncio.run(_Supervisor(spec, workers, gateways, token).run(url))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ServeError(
            f"Cannot listen on {host_port(host, port)}: {reason}. Choose another --port or --host."
        ) from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Supervisor:
    def __init__(self, spec: Spec, workers: dict[Role, list[LocalPod]], gateways: list[LocalPod], token: str) -> None:
        self._spec = spec
        self._roles = list(workers)
        self._workers = [pod for pods in workers.values() for pod in pods]
        self._gateways = gateways
        self._token = token
        self._serving = False
        self._terminated = asyncio.Event()

    async def run(self, url: str) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminated.set)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._keep_running(pod)) for pod in (*self._workers, *self._gateways)]
                tasks.append(group.create_task(self._announce(url)))
                await self._terminated.wait()
                if self._serving:
                    # Gateways first: the requests that they finish still need the workers.
                    await asyncio.gather(*(pod.drain() for pod in self._gateways))
                for task in tasks:
                    task.cancel()
        except* ServeError as errors:
            raise errors.exceptions[0] from None

    async def _keep_running(self, pod: LocalPod) -> None:
        delay = 0
        while True:
            started = time.monotonic()
            async with pod.running() as process:
                code = await process.wait()
            if self._terminated.is_set():
                return
            if code == REFUSED_EXIT_CODE:
                raise ServeError(f"{pod.name} refused to start, for the reason above.")
            if not self._serving:
                raise ServeError(f"{pod.name} {describe_exit(code)} while starting.")
            if time.monotonic() - started > 2 * MAX_RESTART_DELAY_SECONDS:
                delay = 0
            _say(f"{pod.name} {describe_exit(code)}. Restarting it{f' in {delay} s' if delay else ''}.")
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, 1), MAX_RESTART_DELAY_SECONDS)

    async def _announce(self, url: str) -> None:
        names = [model.served_name for model in self._spec.models]
        addresses = [pod.address for pod in self._workers]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            reports: dict[str, WorkerReport] = {}
            while len(reports) < len(addresses):
                for address in addresses:
                    await _until_ready(session, address)
                await asyncio.sleep(PROBE_SECONDS)
                reports = await read_reports(session, addresses, self._token)
            models = model_statuses(names, self._roles, reports.values())
            for model in models:
                if model.message:
                    _say(f'Model "{model.name}" failed to load on {model.message}')
            if not any(model.state == "Ready" for model in models):
                raise ServeError("No model could be loaded.")
            await _until_ready(session, self._gateways[0].address)
        self._serving = True
        print(f"Serving on {url}", flush=True)


async def _until_ready(session: aiohttp.ClientSession, address: str) -> None:
    while True:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with session.get(f"http://{address}/readyz") as response:
                if response.ok:
                    return
        await asyncio.sleep(PROBE_SECONDS)

"""The kubelet reaches the operator's probe, whichever address family the cluster has."""

import socket

import aiohttp
import pytest

from quartet_operator.kube.liveness import STUCK_SECONDS, serving_liveness
from quartet_operator.reports import http_url


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This machine has no IPv6.")
@pytest.mark.parametrize(("age", "status"), [(1, 200), (STUCK_SECONDS + 1, 500)])
async def test_the_probe_answers_on_both_families_and_fails_when_a_resource_is_stuck(age, status):
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as free:
        port = free.getsockname()[1]
    async with serving_liveness(lambda: age, port), aiohttp.ClientSession() as http:
        for host in ("127.0.0.1", "::1"):
            async with http.get(f"{http_url(host, port)}/healthz") as response:
                assert response.status == status

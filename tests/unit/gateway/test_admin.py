"""The profiler's route."""

import pytest

from quartet_server.gateway.admin import is_loopback

pytestmark = pytest.mark.timeout(60)


@pytest.mark.parametrize(
    ("query", "token", "status"),
    [
        ("role=decode", "wrong", 401),
        ("role=gateway", "token", 400),
        ("role=decode&seconds=nan", "token", 400),
        ("role=decode&seconds=61", "token", 400),
        ("role=decode&second=1", "token", 400),
    ],
)
async def test_a_wrong_call_to_the_profiler_is_refused(gateway, query, token, status):
    async with gateway.http.post(f"/admin/profile?{query}", headers={"Authorization": f"Bearer {token}"}) as response:
        assert response.status == status
        assert (await response.json())["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("host", "loopback"),
    [("127.0.0.1", True), ("::1", True), ("::ffff:127.0.0.1", True), ("192.0.2.7", False), ("::ffff:192.0.2.7", False)],
)
def test_only_loopback_counts_as_a_forwarded_port(host, loopback):
    assert is_loopback(host) is loopback

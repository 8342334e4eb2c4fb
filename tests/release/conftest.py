"""Every test that takes `release` runs once for each recorded release. The working tree is observed only once."""

import pytest

from tests.release.releases import RELEASES


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    return request.param

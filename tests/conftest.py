import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.deployment import FOUR_ROLES, PIPER, SMOLLM, SMOLVLM, WHISPER, serve  # noqa: E402
from tests.support.tools import TEMPLATES  # noqa: E402

# A shell's background job ignores Ctrl-C, and so would the servers that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the tests share their cores with each other and with servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a deployment run in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("split" if "split" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.zoo import Zoo  # imports torch, which the operator's tests do not need

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def split(tmp_path_factory):
    """Four workers and a gateway, with real weights and default settings."""
    models = [
        {
            "name": "chat",
            "uri": f"hf://{SMOLVLM}",
            "imageDetail": "low",
            "transcribeWith": "whisper",
            "speakWith": "voice",
        },
        {"name": "text", "uri": f"hf://{SMOLLM}"},
        {"name": "tools", "uri": f"hf://{SMOLLM}", "chatTemplate": TEMPLATES["hermes"]},
        {"name": "whisper", "uri": f"hf://{WHISPER}"},
        {"name": "voice", "uri": f"hf://{PIPER}"},
    ]
    with serve(tmp_path_factory.mktemp("split"), {"models": models, **FOUR_ROLES}) as deployment:
        yield deployment

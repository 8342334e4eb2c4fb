import pytest
import torch

from quartet_server.engine.connector.endpoint import Endpoint
from tests.support.engine import load_decoder, save_tiny, tiny_config
from tests.support.paths import native_backend


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def reference(folder):
    """Its four KV heads can be shared by 1, 2, 4 or 8 ranks."""
    return save_tiny(folder, tiny_config("llama", num_attention_heads=8, num_key_value_heads=4, head_dim=32))


@pytest.fixture(scope="module")
def decoder(folder, reference):
    return load_decoder(folder, native_backend())


@pytest.fixture
def endpoint(monkeypatch):
    """Gives a function from a transport to an endpoint, whose blocks are so small that every prompt takes many."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")

    def make(transport):
        endpoint = Endpoint(torch.device("cpu"), transport=transport)
        endpoint.block_bytes = 32 << 10
        return endpoint

    return make

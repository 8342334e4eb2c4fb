"""A tiny Llama, as our decoder and as transformers' model."""

import pytest
import torch

from quartet_server.kernels.choice import select_backend
from tests.support.engine import load_decoder, save_tiny, tiny_config


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def reference(llama_folder):
    """transformers' model, whose checkpoint this saves in `llama_folder`."""
    return save_tiny(llama_folder, tiny_config("llama"))


@pytest.fixture(scope="module")
def load_llama(llama_folder, reference):
    """A function that loads the model as our decoder, by default on the native kernels."""

    def load(backend=None):
        return load_decoder(llama_folder, backend or select_backend(torch.device("cpu"), None, torch.float32))

    return load


@pytest.fixture
def decoder(load_llama):
    return load_llama()

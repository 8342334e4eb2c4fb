"""Which backend, and which build of the native kernels, a CPU is given."""

import torch

from quartet_server.kernels import choice
from quartet_server.kernels.cpu import library
from quartet_server.kernels.cpu.native import NativeBackend
from quartet_server.kernels.reference import TorchBackend

CPU = torch.device("cpu")


def test_a_processor_is_never_given_a_build_that_it_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert list(library.available()) == ["baseline"]
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert "avx512" not in library.available()


def test_without_the_kernels_the_torch_path_runs_and_says_so_once(monkeypatch, caplog):
    assert isinstance(choice.select_backend(CPU, None, torch.bfloat16), NativeBackend)
    monkeypatch.setattr(library, "available", dict)
    library.best.cache_clear()
    try:
        backends = [choice.select_backend(CPU, None, torch.bfloat16) for _ in range(2)]
    finally:
        library.best.cache_clear()
    for backend in backends:
        assert isinstance(backend, TorchBackend)
        assert backend.dtype == torch.float32
    assert caplog.text.count("native CPU kernels are missing") == 1

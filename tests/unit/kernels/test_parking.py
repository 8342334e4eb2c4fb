"""Parked weights, with the CPU standing in for the GPU."""

import pytest
import torch

from quartet_server.kernels import parking
from quartet_server.kernels.int8 import Int8
from quartet_server.kernels.parking import HostCopy
from tests.support.engine import Engine, generation, load_decoder, random_prompt
from tests.support.families import save_family
from tests.support.graphs import CPU, StandInBackend


def logits_of(decoder):
    engine = Engine(decoder)
    engine.start(0, generation(random_prompt(20), 3))
    engine.run()
    decoder.backend.graphs.drop()
    return torch.stack(engine.logits[0])


@pytest.mark.parametrize(("name", "rounding"), [("llama", None), ("qwen3", Int8()), ("mixtral", None)])
@torch.inference_mode()
def test_a_model_gives_up_its_weights_and_comes_back_the_same(tmp_path, monkeypatch, name, rounding):
    monkeypatch.setattr(parking, "LEAST_BYTES", 1024)
    save_family(tmp_path, name)
    decoder, neighbour = (load_decoder(tmp_path, StandInBackend(rounding=rounding)) for _ in range(2))
    expected = logits_of(decoder)
    copy = HostCopy({"decoder": decoder}, CPU)
    storages = [storage for storage, _ in copy._copies]
    assert sum(storage.nbytes() for storage in storages) > 0.85 * decoder.weight_bytes
    for _ in range(2):
        copy.park()
        assert not any(storage.nbytes() for storage in storages)
        assert torch.equal(logits_of(neighbour), expected)
        copy.restore()
        assert torch.equal(logits_of(decoder), expected)

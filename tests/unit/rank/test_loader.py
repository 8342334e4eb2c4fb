"""Loading and freeing tiny models in one rank."""

from typing import NamedTuple

import pytest
import torch

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.rank.loader import Loader
from quartet_server.rank.plan import LoadPlan
from quartet_server.runtime import heap
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Loaded, ModelProfile, PoolSize

CPU = torch.device("cpu")
SETTINGS = WorkerSettings(role="decode", stages={"visual": {}, "prefill": {}, "decode": {}}, device="cpu", models=[])


class LoadAttempt(NamedTuple):
    loader: Loader
    profile: ModelProfile
    outcome: Loaded | Failure


@torch.inference_mode()
def load(zoo, name, fingerprint=None):
    model = WorkerModel(name="m", source=FolderSource(path=str(zoo.root / name)))
    loader = Loader(TensorParallelGroup(), SETTINGS, CPU)
    profile = LoadPlan(SETTINGS, model, zoo.root / name, CPU).profile()
    outcome = loader.load(model.model_dump_json(), model.source.path, fingerprint or profile.fingerprint)
    return LoadAttempt(loader, profile, outcome)


def test_the_allocators_cache_is_emptied_only_after_something_was_dropped(zoo, monkeypatch):
    assert zoo["llama"]
    loader = load(zoo, "llama").loader
    pools_at_each_trim = []
    monkeypatch.setattr(heap, "trim", lambda: pools_at_each_trim.append(loader.models["m"].model_runner))
    loader.release("m")
    assert pools_at_each_trim == []
    loader.open("m", PoolSize(4))
    loader.release("m")
    loader.release("m")
    assert pools_at_each_trim == [None]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3-vl"])
def test_the_weights_are_predicted_from_the_files(zoo, name):
    assert zoo[name]
    _, profile, loaded = load(zoo, name)
    assert profile.weight_bytes == pytest.approx(sum(loaded.weight_bytes[0].values()), rel=0.25)


def test_files_that_have_changed_since_they_were_read_are_not_loaded(zoo):
    assert zoo["llama"]
    assert "have changed" in load(zoo, "llama", "another fingerprint").outcome.message


def test_a_pool_that_cannot_be_had_is_told_apart_from_a_broken_model(zoo):
    assert zoo["llama"]
    loader = load(zoo, "llama").loader
    assert loader.open("m", PoolSize(4, host_pages=1 << 45)).code == "out_of_memory"

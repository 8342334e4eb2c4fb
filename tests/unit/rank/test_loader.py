import pytest
import torch

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.rank.loader import Loader
from quartet_server.rank.plan import LoadPlan
from quartet_server.runtime import heap
from quartet_server.wire.rank_messages import PoolSize

CPU = torch.device("cpu")
SETTINGS = WorkerSettings(role="decode", stages={"visual": {}, "prefill": {}, "decode": {}}, device="cpu", models=[])


def load(zoo, name, fingerprint=None):
    assert zoo[name]
    model, loader = (
        WorkerModel(name="m", source=FolderSource(path=str(zoo.root / name))),
        Loader(TensorParallelGroup(), SETTINGS, CPU),
    )
    profile = LoadPlan(SETTINGS, model, zoo.root / name, CPU).profile()
    with torch.inference_mode():
        return (
            loader,
            profile,
            loader.load(model.model_dump_json(), model.source.path, fingerprint or profile.fingerprint),
        )


def test_the_allocators_cache_is_emptied_only_after_something_was_dropped(zoo, monkeypatch):
    loader, _, _ = load(zoo, "llama")
    monkeypatch.setattr(heap, "trim", lambda: pools.append(loader.models["m"].paged))
    pools = []
    loader.release("m")
    assert pools == []
    loader.open("m", PoolSize(4))
    for _ in range(2):
        loader.release("m")
    assert pools == [None]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3-vl"])
def test_the_weights_are_predicted_from_the_files(zoo, name):
    _, profile, loaded = load(zoo, name)
    assert profile.weight_bytes == pytest.approx(sum(loaded.weight_bytes[0].values()), rel=0.25)


def test_files_that_have_changed_since_they_were_read_are_not_loaded(zoo):
    assert "have changed" in load(zoo, "llama", "another fingerprint")[2].message


def test_a_pool_that_cannot_be_had_is_told_apart_from_a_broken_model(zoo):
    assert load(zoo, "llama")[0].open("m", PoolSize(4, host_pages=1 << 45)).code == "out_of_memory"

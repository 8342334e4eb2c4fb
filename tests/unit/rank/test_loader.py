"""Loading and freeing tiny models in one rank."""

import contextlib
import shutil
import socket
import threading
from queue import SimpleQueue
from typing import NamedTuple

import pytest
import torch

from quartet_server.contract.settings import FolderSource, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels import parking
from quartet_server.models.errors import LoadError
from quartet_server.rank import plan as plan_module
from quartet_server.rank.load_queue import LoadQueue
from quartet_server.rank.loader import Loader
from quartet_server.rank.plan import LoadPlan
from quartet_server.runtime import heap
from quartet_server.wire.channel import Channel
from quartet_server.wire.messages import Failure
from quartet_server.wire.rank_messages import Done, Loaded, LoadModel, ModelProfile, PoolSize
from tests.support.engine import Engine, generation, reference_logits
from tests.support.graphs import StandInBackend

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
    read = threading.Event()
    loader.begin_load(model.model_dump_json(), model.source.path, fingerprint or profile.fingerprint, on_read=read.set)
    assert read.wait(300)
    return LoadAttempt(loader, profile, loader.commit_load())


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


@pytest.mark.parametrize("follower_fails", [False, True])
def test_a_load_is_committed_on_all_ranks_or_none_and_only_once_the_slowest_has_read(zoo, follower_fails):
    """No process group exists here, so any collective would raise."""
    assert zoo["llama"]
    settings = SETTINGS.model_copy(update={"tensor_parallel": 2})
    ends = [Channel(end.detach()) for end in socket.socketpair()]
    leader, follower = (Loader(TensorParallelGroup(rank, 2, [ends[rank]]), settings, CPU) for rank in range(2))
    may_read = threading.Event()
    read_weights = follower._read_weights

    def read_when_allowed(*arguments):
        assert may_read.wait(300)
        if follower_fails:
            raise LoadError("The follower's shard is damaged.")
        return read_weights(*arguments)

    def follow():
        with contextlib.suppress(ConnectionError):
            follower.tp_group.follow()

    follower._read_weights = read_when_allowed
    threading.Thread(target=follow, daemon=True).start()
    wakes = SimpleQueue()
    loads = LoadQueue(leader, lambda: wakes.put(None))
    model = WorkerModel(name="m", source=FolderSource(path=str(zoo.root / "llama")))
    fingerprint = LoadPlan(settings, model, zoo.root / "llama", CPU).fingerprint
    loads.begin(LoadModel(7, model.model_dump_json(), model.source.path, fingerprint))

    def finished_at_next_wake():
        wakes.get(timeout=300)
        return dict(loads.finished())

    assert finished_at_next_wake() == {}
    assert leader.has_read()
    assert leader.models == {}
    may_read.set()
    finished = {}
    while not finished:
        finished = finished_at_next_wake()
    leader.release("m")  # returns once the follower has caught up
    if follower_fails:
        assert finished[7].message == "The follower's shard is damaged."
        assert leader.models == follower.models == {}
    else:
        assert len(finished[7].weight_bytes) == 2
        assert list(leader.models) == list(follower.models) == ["m"]
    ends[0]._socket.shutdown(socket.SHUT_RDWR)


@torch.inference_mode()
def test_a_parked_model_comes_back_without_its_files_until_its_copy_is_dropped(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(parking, "LEAST_BYTES", 1024)
    monkeypatch.setattr(plan_module, "select_backend", lambda *_: StandInBackend())
    assert zoo["llava"]
    folder = shutil.copytree(zoo.root / "llava", tmp_path / "llava")
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)))
    fingerprint = LoadPlan(SETTINGS, model, folder, CPU).fingerprint
    loader = Loader(TensorParallelGroup(), SETTINGS, CPU)

    def outcome_of(begin, *arguments):
        ended = threading.Event()
        begin(*arguments, on_read=ended.set)
        assert ended.wait(300)
        return loader.commit_load()

    load_arguments = (model.model_dump_json(), str(folder), fingerprint)
    loaded = outcome_of(loader.begin_load, *load_arguments)
    assert loader.open("m", PoolSize(8)) is None
    shutil.rmtree(folder)
    assert outcome_of(loader.begin_parking, "m") == Done()
    assert not loader.models
    assert outcome_of(loader.begin_load, *load_arguments) == loaded
    engine = Engine(loader.models["m"].parts["decoder"])
    engine.start(0, generation([5, 6, 7]))
    engine.run()
    assert engine.answer(0) == reference_logits(zoo["llava"].model, [5, 6, 7], engine.answer(0)).argmax(-1).tolist()

    assert outcome_of(loader.begin_parking, "m") == Done()
    loader.drop_host_copy("m")
    assert isinstance(outcome_of(loader.begin_load, *load_arguments), Failure)

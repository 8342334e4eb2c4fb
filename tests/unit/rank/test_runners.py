"""The runners that a rank makes for a real model."""

import threading

import torch

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, StageSettings, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.rank.loader import Loader
from quartet_server.rank.plan import LoadPlan
from quartet_server.rank.runners import RunnerCallbacks, Runners
from tests.support.graphs import FakeGraphs

CPU = torch.device("cpu")


def test_a_models_graphs_are_counted_and_released_together(zoo):
    assert zoo["idefics3"]
    folder = zoo.root / "idefics3"
    model = WorkerModel(name="m", source=FolderSource(path=str(folder)))
    settings = WorkerSettings(
        role=Role.DECODE, stages=dict.fromkeys(Role, StageSettings()), device="cpu", models=[model]
    )
    loader = Loader(TensorParallelGroup(), settings, CPU)
    runners = Runners(loader, settings, RunnerCallbacks(print, print, print))
    read = threading.Event()
    fingerprint = LoadPlan(settings, model, folder, CPU).fingerprint
    loader.begin_load(model.model_dump_json(), str(folder), fingerprint, on_read=read.set)
    assert read.wait(300)
    loader.commit_load()
    runners.add_loaded_models()
    for planned in loader.models["m"].plan.parts.values():
        planned.backend.graphs = FakeGraphs(CPU)
        planned.backend.graphs.run("any", torch.neg, torch.ones(10))

    def graph_bytes():
        return {part: stats.graph_bytes for part, stats in runners.stats()["m"].items()}

    assert graph_bytes() == {"visual": 80, "decoder": 80}
    runners.release("m")
    assert graph_bytes() == {"visual": 0, "decoder": 0}

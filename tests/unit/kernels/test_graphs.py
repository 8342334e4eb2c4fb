import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.contract.roles import Role
from quartet_server.contract.settings import FolderSource, Stage, WorkerModel, WorkerSettings
from quartet_server.distributed.group import TensorParallelGroup
from quartet_server.kernels.graphs import bucket
from quartet_server.rank.loader import Loader
from quartet_server.rank.runners import Outlets, Runners
from quartet_server.wire.rank_messages import Load
from tests.support.graphs import Reruns

CPU = torch.device("cpu")


@given(st.integers(1, 500), st.sampled_from([2, 16]))
def test_a_bucket_holds_its_count_and_wastes_less_than_a_step(count, step):
    assert count <= (size := bucket(count, step)) < min(2 * count, count + step)
    assert bucket(size, step) == size


def test_a_shape_is_recorded_once_and_again_after_a_drop():
    graphs = Reruns(CPU)
    inputs = [torch.randn(size) for size in (2, 3, 2)]
    outputs = [graphs.run("double", lambda x: 2 * x, it) for it in inputs]
    assert all(torch.equal(output, 2 * it) for output, it in zip(outputs, inputs, strict=True))
    assert (len(graphs.outputs), graphs.nbytes) == (2, 2 * 5 * 4)
    graphs.drop()
    assert graphs.nbytes == 0
    assert torch.equal(graphs.run("double", lambda x: 2 * x, inputs[1]), outputs[1]) and len(graphs.outputs) == 3


def test_the_stand_in_refuses_what_a_graph_could_not_hold():
    with pytest.raises(AssertionError, match="cannot be in a graph"):
        Reruns(CPU).run("waits", lambda x: x * x.sum().item(), torch.ones(2))


def test_a_models_graphs_are_counted_and_released_together(zoo):
    assert zoo["idefics3"]
    model = WorkerModel(name="m", source=FolderSource(path=(folder := str(zoo.root / "idefics3"))))
    settings = WorkerSettings(role=Role.DECODE, stages=dict.fromkeys(Role, Stage()), device="cpu", models=[model])
    runners = Runners(loader := Loader(TensorParallelGroup(), settings, CPU), settings, Outlets(print, print, print))
    runners.load(Load(0, model.model_dump_json(), folder, loader._plan(model.model_dump_json(), folder).fingerprint))
    for placed in loader.models["m"].plan.parts.values():
        placed.backend.graphs = Reruns(CPU)
        placed.backend.graphs.run("any", torch.neg, torch.ones(10))

    def sizes():
        return {part: stats.graph_bytes for part, stats in runners.runner_stats()["m"].items()}

    assert sizes() == {"visual": 80, "decoder": 80}
    runners.release("m")
    assert sizes() == {"visual": 0, "decoder": 0}

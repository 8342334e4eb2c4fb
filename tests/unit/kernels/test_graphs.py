"""Recording and replaying CUDA graphs, with the CPU standing in."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.kernels.graphs import bucket
from tests.support.graphs import FakeGraphs

CPU = torch.device("cpu")


def double(tensor):
    return 2 * tensor


@given(st.integers(1, 500), st.sampled_from([2, 16]))
def test_a_bucket_holds_its_count_and_wastes_less_than_a_step(count, step):
    size = bucket(count, step)
    assert count <= size < min(2 * count, count + step)
    assert bucket(size, step) == size


def test_a_shape_is_recorded_once_and_again_after_a_drop():
    graphs = FakeGraphs(CPU)
    inputs = [torch.randn(size) for size in (2, 3, 2)]
    outputs = [graphs.run("double", double, tensor) for tensor in inputs]
    assert all(torch.equal(output, 2 * tensor) for output, tensor in zip(outputs, inputs, strict=True))
    assert len(graphs.outputs) == 2
    assert graphs.nbytes == 2 * 5 * 4

    graphs.drop()
    assert graphs.nbytes == 0
    assert torch.equal(graphs.run("double", double, inputs[1]), outputs[1])
    assert len(graphs.outputs) == 3


def test_the_stand_in_refuses_what_a_graph_could_not_hold():
    with pytest.raises(AssertionError, match="cannot be in a graph"):
        FakeGraphs(CPU).run("waits", lambda tensor: tensor * tensor.sum().item(), torch.ones(2))

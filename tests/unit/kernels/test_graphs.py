"""Recording and replaying CUDA graphs, with the CPU standing in."""

import contextlib
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.kernels import graphs as graphs_module
from quartet_server.kernels import streams
from quartet_server.kernels.graphs import Graphs, bucket
from quartet_server.kernels.waits import finding_waits, on_host
from tests.support.graphs import CPU, FakeGraphs


def double(tensor):
    return 2 * tensor


@given(st.integers(1, 500), st.sampled_from([2, 16]))
def test_a_bucket_holds_its_count_and_wastes_less_than_a_step(count, step):
    size = bucket(count, step)
    assert count <= size < min(2 * count, count + step)
    assert bucket(size, step) == size


def test_a_shape_is_recorded_once_and_again_after_a_drop():
    graphs = FakeGraphs(CPU)
    inputs = [torch.randn(size) for size in (3, 2, 3, 2)]
    outputs = [graphs.run("double", double, tensor) for tensor in inputs]
    assert all(torch.equal(output, 2 * tensor) for output, tensor in zip(outputs, inputs, strict=True))
    assert graphs.recordings == 2
    assert graphs.replays == 2
    assert graphs.nbytes == (3 + 2 + 3) * 4  # each has its inputs, and they share an output

    graphs.drop()
    assert graphs.nbytes == 0
    assert torch.equal(graphs.run("double", double, inputs[1]), outputs[1])
    assert graphs.recordings == 3


def test_each_call_does_its_work_exactly_once():
    graphs = FakeGraphs(CPU)
    state = torch.zeros(1)
    assert [graphs.run("add", state.add_, torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


def test_a_capture_that_fails_on_another_rank_ends_the_graphs_here_too():
    graphs = FakeGraphs(CPU)
    graphs.run("double", double, torch.ones(1), agree=lambda _: "another rank has failed.")
    graphs.run("double", double, torch.ones(1))
    assert graphs.replays == 0
    assert graphs.eager_runs == 1


WAITS = {
    "a value": lambda tensor: tensor.sum().item(),
    "a branch": lambda tensor: tensor if tensor.any() else None,
    "a list": lambda tensor: tensor.tolist(),
    "a mask as an index": lambda tensor: tensor[tensor > 0],
    "the places of true": lambda tensor: torch.where(tensor > 0),
    "a slice up to a value": lambda tensor: tensor[: tensor[0].long()],
    "repeats": lambda tensor: tensor.repeat_interleave(tensor.long()),
    "classes counted from the values": lambda tensor: torch.nn.functional.one_hot(tensor.long()),
    "a list sent to the device": lambda tensor: tensor[[0, 1]],
    "a number sent to the device": lambda tensor: torch.tensor(2.0, device=tensor.device),
}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("name", WAITS)
def test_each_way_to_wait_for_the_device_is_found(name, mode):
    with mode():
        tensor = torch.ones(2)
        with finding_waits() as waits:
            (tensor * torch.tensor(2.0)).repeat_interleave(2).where(tensor.sum() > 0, 0).softmax(0)
            with on_host():
                WAITS[name](tensor)
            assert not waits
            WAITS[name](tensor)
    assert waits


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for what `Graphs` calls of `torch.cuda`, and keeps a journal of the captures."""
    state = SimpleNamespace(current=None, captures=[], capturing=False)
    handles = itertools.cycle(range(streams.STREAMS_PER_PRIORITY))

    def new_stream(*_):
        return SimpleNamespace(cuda_stream=next(handles), wait_stream=lambda _: None)

    @contextlib.contextmanager
    def on_stream(stream):
        state.current = stream.cuda_stream
        try:
            yield
        finally:
            state.current = None

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            state.captures.append(SimpleNamespace(stream=state.current, pool=pool, collects=gc.isenabled()))
            state.capturing = True

        def capture_end(self):
            state.capturing = False

        def replay(self):
            pass

    main = SimpleNamespace(wait_stream=lambda _: None)
    calls = {"Stream": new_stream, "stream": on_stream, "current_stream": lambda _: main, "CUDAGraph": Graph}
    calls |= {"graph_pool_handle": object, "memory_reserved": lambda _: 0, "mem_get_info": lambda _: (0, 0)}
    for name, value in calls.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(streams, "_leased", set())
    monkeypatch.setattr(graphs_module, "upload", lambda tensor, _: tensor)
    monkeypatch.setattr(Graphs, "_memory_like", lambda _, output: torch.empty_like(output))
    return state


def new_owner():
    graphs = Graphs(torch.device("cuda"))
    graphs.run("double", double, torch.ones(1))
    return graphs


def test_no_two_owners_capture_on_one_stream_and_the_first_run_is_on_it_too(cuda):
    first = Graphs(torch.device("cuda"))
    streams_seen = []
    first.run("double", lambda tensor: streams_seen.append(cuda.current) or tensor, torch.ones(1))
    assert streams_seen == [cuda.captures[0].stream] * 2
    owners = [new_owner() for _ in range(streams.STREAMS_PER_PRIORITY - 1)]
    assert len({capture.stream for capture in cuda.captures}) == streams.STREAMS_PER_PRIORITY
    assert "32 other models" in new_owner().problem

    first.drop()
    del owners[0]
    gc.collect()
    assert [owner.problem for owner in (new_owner(), new_owner())] == [None, None]


def test_a_failed_capture_leaves_nothing_behind_and_the_pass_runs_eagerly(cuda, caplog):
    def fails_in_a_capture(tensor):
        if cuda.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        return 2 * tensor

    graphs = new_owner()
    assert [graphs.run("fails", fails_in_a_capture, torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert graphs.eager_runs == 1
    assert graphs.nbytes == 0
    assert "operation not permitted" in caplog.text
    assert not cuda.capturing
    assert cuda.current is None
    assert gc.isenabled()
    assert not any(capture.collects for capture in cuda.captures)

    graphs.drop()
    graphs.run("double", double, torch.ones(1))
    assert cuda.captures[-1].pool is not cuda.captures[0].pool

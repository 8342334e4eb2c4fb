"""The rank's loop, over fake runners of which it knows nothing but the `Runner` protocol."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import torch

from quartet_server.contract.settings import WorkerSettings
from quartet_server.engine.oom import StepOutOfMemoryError
from quartet_server.engine.runner import Runner
from quartet_server.rank import loop as loop_module
from quartet_server.rank import runners as runners_module
from quartet_server.rank.loop import InterleavingError, RankLoop
from quartet_server.runtime import heap
from quartet_server.wire.engine_events import Admitted, Handoff, RunnerStats
from quartet_server.wire.frames import HEADER_BYTES
from quartet_server.wire.messages import Paused, Score, Scores
from quartet_server.wire.rank_messages import (
    Close,
    Feed,
    Loaded,
    LoadModel,
    Notice,
    OutOfMemory,
    Ping,
    Pong,
    Retry,
    StartScore,
    UnloadModel,
    Update,
)

SETTINGS = WorkerSettings(role="prefill", stages={"prefill": {}}, device="cpu", models=[])


class FakeRunner(Runner):
    """Answers one request a step, and writes each call that has an effect in the rank's journal."""

    def __init__(self, model, journal, emit):
        self.model = model
        self.journal = journal
        self.emit = emit
        self.waiting = []
        self.admitted = []
        self.during_step = lambda: None
        self.shrinks_left = 0
        self.busy = 0.0

    @property
    def stats(self):
        return RunnerStats()

    def submit(self, command):
        self.journal.append(f"{self.model} submit {command.id}")
        self.waiting.append(command.id)

    def feed(self, request_id, item):
        self.journal.append(f"{self.model} feed {request_id}")

    def cancel(self, request_id):
        self.journal.append(f"{self.model} cancel {request_id}")
        self.waiting = [other for other in self.waiting if other != request_id]
        self.admitted = [other for other in self.admitted if other != request_id]

    def admit(self):
        for request_id in self.waiting:
            self.emit(request_id, Admitted(Handoff.NONE, 0, []))
        self.admitted += self.waiting
        self.waiting = []

    def step(self):
        if not self.admitted:
            return False
        request_id = self.admitted[0]
        self.during_step()
        self.admitted = [other for other in self.admitted if other != request_id]
        self.journal.append(f"{self.model} step {request_id}")
        self.emit(request_id, Scores([]))
        return True

    def shrink(self):
        self.journal.append(f"{self.model} shrink")
        self.shrinks_left -= 1
        return self.shrinks_left >= 0

    def busy_seconds(self):
        return self.busy


class FakeLoader:
    """Loads any model as a scorer, and notes whether its runner is still alive when the model is unloaded."""

    def __init__(self):
        self.models = {}
        self.adapters = None
        self.blocked = False
        """While this is set, a load's reading does not end."""
        self.runner_refs = {}
        self.alive_at_unload = {}

    def begin_load(self, entry, folder, fingerprint, *, on_read):
        self.reading = entry
        self.on_read = on_read
        on_read()

    def has_read(self):
        return not self.blocked

    def commit_load(self):
        planned = SimpleNamespace(max_batch=1, backend=SimpleNamespace(graphs=None))
        plan = SimpleNamespace(parts={"scorer": planned})
        self.models[self.reading] = SimpleNamespace(parts={"scorer": self.reading}, plan=plan)
        return Loaded([])

    def unload(self, model):
        del self.models[model]
        self.alive_at_unload[model] = self.runner_refs[model]() is not None


class Rank:
    """A loop without threads or sockets. The test plays the listener, and `notices` is what the worker would read."""

    def __init__(self, monkeypatch, on_gpu=False):
        self.journal = []
        self.notices = []
        self.loader = FakeLoader()
        self._traits = {}
        monkeypatch.setitem(runners_module._RUNNER_FACTORIES, "scorer", self._make_runner)
        monkeypatch.setattr(heap, "trim", lambda: self.journal.append("trim"))
        monkeypatch.setattr(loop_module, "TIME_SLICE_SECONDS", -1)  # every module ends a time slice
        profiler = SimpleNamespace(accelerators=list)
        self.loop = RankLoop(SETTINGS, self.loader, profiler, SimpleNamespace(send=self._record), on_gpu)

    def _make_runner(self, model, max_batch, callbacks):
        runner = FakeRunner(model, self.journal, callbacks.emit)
        vars(runner).update(self._traits)
        self.loader.runner_refs[model] = weakref.ref(runner)
        return runner

    def _record(self, framed):
        self.notices.append(msgspec.msgpack.decode(framed[HEADER_BYTES:], type=Notice))

    def load(self, model, **traits):
        """Returns a proxy of the model's runner, so that the test does not keep the runner alive."""
        self._traits = traits
        self.run(LoadModel(0, model, "folder", "fingerprint"))
        self.notices.clear()
        return weakref.proxy(self.loader.runner_refs[model]())

    def receive(self, *commands):
        for command in commands:
            self.loop.receive(command)

    def run(self, *commands):
        self.receive(*commands)
        self.loop.run_until_idle()
        while not self.loop._inbox.empty():
            self.loop.run_until_idle()

    def sent_events(self):
        """Returns the ids and kinds of the events in each update that had any."""
        updates = [notice for notice in self.notices if isinstance(notice, Update) and notice.events]
        return [[(request_id, type(event)) for request_id, event in update.events] for update in updates]

    def remedies(self):
        return [notice.remedy for notice in self.notices if isinstance(notice, OutOfMemory)]


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


def start(request_id, model):
    return StartScore(request_id, Score(model, "fingerprint", [[1]], [[0]]))


def run_a_module():
    torch.nn.Identity()(None)


def test_runners_take_turns_and_the_heap_is_trimmed_after_long_passes(rank):
    rank.load("a")
    rank.load("b")
    rank.run(start(1, "a"), start(2, "a"), start(3, "b"), start(4, "b"))
    assert rank.journal[4:] == ["a step 1", "b step 3", "a step 2", "b step 4", "trim"]


def test_short_steps_leave_the_heap_alone(rank):
    rank.load("a", has_short_steps=True)
    rank.run(start(1, "a"))
    assert rank.journal == ["a submit 1", "a step 1"]


def test_an_admission_is_sent_before_the_step_and_a_result_after_it(rank):
    runner = rank.load("a")
    sent_before_step = []
    runner.during_step = lambda: sent_before_step.extend(rank.sent_events())
    rank.run(start(1, "a"))
    assert sent_before_step == [[(1, Admitted)]]
    assert rank.sent_events() == [[(1, Admitted)], [(1, Scores)]]


def test_a_feed_and_a_close_reach_the_requests_runner_until_it_is_closed(rank):
    rank.load("a")
    rank.load("b")
    rank.run(start(1, "b"), Feed(1, Paused()), Close(1), Feed(1, Paused()), Close(1), start(2, "not loaded"))
    assert rank.journal == ["b submit 1", "b feed 1", "b cancel 1"]


def test_only_a_runner_that_asks_for_it_gets_commands_on_the_listener(rank):
    rank.load("a")
    rank.load("b", takes_commands_on_listener=True)
    rank.receive(start(1, "a"), start(2, "b"), Close(1), Close(2))
    assert rank.journal == ["b submit 2", "b cancel 2"]


def test_short_steps_run_inside_a_long_pass_until_a_command_must_wait_for_its_end(rank):
    slow = rank.load("slow")
    rank.load("fast", has_short_steps=True)

    def long_pass():
        rank.receive(start(2, "fast"), Feed(1, Paused()), Close(1), start(3, "fast"))
        run_a_module()
        run_a_module()

    slow.during_step = long_pass
    rank.run(start(1, "slow"))
    during_the_pass = ["fast submit 2", "slow feed 1", "fast step 2"]
    after_the_pass = ["slow cancel 1", "fast submit 3", "fast step 3"]
    assert rank.journal == ["slow submit 1", *during_the_pass, "slow step 1", *after_the_pass, "trim"]


def test_on_a_gpu_a_pass_is_not_interrupted_but_still_shows_the_rank_to_be_alive(monkeypatch):
    rank = Rank(monkeypatch, on_gpu=True)
    slow = rank.load("slow")
    rank.load("fast", has_short_steps=True)
    heartbeats = []

    def long_pass():
        rank.receive(start(2, "fast"))
        rank.notices.clear()
        run_a_module()
        heartbeats.extend(rank.notices)

    slow.during_step = long_pass
    rank.run(start(1, "slow"))
    assert rank.journal == ["slow submit 1", "slow step 1", "fast submit 2", "fast step 2", "trim"]
    assert [type(notice) for notice in heartbeats] == [Update]


def test_out_of_memory_asks_for_a_release_then_an_eviction_then_shrinks_and_starts_over(rank):
    runner = rank.load("a")
    rank.load("b")

    def run_out_of_memory():
        raise StepOutOfMemoryError

    runner.during_step = run_out_of_memory
    runner.shrinks_left = 2
    rank.run(start(1, "a"), start(2, "b"))
    assert rank.remedies() == ["release"]
    assert "b step 2" in rank.journal

    rank.run(Retry("a", "scorer"))
    assert rank.remedies() == ["release", "evict"]
    assert "a shrink" not in rank.journal

    rank.run(Retry("a", "scorer"))
    assert rank.journal.count("a shrink") == 3
    assert rank.remedies() == ["release", "evict", "release"]


@pytest.mark.parametrize("on_listener", [False, True])
def test_nothing_keeps_a_runner_alive_when_its_model_is_unloaded(rank, on_listener):
    runner = rank.load("a", takes_commands_on_listener=on_listener)

    def unload_during_the_pass():
        rank.receive(Close(1), UnloadModel(2, "a"))
        run_a_module()

    runner.during_step = unload_during_the_pass
    rank.run(start(1, "a"), Ping())
    assert rank.loader.alive_at_unload == {"a": False}


def test_a_ping_is_answered_unless_a_runners_own_thread_hangs(rank):
    runner = rank.load("a")
    rank.run(Ping())
    assert isinstance(rank.notices[0], Pong)
    runner.busy = SETTINGS.stall_seconds + 1
    with pytest.raises(TimeoutError):
        rank.run(Ping())


def test_a_hang_that_is_found_inside_a_pass_is_not_the_passes_own_error(rank):
    slow = rank.load("slow")

    def long_pass():
        slow.busy = SETTINGS.stall_seconds + 1
        rank.receive(Ping())
        try:
            run_a_module()
        except Exception:  # as every runner does around its pass
            rank.journal.append("slow fails its requests")

    slow.during_step = long_pass
    with pytest.raises(InterleavingError) as caught:
        rank.run(start(1, "slow"))
    assert isinstance(caught.value.__cause__, TimeoutError)


def test_steps_and_commands_go_on_during_a_load_which_is_committed_between_two_steps(rank):
    runner = rank.load("a", has_short_steps=True)
    rank.loader.blocked = True
    rank.run(LoadModel(7, "b", "folder", "fingerprint"), start(1, "a"), Ping())
    assert rank.sent_events() == [[(1, Admitted)], [(1, Scores)]]
    assert any(isinstance(notice, Pong) for notice in rank.notices)

    def finish_reading():
        runner.during_step = lambda: None
        rank.loader.blocked = False
        rank.loader.on_read()

    runner.during_step = finish_reading
    rank.run(start(2, "a"), start(3, "a"))
    assert rank.sent_events()[-3:] == [[(2, Scores)], [(7, Loaded)], [(3, Scores)]]
    rank.run(start(4, "b"))
    assert "b step 4" in rank.journal


def test_a_load_that_outlasts_its_limit_ends_the_rank_at_the_next_ping(rank):
    rank.loader.blocked = True
    rank.run(LoadModel(7, "a", "folder", "fingerprint", limit_seconds=0))
    with pytest.raises(TimeoutError, match="Reading folder"):
        rank.run(Ping())


def test_a_module_that_another_thread_runs_during_a_pass_steps_nothing(rank):
    slow = rank.load("slow")
    rank.load("fast", has_short_steps=True)

    def long_pass():
        rank.receive(start(2, "fast"))
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(run_a_module).result()

    slow.during_step = long_pass
    rank.run(start(1, "slow"))
    assert rank.journal[:3] == ["slow submit 1", "slow step 1", "fast submit 2"]

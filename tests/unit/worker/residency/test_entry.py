"""A model's state changes only through the methods of its entry, and those refuse what makes no sense."""

import ast
import dataclasses
from pathlib import Path

import pytest

from quartet_server import worker
from quartet_server.worker.residency.entry import IllegalTransitionError, ModelEntry
from quartet_server.worker.residency.snapshot import State
from tests.support.simulated import entry, profile_of

SETTINGS = entry("a", 100)

TRANSITIONS = {
    "finish_preparing": ((profile_of(SETTINGS), None), {State.PREPARING: State.ABSENT}),
    "begin_load": ((), {State.ABSENT: State.LOADING}),
    "finish_load": ((0.0,), {State.LOADING: State.RESIDENT}),
    "take_hold": ((), {State.RESIDENT: State.RESIDENT}),
    "begin_drain": ((0.0,), {State.RESIDENT: State.RESIDENT}),
    "begin_eviction": ((), {State.RESIDENT: State.UNLOADING}),
    "finish_unload": ((), {State.UNLOADING: State.ABSENT, State.LOADING: State.ABSENT}),
    "begin_failure": (
        ("No tensor x.",),
        {
            State.PREPARING: State.PREPARING,
            State.ABSENT: State.ABSENT,
            State.LOADING: State.UNLOADING,
            State.RESIDENT: State.UNLOADING,
        },
    ),
    "finish_failure": ((), dict.fromkeys([State.PREPARING, State.ABSENT, State.UNLOADING], State.PREPARING)),
}
"""Each method's arguments, and the state that it leads to from each state that allows it."""


@pytest.mark.parametrize("state", State)
@pytest.mark.parametrize("method", TRANSITIONS)
def test_a_transition_leads_to_its_state_or_is_refused(method, state):
    arguments, allowed = TRANSITIONS[method]
    model = ModelEntry(SETTINGS, last_used=0, state=state)
    if state in allowed:
        getattr(model, method)(*arguments)
    else:
        with pytest.raises(IllegalTransitionError, match=f"while it is {state.name.lower()}"):
            getattr(model, method)(*arguments)
    assert model.state is allowed.get(state, state)


def test_a_held_model_can_be_neither_evicted_nor_released():
    model = ModelEntry(SETTINGS, last_used=0, state=State.RESIDENT)
    model.take_hold()
    with pytest.raises(IllegalTransitionError, match="held"):
        model.begin_eviction()
    with pytest.raises(IllegalTransitionError, match="held"):
        model.begin_release(None)


def written_attributes(source):
    """The attributes that this code assigns, or assigns an item of, on anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self":
                yield target.attr


def test_no_other_code_in_the_worker_writes_the_fields_of_an_entry():
    assert list(written_attributes("model.holds += 1; self.model.queued[stage] = 0")) == ["holds", "queued"]
    fields = {field.name for field in dataclasses.fields(ModelEntry)}
    folder = Path(worker.__file__).parent
    for file in set(folder.rglob("*.py")) - {folder / "adapters/files.py"}:  # an adapter's entry has the same names
        assert not fields.intersection(written_attributes(file.read_text())), file

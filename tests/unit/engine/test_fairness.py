"""The policy by which requests share a runner, as tables."""

import pytest

from quartet_server.engine.fairness import Applicant, Demand, Rows, Turn, donors, next_turn, share_step


@pytest.mark.parametrize(
    ("applicants", "turn"),
    [
        pytest.param([Applicant(0, False, 9), Applicant(0, False, 9)], Turn(0, None), id="equals keep their order"),
        pytest.param([Applicant(3, True, 1), Applicant(0, False, 9)], Turn(1, None), id="the fewest places first"),
        pytest.param([Applicant(0, False, 1), Applicant(0, True, 9)], Turn(1, None), id="then the resumed"),
        pytest.param([Applicant(0, False, 9, 5), Applicant(0, False, 4)], Turn(0, 1), id="the short pass"),
        pytest.param([Applicant(0, False, 9, 6), Applicant(0, False, 4)], Turn(0, None), id="but not for ever"),
    ],
)
def test_whose_turn_it_is(applicants, turn):
    assert next_turn(applicants) == turn


@pytest.mark.parametrize(
    ("places", "expected"),
    [({"a": 1, "b": 1}, []), ({"a": 2, "b": 4}, ["b", "b", "a", "b"]), ({"a": 4, "new": 2}, ["a"]), ({"new": 5}, [])],
)
def test_places_are_taken_from_those_with_the_most(places, expected):
    assert donors(places, "new") == expected


def prompt(rows):
    return Demand(Rows(0, rows), begun=False)


def streams(count):
    return Demand(Rows(count, 0), begun=True)


@pytest.mark.parametrize(
    ("demands", "shares"),
    [
        pytest.param([prompt(2000)], [(0, 96)], id="a prompt alone has the step"),
        pytest.param([streams(64)], [(64, 0)], id="and so have many choices"),
        pytest.param([prompt(500), prompt(500)], [(0, 96), (0, 0)], id="equals keep their order"),
        pytest.param([prompt(2000), prompt(900), prompt(200)], [(0, 24), (0, 0), (0, 72)], id="oldest and shortest"),
        pytest.param([prompt(2000), prompt(20)], [(0, 20), (0, 20)], id="a first token cuts a long prompt's chunk"),
        pytest.param([streams(63), streams(1), prompt(20)], [(20, 0), (1, 0), (0, 20)], id="and many choices"),
        pytest.param([prompt(2000), prompt(2)], [(0, 6), (0, 2)], id="but not below what is cheap"),
    ],
)
def test_how_a_step_is_shared(demands, shares):
    assert share_step(demands, prompt_budget=96, cheap_rows=6) == shares

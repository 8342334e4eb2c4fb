"""The forecast of answers' lengths, and of the KV that they hold together."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_server.engine.generation.forecast import AnswerLengths, Forecast, peak_tokens


@given(st.lists(st.builds(Forecast, st.integers(0, 50), st.integers(0, 30)), max_size=12))
def test_the_peak_is_the_most_held_at_any_step(forecasts):
    def held_at(step):
        return sum(forecast.held + step for forecast in forecasts if forecast.growth >= step)

    assert peak_tokens(forecasts) == max(held_at(step) for step in range(31))


@pytest.mark.parametrize(
    ("finished", "produced", "expected"),
    [
        ([], 0, 2048),
        ([48], 0, 1048),
        ([48, 48], 0, 648),
        ([1] * 200, 0, 64),
        ([1] * 200, 995, 1095),
        ([100] * 1000 + [1090], 0, 140),
    ],
    ids=["start", "half", "then 0.4", "floor", "past the forecast", "least weight"],
)
def test_the_forecast_follows_finished_answers(finished, produced, expected):
    lengths = AnswerLengths()
    for length in finished:
        lengths.observe(length)
    assert lengths.expected(produced) == expected

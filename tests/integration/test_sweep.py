"""No architecture of transformers' gives a wrong answer, and the manual says what each gives."""

import pytest

from tests.sweep.architectures import MARK, PAGE, WRONG, counted_types, sweep, tables


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_every_architecture_is_equal_or_refused_as_the_manual_says():
    outcomes = dict(sweep(counted_types()))
    assert {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict == WRONG} == {}
    assert tables(outcomes) == PAGE.read_text().partition(MARK)[2]

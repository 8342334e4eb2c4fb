"""No architecture of transformers' gives a wrong answer, and the manual says what each gives."""

import pytest

from tests.sweep.architectures import (
    CAUSAL_TITLE,
    EQUAL,
    IMAGE_TEXT_TITLE,
    MARK,
    PAGE,
    WRONG,
    counted_types,
    groups,
    sweep,
    tables,
)

LEAST_EQUAL = {CAUSAL_TITLE: 0.9, IMAGE_TEXT_TITLE: 0.7}


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_every_architecture_is_equal_or_refused_as_the_manual_says():
    findings = dict(sweep(counted_types()))
    assert {name: found.overall.detail for name, found in findings.items() if found.overall.verdict == WRONG} == {}
    assert tables(findings) == PAGE.read_text().partition(MARK)[2]
    for title, share in LEAST_EQUAL.items():
        verdicts = [outcome.verdict for outcome in groups(findings)[title].values()]
        assert verdicts.count(EQUAL) >= share * len(verdicts), title

"""The CRD and the reference, which are generated from the spec."""

import pytest

from quartet_operator.spec.generate import generated_files
from tests.unit.operator.specs import REPOSITORY


@pytest.mark.parametrize("path", generated_files(), ids=str)
def test_generated_files_are_fresh(path):
    assert (REPOSITORY / path).read_text() == generated_files()[path], "run `make generate`"

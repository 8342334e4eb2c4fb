"""Kubernetes quantities."""

import pytest

from quartet_operator.spec.quantity import whole


@pytest.mark.parametrize(
    ("quantity", "number"), [(3, 3), ("2Gi", 2 << 30), ("0.5Mi", 1 << 19), ("2G", 2 * 10**9), ("1500m", 2), ("1.0", 1)]
)
def test_quantities_round_up(quantity, number):
    assert whole(quantity) == number

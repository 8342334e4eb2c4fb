import json

from hypothesis import given
from hypothesis import strategies as st

from quartet_server.gateway.http.json_pieces import json_fragments

TEXTS = st.sampled_from(["", "a", '"', "猫"])
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=12,
)


def with_iterators(value):
    if isinstance(value, dict):
        return {key: with_iterators(item) for key, item in value.items()}
    return map(with_iterators, value) if isinstance(value, list) else value


@given(VALUES)
def test_the_fragments_join_to_the_value(value):
    assert json.loads(b"".join(json_fragments(with_iterators(value)))) == value

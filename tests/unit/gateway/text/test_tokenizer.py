import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet_server.gateway.text.tokenizer import ModelTokenizer
from tests.unit.gateway.tokenizers_for_tests import CONTROLS, byte_level, sentence_piece

FRAGMENTS = [*CONTROLS, "<", "<|", "end", "|>", "<im", "age>", ">", " ", "\n", "ab", "7", "日", "＜image＞"]


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def pair(request):
    """The library's tokenizer, set to read control tokens as text, and the gateway's."""
    plain = request.param()
    model_tokenizer = ModelTokenizer(plain.to_str())
    plain.encode_special_tokens = True
    return plain, model_tokenizer


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join), max_size=4), st.booleans())
def test_quoted_parts_tokenise_as_their_plain_characters(pair, parts, trimmed):
    plain, model_tokenizer = pair
    show = str.strip if trimmed else str
    quoted = "".join(show(model_tokenizer.quote(part)) for part in parts)
    assert model_tokenizer.encode(quoted) == plain.encode("".join(map(show, parts))).ids


def test_the_templates_own_control_tokens_still_count(pair):
    plain, model_tokenizer = pair
    ids = model_tokenizer.encode("<|start|>" + model_tokenizer.quote("<|end|>") + "<|end|>")
    assert [token for token in ids if not model_tokenizer.has_text(token)] == [*map(plain.token_to_id, CONTROLS[:2])]
    assert model_tokenizer.decode(ids) == "<|end|>"


def test_an_image_token_is_a_control_token_even_if_it_is_not_special():
    tokenizer = byte_level()
    tokenizer.add_tokens(["<picture>"])
    model_tokenizer = ModelTokenizer(tokenizer.to_str(), "<picture>")
    assert model_tokenizer.encode(model_tokenizer.quote("<picture>")) == byte_level().encode("<picture>").ids


def test_a_tokenizer_saved_with_truncation_and_padding_does_neither():
    tokenizer = byte_level()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    assert ModelTokenizer(tokenizer.to_str()).encode("1 2 3") == byte_level().encode("1 2 3").ids

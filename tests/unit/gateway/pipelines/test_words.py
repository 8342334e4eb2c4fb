"""Splitting Whisper's own tokens into words, against transformers."""

import pytest
import transformers
from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

from quartet_server.gateway.pipelines.repetition import repeated_tokens
from quartet_server.gateway.pipelines.words import split_words
from tests.support.deployment import WHISPER

THAI = (
    "เมื่อวานนี้ฉันไปตลาดกับแม่เพื่อซื้อผักและผลไม้สำหรับทำอาหารเย็น แม่ค้าบอกว่าวันนี้มะม่วงราคาถูกกว่าเมื่อวาน "
    "เราจึงซื้อมาสองกิโลกรัมและเดินกลับบ้านด้วยกัน"
)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.WhisperTokenizer.from_pretrained(WHISPER)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("english", ' He said, "Don\'t (ever) go!" - a well-known 3.5% rule... [sic]'),
        ("english", '. Odd  spacing ( " ends -'),
        ("spanish", " ¿Qué pasó? ¡Ñandú 🦤, señor!"),
        ("korean", " 안녕하세요, 뷁 세계."),
        ("chinese", "你好。龘靐是“罕见”的字、对吗"),
        ("thai", THAI),
    ],
)
@pytest.mark.parametrize("cut", [slice(None), slice(1, -3)], ids=["whole", "cut"])
def test_words_are_those_of_transformers(tokenizer, language, text, cut):
    tokens = tokenizer.encode(text, add_special_tokens=False)[cut]
    words, _, indices = _combine_tokens_into_words(tokenizer, tokens, language)
    expected = [(word, own[0], own[-1]) for word, own in zip(words, indices, strict=True)]
    assert split_words(tokens, tokenizer.decode, language) == expected


def test_a_script_of_three_bytes_a_letter_loops_only_when_it_repeats(tokenizer):
    assert not repeated_tokens(tokenizer.encode(THAI, add_special_tokens=False), tokenizer.decode)
    assert repeated_tokens(tokenizer.encode(THAI + THAI[:20] * 8, add_special_tokens=False), tokenizer.decode)

"""A transcript's words: which tokens make one, by the rules that transformers follows, and what stands between two."""

from collections.abc import Callable, Iterator, Sequence
from string import punctuation
from typing import NamedTuple

import regex

_UNSPACED_LANGUAGES = frozenset({"chinese", "japanese", "thai", "lao", "myanmar", "cantonese"})
_UNSPACED_LETTER = regex.compile(
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_OPENING_MARKS = "\"'“¡¿([{-"
_CLOSING_MARKS = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_REPLACEMENT = "\ufffd"  # what part of a character decodes as


class WordTokens(NamedTuple):
    """A word with the space before it and its punctuation, and the indices of its first and last token."""

    text: str
    first: int
    last: int

    def followed_by(self, other: "WordTokens") -> "WordTokens":
        return WordTokens(self.text + other.text, self.first, other.last)


def split_words(tokens: Sequence[int], decode: Callable[[Sequence[int]], str], language: str) -> list[WordTokens]:
    """In a language that is written without spaces, each run of tokens that makes whole characters is a word."""
    words: list[WordTokens] = []
    for piece in _whole_characters(tokens, decode):
        begins_word = language in _UNSPACED_LANGUAGES or piece.text.startswith(" ") or piece.text.strip() in punctuation
        words.append(piece if begins_word or not words else words.pop().followed_by(piece))
    return _with_closing_marks(_with_opening_marks(words))


def separator(before: str, after: str) -> str:
    """Returns what joins two texts: a space, unless the nearest letter of either is of a script that uses none."""
    letters = (next(filter(str.isalpha, side), "") for side in (before[::-1], after))
    return "" if not before or any(map(_UNSPACED_LETTER.match, letters)) else " "


def _whole_characters(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> Iterator[WordTokens]:
    rest = decode(tokens)
    first = 0
    for last in range(len(tokens)):
        text = decode(tokens[first : last + 1])
        if _REPLACEMENT not in text or rest.startswith(text) or last == len(tokens) - 1:
            yield WordTokens(text, first, last)
            rest = rest[len(text) :]
            first = last + 1


def _with_opening_marks(words: list[WordTokens]) -> list[WordTokens]:
    backwards: list[WordTokens] = []
    for word in reversed(words):
        opens = backwards and word.text.startswith(" ") and word.text.strip() in _OPENING_MARKS
        backwards.append(word.followed_by(backwards.pop()) if opens else word)
    return backwards[::-1]


def _with_closing_marks(words: list[WordTokens]) -> list[WordTokens]:
    joined: list[WordTokens] = []
    for word in words:
        closes = joined and not joined[-1].text.endswith(" ") and word.text in _CLOSING_MARKS
        joined.append(joined.pop().followed_by(word) if closes else word)
    return joined

"""Cutting text into the pieces that are spoken one at a time."""

import re
from collections.abc import Callable, Iterator

MOST_CHARACTERS = 250

_END = re.compile(
    r"""[.!?\u2026]+["'\u201d\u2019\u00bb)\]*]*\s+(?=\S)|[\u3002\uff01\uff1f]+(?=[^\u3002\uff01\uff1f])|\n\s*(?=\S)"""
)
_GOES_ON = re.compile(r"(\b(Mr|Mrs|Ms|Dr|Prof|St|vs|No|e\.g|i\.e|[A-HJ-Z])|^\s*\d+)\.$")
_CUTS = [re.compile(pattern) for pattern in (r"[,;:\u2013\u2014]\s+|[\uff0c\uff1b\u3001]", r"\s+", r"(?s).")]


class Sentences:
    """Of a text that is still arriving. They are the same however it is cut on the way."""

    def __init__(self) -> None:
        self._held = ""
        self._searched = 0

    def push(self, text: str) -> list[str]:
        self._held += text
        sentences = []
        while end := _END.search(self._held, self._searched):
            sentence, following = self._held[: end.end()], self._held[end.end()]
            mid_sentence = following.islower() or ("\n" not in end[0] and _GOES_ON.search(sentence.rstrip()))
            self._searched = end.end() if mid_sentence else 0
            if not mid_sentence:
                sentences.append(sentence)
                self._held = self._held[end.end() :]
        return _spoken(sentences)

    def rest(self) -> list[str]:
        return _spoken([self._held])


def sentences_of(text: str) -> list[str]:
    return (sentences := Sentences()).push(text) + sentences.rest()


def pieces_of(sentences: list[str], fits: Callable[[str], bool], join: bool) -> list[str]:
    """Each fits. A sentence that does not is cut at the clause, or else the word, that is nearest to its middle."""
    pieces: list[str] = []
    for piece in _spoken([piece for sentence in sentences for piece in _halved(sentence, fits)]):
        if join and pieces and fits(longer := f"{pieces[-1]} {piece}"):
            pieces[-1] = longer
        else:
            pieces.append(piece)
    return pieces


def _halved(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    if len(text) < 2 or fits(text):
        yield text
        return
    places = next(filter(None, ([it.end() for it in cut.finditer(text[:-1])] for cut in _CUTS)))
    middle = min(places, key=lambda place: abs(2 * place - len(text)))
    yield from _halved(text[:middle], fits)
    yield from _halved(text[middle:], fits)


def _spoken(pieces: list[str]) -> list[str]:
    return [" ".join(piece.split()) for piece in pieces if any(map(str.isalnum, piece))]

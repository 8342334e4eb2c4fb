"""Cutting text into sentences, and those into utterances, which are the texts that are spoken one at a time."""

import re
from collections.abc import Callable, Iterator

MAX_UTTERANCE_CHARACTERS = 250

# Each alternative needs the next character to have arrived, so that an end is found whole however the text is cut.
# A run of stops is tried only from its first, or a long one would take the square of its length.
_SENTENCE_END = re.compile(
    # A stop, any closing quotes or brackets, and a space.
    r"""(?<![.!?\u2026])[.!?\u2026]+["'\u201d\u2019\u00bb)\]*]*\s+(?=\S)"""
    # A Chinese or Japanese stop, which no space follows.
    r"|(?<![\u3002\uff01\uff1f])[\u3002\uff01\uff1f]+(?=[^\u3002\uff01\uff1f])"
    r"|\n\s*(?=\S)"
)
_CLAUSE_END = re.compile(rf"{_SENTENCE_END.pattern}|(?P<clause>[,;:\u2013\u2014]\s+(?=\S)|[\uff0c\uff1b\u3001])")
# A title, an abbreviation, or an initial other than "I".
_ABBREVIATION = re.compile(r"\b(Mr|Mrs|Ms|Dr|Prof|St|vs|No|e\.g|i\.e|[A-HJ-Z])\.$")
_ITEM_NUMBER = re.compile(r"\s*+\d++\.")
# Where a long sentence may be cut, the best first: after a clause, after a word, anywhere.
_BREAKS = [re.compile(pattern) for pattern in (r"[,;:\u2013\u2014]\s+|[\uff0c\uff1b\u3001]", r"\s+", r"(?s).")]


class SentenceSplitter:
    """Finds the sentences of a text that is still arriving. They are the same however it is cut on the way."""

    def __init__(self, from_first_clause: bool = False) -> None:
        """With `from_first_clause`, the first sentence is cut in two, so that speech can begin sooner."""
        self._end = _CLAUSE_END if from_first_clause else _SENTENCE_END
        self._held = ""
        self._search_from = 0

    def push(self, text: str) -> list[str]:
        """Returns the sentences that this text completes."""
        return speakable(self.cut(text))

    def cut(self, text: str) -> list[str]:
        """Is like `push`, but leaves the sentences as they were written."""
        self._held += text
        sentences = []
        # No end lies within the spaces at the end, and each line break among them would be a start to try.
        while end := self._end.search(self._held, self._search_from, len(self._held.rstrip()) + 1):
            sentence = self._held[: end.end()]
            following = self._held[end.end() :]
            is_abbreviation = "\n" not in end[0] and _lacks_full_stop(sentence.rstrip())
            if end.lastgroup != "clause" and (following[0].islower() or is_abbreviation):
                self._search_from = end.end()
            else:
                sentences.append(sentence)
                self._held = following
                self._search_from = 0
                if any(map(str.isalnum, sentence)):
                    self._end = _SENTENCE_END
        return sentences

    @property
    def held(self) -> str:
        return self._held

    def rest(self) -> list[str]:
        """Returns the last sentence, if there is one, once the text has ended."""
        return speakable([self._held])


def _lacks_full_stop(sentence: str) -> bool:
    """Tells whether the last stop is that of an abbreviation, or of the number of a list's item."""
    return bool(_ABBREVIATION.search(sentence, len(sentence) - len("Prof.")) or _ITEM_NUMBER.fullmatch(sentence))


def sentences_of(text: str) -> list[str]:
    splitter = SentenceSplitter()
    return splitter.push(text) + splitter.rest()


def utterances_of(sentences: list[str], fits: Callable[[str], bool], join: bool) -> list[str]:
    """Cuts the sentences that do not fit. With `join`, neighbours that fit together become one utterance."""
    utterances: list[str] = []
    for fragment in speakable([fragment for sentence in sentences for fragment in _halved(sentence, fits)]):
        if join and utterances:
            joined = f"{utterances[-1]} {fragment}"
            if fits(joined):
                utterances[-1] = joined
                continue
        utterances.append(fragment)
    return utterances


def _halved(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Cuts a text at the clause, or else the word, that is nearest to its middle, until every fragment fits."""
    if len(text) < 2 or fits(text):
        yield text
        return
    for pattern in _BREAKS:
        places = [match.end() for match in pattern.finditer(text[:-1])]
        if places:
            break
    middle = min(places, key=lambda place: abs(2 * place - len(text)))
    yield from _halved(text[:middle], fits)
    yield from _halved(text[middle:], fits)


def speakable(texts: list[str]) -> list[str]:
    """Drops the texts that have no letter or digit, and evens out the white space in the others."""
    return [" ".join(text.split()) for text in texts if any(map(str.isalnum, text))]

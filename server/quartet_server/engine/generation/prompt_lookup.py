"""Prompt lookup: guessing that an answer goes on as its last few tokens did the time before."""

from array import array

LONGEST_MATCH, SHORTEST_MATCH = 4, 2
MOST_GUESSED, LONGEST_REST = 8, 64


class NgramProposer:
    """Of one sequence. Right guesses make the next longer, and each wholly wrong one doubles the rest that follows."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._length = 2
        self._misses = self._rest = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        self._rest -= 1
        if self._rest >= 0 or most < 1:
            return []
        text, size = self._text, array("i").itemsize
        text += array("i", tokens[len(text) // size :]).tobytes()
        for count in range(LONGEST_MATCH, SHORTEST_MATCH - 1, -1):
            ending, at = text[-count * size :], len(text) - size
            while (at := text.rfind(ending, 0, at)) > 0 and at % size:  # that one began inside a token
                at += len(ending) - 1
            if at >= 0:
                following = tokens[at // size + count :][: min(most, self._length)]
                return (following * MOST_GUESSED)[: min(most, self._length)]  # a short one is a loop's period
        return []

    def learn(self, guessed: int, right: int) -> None:
        self._length = min(MOST_GUESSED, 2 * self._length) if right == guessed else max(2, right + 1)
        self._misses = 0 if right else self._misses + 1
        self._rest = min(LONGEST_REST, 2**self._misses - 1)

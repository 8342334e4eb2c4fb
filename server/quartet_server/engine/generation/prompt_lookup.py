"""Prompt lookup: proposing that an answer goes on as it did the last time that its latest few tokens occurred."""

from array import array

LONGEST_NGRAM = 4
SHORTEST_NGRAM = 2
MIN_DRAFT_LIMIT = 2
MAX_DRAFT_TOKENS = 8
MAX_SKIPPED_STEPS = 64
_TOKEN_BYTES = array("i").itemsize


class NgramProposer:
    """Proposes draft tokens for one sequence, and adapts to how they fare.

    A draft that is wholly accepted doubles the length of the next. Each draft in a row that is wholly rejected doubles
    the number of steps that go without one.
    """

    def __init__(self) -> None:
        self._packed_tokens = bytearray()
        """The sequence's tokens as bytes, which `rfind` searches far faster than Python could search a list."""
        self._draft_limit = MIN_DRAFT_LIMIT
        self._rejections_in_a_row = 0
        self._steps_to_skip = 0

    def propose(self, tokens: list[int], max_tokens: int) -> list[int]:
        """Returns up to `max_tokens` draft tokens: those that followed the longest match of the sequence's end."""
        self._steps_to_skip -= 1
        if self._steps_to_skip >= 0 or max_tokens < 1:
            return []
        already_packed = len(self._packed_tokens) // _TOKEN_BYTES
        self._packed_tokens += array("i", tokens[already_packed:]).tobytes()
        draft_length = min(max_tokens, self._draft_limit)
        for ngram_length in range(LONGEST_NGRAM, SHORTEST_NGRAM - 1, -1):
            match_start = self._find_earlier(ngram_length)
            if match_start is not None:
                match_end = match_start + ngram_length
                following = tokens[match_end : match_end + draft_length]
                # A match this near the end means that the text loops, and `following` is one period of the loop.
                return (following * MAX_DRAFT_TOKENS)[:draft_length]
        return []

    def record(self, proposed: int, accepted: int) -> None:
        """Takes note of how many tokens of the last draft were accepted."""
        if accepted == proposed:
            self._draft_limit = min(MAX_DRAFT_TOKENS, 2 * self._draft_limit)
        else:
            self._draft_limit = max(MIN_DRAFT_LIMIT, accepted + 1)
        self._rejections_in_a_row = 0 if accepted else self._rejections_in_a_row + 1
        self._steps_to_skip = min(MAX_SKIPPED_STEPS, 2**self._rejections_in_a_row - 1)

    def _find_earlier(self, ngram_length: int) -> int | None:
        """Returns the index of the token at which the sequence's last n-gram most recently occurred before."""
        packed = self._packed_tokens
        ngram = packed[-ngram_length * _TOKEN_BYTES :]
        offset = packed.rfind(ngram, 0, len(packed) - _TOKEN_BYTES)
        while offset > 0 and offset % _TOKEN_BYTES:  # those bytes began inside a token, so look before them
            offset = packed.rfind(ngram, 0, offset + len(ngram) - 1)
        return offset // _TOKEN_BYTES if offset >= 0 else None

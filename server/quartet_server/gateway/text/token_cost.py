"""The memory that tokenising a text takes, which is hundreds of times the text's own, told before it is taken."""

from collections.abc import Sequence
from typing import NamedTuple

from quartet_server.gateway import pools
from quartet_server.gateway.text.tokenizer import ModelTokenizer

LONG_CHARACTERS = 1 << 16
"""A longer text is measured before it is tokenised whole."""
ID_BYTES = 40
"""What a token's id takes in a list."""

# The most that was measured with byte-level BPE and with WordPiece: on spaces, and on texts of a token a byte.
_BYTES_PER_BYTE = 110
_BYTES_PER_TOKEN = 310
_SLICE_CHARACTERS = 1 << 14


class TextSize(NamedTuple):
    """The size of some text, or of as much of it as was read."""

    characters: int
    quoted_bytes: int
    """Its length as the tokenizer is given it."""
    tokens: int

    @property
    def tokenizing_bytes(self) -> int:
        return max(self.quoted_bytes * _BYTES_PER_BYTE, self.tokens * _BYTES_PER_TOKEN)


def presumed_size(texts: Sequence[str]) -> TextSize:
    """Returns a generous size without reading the texts: a token a byte, and three bytes a character beyond ASCII."""
    size = sum(len(text) * (1 if text.isascii() else 3) for text in texts)
    return TextSize(sum(map(len, texts)), size, size)


def measured_size(tokenizer: ModelTokenizer, texts: Sequence[str], most_tokens: int, most_bytes: int) -> TextSize:
    """Tokenises the texts in slices, up to the one that passes `most_tokens`, or `most_bytes` of tokenising them."""
    size = TextSize(0, 0, 0)
    for text in texts:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            pools.stop_if_abandoned()
            text_slice = text[start : start + _SLICE_CHARACTERS]
            size = TextSize(
                size.characters + len(text_slice),
                size.quoted_bytes + len(tokenizer.quote(text_slice).encode()),
                size.tokens + len(tokenizer.encoding(text_slice)),
            )
            if size.tokens > most_tokens or size.tokenizing_bytes > most_bytes:
                return size
    return size

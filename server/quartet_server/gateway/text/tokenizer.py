"""A model's tokenizer, changed so that what users write can never become a control token.

A tokenizer first cuts out its control tokens, then normalises what is between them, and then tokenises that. `quote`
puts a mark inside each control token that a user spelt, so that the first step misses it, and the second step takes
the mark out again. The whole prompt is therefore tokenised in one piece, and no boundary moves.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from tokenizers import Tokenizer

# Digits pass unchanged through a template's filters, and nobody can send a mark that they cannot guess.
_MARK = "".join(secrets.choice("0123456789") for _ in range(24))
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary spells these bytes as themselves, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class ChatTokenizer:
    def __init__(self, definition: str, *media_tokens: str | None) -> None:
        # Raw, because the merges would take several times the tokenizer's own memory as Python objects.
        sections: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(sections["added_tokens"])
        controls = [token for token in added if token["special"] or token["content"] in media_tokens]
        for token in controls:
            token["normalized"] = False
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        normalizers = filter(None, [unmark, msgspec.json.decode(sections["normalizer"])])
        sections.update(
            added_tokens=added,
            normalizer={"type": "Sequence", "normalizers": list(normalizers)},
            truncation=None,
            padding=None,
        )
        self._tokenizer = Tokenizer.from_buffer(msgspec.json.encode(sections))
        self._special = frozenset(token["id"] for token in added if token["special"])
        self._added = frozenset(token["id"] for token in added)
        self._byte_level = b'"ByteLevel"' in bytes(sections["decoder"])
        self._spelt = _control_starts([token["content"] for token in controls])

    def quote(self, text: str) -> str:
        return self._spelt.sub(lambda start: start[0] + _MARK, text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.side(text).ids
        return ids

    def side(self, text: str) -> Any:
        """One text of an input, as an encoding that can be measured and cut."""
        # Unlike `encode`, this one lets other threads run.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0]

    def framing(self, pair: bool) -> int:
        count: int = self._tokenizer.num_special_tokens_to_add(pair)
        return count

    def framed(self, *sides: Any) -> tuple[list[int], list[int]]:
        """The ids of one side or two with the tokens that the model wants around them, and their types."""
        whole = self._tokenizer.post_process(*sides)
        return whole.ids, whole.type_ids

    def encode_words(self, text: str) -> list[int]:
        """With none of the added tokens. Whisper's timestamps are among them, and are not marked as special."""
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(self._tokenizer.normalizer.normalize_str(text))
        return [token.id for word, _ in words for token in self._tokenizer.model.tokenize(word)]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """Which may be part of a character. Some tokenizers drop a space from the `first` token of a text."""
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return spelling.encode()
        if self._byte_level:
            return bytes(_BYTES[letter] for letter in spelling)
        if _BYTE_TOKEN.fullmatch(spelling):
            return bytes([int(spelling[3:5], 16)])
        alone = self.decode([token])
        return (alone if first else self.decode([token, token])[len(alone) :]).encode()

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the rows that pad a model's output beyond its vocabulary."""
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def added_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token if token in self._added else None

    def is_raw_byte(self, token: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "") is not None


def _control_starts(controls: Sequence[str]) -> re.Pattern[str]:
    """Matches a control token's first character, also where the text breaks off and the next part could finish it."""
    tree: dict[str, Any] = {}
    for control in controls:
        node = tree
        for character in control:
            node = node.setdefault(character, {})
        node[""] = {}

    def rest(node: dict[str, Any]) -> str:
        if "" in node:
            return ""
        branches = [re.escape(character) + rest(child) for character, child in node.items()]
        return "(?:" + "|".join([*branches, r"\s*+\Z"]) + ")"  # templates trim the spaces at a part's end

    return re.compile("|".join(f"{re.escape(first)}(?={rest(node)})" for first, node in tree.items()) or "(?!)")

"""A model's tokenizer, changed so that what users write can never become a control token.

A tokenizer first cuts out its control tokens, then normalises what is between them, and then tokenises that. `quote`
puts a guard, a secret string, inside each control token that a user spelt, so that the first step misses it, and the
second step takes the guard out again. The whole prompt is therefore tokenised at once, and no boundary moves.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import msgspec
from tokenizers import Tokenizer

# Digits pass unchanged through a template's filters, and nobody can send a guard that they cannot guess.
_GUARD = "".join(secrets.choice("0123456789") for _ in range(24))
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_MOST_FIXED_TEXTS = 1 << 14

# A byte-level vocabulary spells these bytes as themselves, and the others, in order, from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
_BYTE_OF_LETTER = {
    **{chr(byte): byte for byte in _VISIBLE_BYTES},
    **{chr(0x100 + number): byte for number, byte in enumerate(_OTHER_BYTES)},
}


class ModelTokenizer:
    """A model's tokenizer, with the quoting that keeps users' text apart from control tokens."""

    def __init__(self, definition: str, *extra_controls: str | None, markers: Collection[str] = ()) -> None:
        """`extra_controls` are control tokens, such as an image's, that the definition may not mark as special.

        `markers`, such as `<tool_call>`, are not special either, and a model's own text may hold them.
        """
        # Raw, because the merges would take several times the tokenizer's own memory as Python objects.
        sections: dict[str, Any] = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(sections["added_tokens"])
        controls = [token for token in added if token["special"] or token["content"] in extra_controls]
        for token in [*controls, *(token for token in added if token["content"] in markers)]:
            token["normalized"] = False
        remove_guard = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        normalizers = filter(None, [remove_guard, msgspec.json.decode(sections["normalizer"])])
        sections.update(
            added_tokens=added,
            normalizer={"type": "Sequence", "normalizers": list(normalizers)},
            truncation=None,
            padding=None,
        )
        self._tokenizer = Tokenizer.from_buffer(msgspec.json.encode(sections))
        self._special = frozenset(token["id"] for token in added if token["special"])
        self._added = frozenset(token["id"] for token in added)
        self._added_by_text = {token["content"]: token["id"] for token in added if token["content"].strip()}
        self._special_texts = {token["id"]: token["content"] for token in added if token["special"]}
        self._byte_level = b'"ByteLevel"' in bytes(sections["decoder"])
        self._has_fixed_texts = (msgspec.json.decode(sections["decoder"]) or {}).get("type") == "ByteLevel"
        self._fixed_texts: dict[int, str] = {}
        # One of the extra ones may be no token at all, as SmolVLM2's `<video>` is not.
        spellings = [*(token["content"] for token in controls), *filter(None, extra_controls)]
        self._control_start = _control_starts(spellings)
        self._marker_start = _control_starts([*spellings, *markers]) if markers else self._control_start

    def quote(self, text: str, keeps_markers: bool = False) -> str:
        """Returns a text that is tokenised as its plain characters, whatever control tokens it spells."""
        starts = self._control_start if keeps_markers else self._marker_start
        return starts.sub(lambda start: start[0] + _GUARD, text)

    def encode(self, text: str) -> list[int]:
        """Returns a text's ids, with no special tokens added around them."""
        ids: list[int] = self.encoding(text).ids
        return ids

    def encoding(self, text: str) -> Any:
        """Returns a text as the library's `Encoding`, which can be measured and truncated."""
        # Unlike the library's `encode`, this one lets other threads run.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0]

    def beginning(self, quoted: str, tokens: int) -> str:
        """Returns as much of a quoted text as its first tokens cover, quoted."""
        (encoding,) = self._tokenizer.encode_batch([quoted], add_special_tokens=False)
        if len(encoding) <= tokens:
            return quoted
        end = encoding.offsets[tokens - 1][1]
        guard = quoted.find(_GUARD, max(end - len(_GUARD) + 1, 0), end + len(_GUARD) - 1)  # one that the cut is inside
        return self.quote(quoted[: end if guard < 0 else guard].replace(_GUARD, ""))

    def special_token_count(self, pair: bool) -> int:
        """Returns how many tokens `add_special_tokens` puts around one text, or around a pair."""
        count: int = self._tokenizer.num_special_tokens_to_add(pair)
        return count

    def add_special_tokens(self, *encodings: Any) -> tuple[list[int], list[int]]:
        """Returns the ids of one text or two with the tokens that the model wants around them, and their types."""
        whole = self._tokenizer.post_process(*encodings)
        return whole.ids, whole.type_ids

    def encode_words(self, text: str) -> list[int]:
        """Encodes with none of the added tokens. Whisper's timestamps are among them, and are not marked special."""
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(self._tokenizer.normalizer.normalize_str(text))
        return [token.id for word, _ in words for token in self._tokenizer.model.tokenize(word)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def fixed_text(self, token: int) -> str:
        """Returns a token's text if that is the same after any whole character, and otherwise "". This is quick."""
        text = self._fixed_texts.get(token)
        if text is None:
            text = self.decode([token]) if self._has_fixed_texts else ""
            if "\ufffd" in text:
                text = ""
            if len(self._fixed_texts) < _MOST_FIXED_TEXTS:
                self._fixed_texts[token] = text
        return text

    def spelling(self, token: int) -> str | None:
        """Returns a token as the vocabulary lists it, or None if there is no such token."""
        spelling: str | None = self._tokenizer.id_to_token(token)
        return spelling

    def token_bytes(self, token: int, first: bool = False) -> bytes:
        """Returns a token's bytes, which may be part of a character. A text's `first` token may lose a space."""
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return spelling.encode()
        if self._byte_level:
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        if _BYTE_TOKEN.fullmatch(spelling):
            return bytes([int(spelling[3:5], 16)])
        alone = self.decode([token])
        if first:
            return alone.encode()
        return self.decode([token, token])[len(alone) :].encode()

    def has_text(self, token: int) -> bool:
        """Returns False for special tokens, and for the rows that pad a model's output beyond its vocabulary."""
        if self._fixed_texts.get(token):
            return True
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def added_token(self, text: str) -> int | None:
        """Returns the id of the added token that has this text, if there is one."""
        token: int | None = self._tokenizer.token_to_id(text)
        return token if token in self._added else None

    def split_at_added(self, text: str) -> list[str | int]:
        """Cuts a template's own text at the added tokens in it, each of which becomes its id."""
        pieces = self._added_token.split(text)
        return [self._added_by_text[piece] if place % 2 else piece for place, piece in enumerate(pieces) if piece]

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        longest_first = sorted(self._added_by_text, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def special_tokens(self, texts: Iterable[str] | None = None) -> dict[int, str]:
        """Returns the special tokens that these texts spell, or all of them, each with its text."""
        if texts is None:
            return self._special_texts
        ids = (piece for text in texts for piece in self.split_at_added(text) if isinstance(piece, int))
        return {token: self._special_texts[token] for token in ids if token in self._special}

    def is_raw_byte(self, token: int) -> bool:
        """Says whether the token is one of the bytes that SentencePiece falls back to, such as `<0xE6>`."""
        return _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "") is not None


class _Definition(msgspec.Struct):
    added_tokens: list[dict[str, Any]]


def plain_added_tokens(definition: str) -> list[str]:
    """Returns the added tokens of a tokenizer that are not marked as special."""
    added = msgspec.json.decode(definition, type=_Definition).added_tokens
    return [token["content"] for token in added if not token["special"]]


def _control_starts(controls: Sequence[str]) -> re.Pattern[str]:
    """Matches a control token's first character, also where the text breaks off and the next part could finish it."""
    trie: dict[str, Any] = {}  # by character, with "" for the end of a control token
    for control in controls:
        node = trie
        for character in control:
            node = node.setdefault(character, {})
        node[""] = {}

    def rest(node: dict[str, Any]) -> str:
        """Returns the pattern for what follows a node: the rest of a control token, or the end of the text."""
        if "" in node:
            return ""
        branches = [re.escape(character) + rest(child) for character, child in node.items()]
        return "(?:" + "|".join([*branches, r"\s*+\Z"]) + ")"  # templates trim the spaces at a part's end

    starts = [f"{re.escape(first)}(?={rest(node)})" for first, node in trie.items()]
    return re.compile("|".join(starts) or "(?!)")  # with no control tokens, it matches nothing

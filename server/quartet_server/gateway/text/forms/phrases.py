"""The fixed texts that a template writes around the parts of an answer, cut into atoms so that they can be compared."""

from enum import Enum

import regex

SPACE = r"\s{0,64}+"
"""Models space their markup freely. The bound keeps a long run of spaces from being read again and again."""


class Blank(Enum):
    """A place in a phrase that each call fills in its own way. The value is a pattern for what may stand there."""

    NAME = r"[-\w.:]{1,128}"
    ID = r"[-\w.:]{1,64}"
    NUMBER = r"[0-9]{1,4}"


Phrase = tuple[str | Blank, ...]

_MARKER = regex.compile(r"<[^<>\s]{1,48}>|\[/?[A-Z_]{2,32}\]")
_ATOM = regex.compile(rf"{_MARKER.pattern}|\s+|[^\W\d]+|[0-9]+|.", regex.DOTALL)


def phrase(text: str, blanks: dict[str, Blank] | None = None) -> Phrase:
    """Cuts a text into markers, words, runs of white space and single signs. Numbers and `blanks` become blanks."""
    blanks = blanks or {}
    atoms: list[str | Blank] = []
    for piece in regex.split(f"({'|'.join(blanks)})", text) if blanks else [text]:
        found = [piece] if piece in blanks else _ATOM.findall(piece)
        atoms += [Blank.NUMBER if atom.isdigit() else blanks.get(atom, atom) for atom in found]
    return tuple(atoms)


def is_marker(atom: str | Blank) -> bool:
    return isinstance(atom, str) and bool(_MARKER.fullmatch(atom))


def is_space(atom: str | Blank) -> bool:
    return isinstance(atom, str) and atom.isspace()


def stripped(atoms: Phrase) -> Phrase:
    """Returns a phrase without the white space at its ends."""
    solid = [place for place, atom in enumerate(atoms) if not is_space(atom)]
    return atoms[solid[0] : solid[-1] + 1] if solid else ()


def common_start(first: Phrase, *others: Phrase) -> Phrase:
    for length, atoms in enumerate(zip(first, *others, strict=False)):
        if len(set(atoms)) > 1:
            return first[:length]
    return first[: min(map(len, (first, *others)))]


def common_end(*phrases: Phrase) -> Phrase:
    return common_start(*(atoms[::-1] for atoms in phrases))[::-1]


def without_end(atoms: Phrase, end: Phrase) -> Phrase:
    """Takes off as much of `end` as the phrase ends with."""
    return atoms[: len(atoms) - len(common_end(atoms, end))]


def after(atoms: Phrase, part: Phrase) -> Phrase:
    """Returns what follows the last occurrence of `part`, or the whole phrase if there is none."""
    ends = [end for end in range(len(part), len(atoms) + 1) if atoms[end - len(part) : end] == part]
    return atoms[ends[-1] :] if part and ends else atoms


def text_of(atoms: Phrase, name: str = "") -> str:
    """Writes a phrase out, for a call to the tool of this name."""
    filled = {Blank.NAME: name, Blank.ID: "call00000", Blank.NUMBER: "0"}
    return "".join(filled[atom] if isinstance(atom, Blank) else atom for atom in atoms)


def pattern_of(atoms: Phrase, *, optional: bool = False) -> str:
    """Returns a pattern for a phrase, with any white space before each atom. With `optional`, any may be missing."""
    solid = (atom.value if isinstance(atom, Blank) else regex.escape(atom) for atom in atoms if not is_space(atom))
    return "".join(f"(?:{SPACE}{atom})?" if optional else SPACE + atom for atom in solid)

"""One file, sheet or data set as it was read: its labelled texts, and an account of everything else."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import lru_cache
from typing import NamedTuple

from jobs.wording import quoted

Place = int | str  # a line, row or record number, or a file's name

_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_ITEM = re.compile(r"""'[^']*+'|"[^"]*+"|\d++""")
_WRITTEN_LIST = re.compile(rf"\[(?:\s*+(?:{_LIST_ITEM.pattern}),?)*+\s*\]")


class SourceRow(NamedTuple):
    place: Place
    text: str
    label: str
    prompt: str
    pair: str


@dataclass
class Source:
    name: str
    facts: list[str]  # how it was read: format, encoding, separator, columns
    unit: str = "line"
    label: str | None = None  # the class of every text, where the source has only one
    entries: list[SourceRow] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    examples: dict[str, str] = field(default_factory=dict)  # by reason
    notices: list[str] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)  # keys that would change what its answers mean
    used: set[str] = field(default_factory=set)  # the options that apply to it

    def add(self, place: Place, text: object, label: object = None, prompt: str = "", pair: str = "") -> None:
        """Add a row from its text and label cells, which may be of any type. An unusable row is counted as skipped."""
        text = _joined_pieces(text)
        is_nested = isinstance(text, list | dict) or isinstance(label, dict)
        text = cell_text(text).strip()
        labels = _labels(label if self.label is None else self.label)
        if is_nested:
            self.skip("nested values", place, text)
        elif not text:
            self.skip("no text", place, text)
        elif not labels:
            self.skip("no label", place, text)
        elif len(labels) > 1:
            self.skip("several labels", place, text)
        elif _has_surrogate(text) or _has_surrogate(labels[0]) or _has_surrogate(prompt):
            self.skip("broken Unicode", place, text)
        else:
            self.entries.append(SourceRow(place, text, labels[0], prompt, pair))

    def skip(self, reason: str, place: Place, text: str) -> None:
        self.skipped[reason] += 1
        if reason not in self.examples:
            self.examples[reason] = f"{self.at(place)}: {quoted(text)}" if text else self.at(place)

    def at(self, place: Place) -> str:
        return f"{self.name}, {self.unit} {place if isinstance(place, int) else quoted(place)}"


def cell_text(cell: object) -> str:
    """Return a cell as one would type it. Only a missing value is empty: the words null and NA are text."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return str(cell)


def _joined_pieces(cell: object) -> object:
    """Join a text with markup, which a messenger saves as a list of strings and of records that have a `text`."""
    if not isinstance(cell, list) or not any(isinstance(piece, dict) for piece in cell):
        return cell
    pieces = [piece.get("text") if isinstance(piece, dict) else piece for piece in cell]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "".join(texts) if len(texts) == len(pieces) else cell


def _labels(cell: object) -> tuple[str, ...]:
    if isinstance(cell, list):
        return tuple(dict.fromkeys(label for item in cell for label in _labels(item)))
    return _written_labels(cell_text(cell))


@lru_cache(maxsize=1024)
def _written_labels(cell: str) -> tuple[str, ...]:
    label = unicodedata.normalize("NFC", cell).strip()
    if _WRITTEN_LIST.fullmatch(label):  # how pandas saves a column of lists: ['joy'] or [4 27]
        return _labels([item.strip("'\"") for item in _LIST_ITEM.findall(label)])
    return (label,) if label else ()


def _has_surrogate(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None

"""Users' text, counts and lists as they appear in messages, and CSV in which users' text stays text."""

import csv
import io
import json
import sys
import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

EXAMPLE_PROMPT = "Write a short review of the cafe on the corner."

# Controls, lone surrogates, line separators, and the marks that reorder what follows them.
_UNSAFE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_DIRECTION_MARKS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")

FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some spreadsheets take the full-width forms too


def printable(text: str) -> str:
    """`text` on one line, with escapes in place of anything that the terminal would act on or cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    inert = "".join(
        ascii(char)[1:-1] if char in _DIRECTION_MARKS or unicodedata.category(char) in _UNSAFE_CATEGORIES else char
        for char in text
    )
    return inert.encode(encoding, "backslashreplace").decode(encoding)


def json_line(value: object) -> str:
    """Readable JSON, with escapes only where `printable` would need them."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if printable(char) == char else json.dumps(char)[1:-1] for char in text)


def excerpt(text: str, width: int = 60) -> str:
    return printable(text if len(text) <= width else text[: width - 3] + "...")


def quoted(text: str) -> str:
    return f'"{excerpt(text)}"'


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def listed(items: Collection[str], most: int = 12) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(islice(items, most)) + rest


def cause(error: BaseException) -> str:
    """A library's error, fit to go inside one of our sentences."""
    return excerpt(" ".join(str(error).split()), 400).rstrip(".") or type(error).__name__


def as_csv(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> str:
    """Text is always quoted, so that a spreadsheet which splits at semicolons or tabs finds no cell inside it."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def as_cell(value: Any) -> Any:
    """An apostrophe keeps text that begins like a formula from being run as one."""
    if not isinstance(value, str):
        return value
    value = value.replace("\0", "\ufffd")
    return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r")) else value

"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable
from typing import Any

FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # some spreadsheets take the full-width forms too


def as_csv(rows: Iterable[Iterable[Any]], line_end: str = "\r\n") -> str:
    """Text is always quoted, so that a spreadsheet which splits at semicolons or tabs finds no cell inside it."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """An apostrophe keeps text that begins like a formula from being run as one."""
    if not isinstance(value, str):
        return value
    value = value.replace("\0", "\ufffd")
    return f"'{value}" if value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r")) else value

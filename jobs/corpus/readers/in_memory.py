"""Data that a Python program hands over: a pandas DataFrame, a data set, or a list of (text, label)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jobs.corpus.options import Options
from jobs.corpus.readers import columns
from jobs.corpus.source import Source
from jobs.wording import excerpt
from steering.errors import InputError


def is_in_memory(data: object) -> bool:
    """As against a DATA argument, or a list of those."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], list | tuple | Mapping) and not is_in_memory(data[0])
    return _is_table(data)


def read_in_memory(data: Any, options: Options) -> Source:
    if hasattr(data, "column_names"):
        from jobs.corpus.readers.hub import read_loaded

        return read_loaded(Source("the data set", ["in memory"], unit="row"), data, options)
    source = Source("the DataFrame" if _is_table(data) else "the list", ["in memory"], unit="row")
    if _is_table(data):
        chosen = data.iloc[:, columns.choose(source, [str(name) for name in data.columns], options)].astype(object)
        rows: Iterable[Sequence[Any]] = chosen.where(chosen.notna(), None).itertuples(index=False)
    else:
        order = columns.choose(source, ["text", "label"], options)
        rows = ([_pair(number, row)[column] for column in order] for number, row in enumerate(data, 1))
    for number, row in enumerate(rows, 1):
        source.add(number, *(cell.tolist() if hasattr(cell, "tolist") else cell for cell in row))  # NumPy's values
    return source


def _is_table(data: object) -> bool:
    return hasattr(data, "itertuples") or hasattr(data, "column_names")


def _pair(number: int, row: Any) -> Sequence[Any]:
    if not isinstance(row, list | tuple) or len(row) != 2:
        raise InputError(f"Row {number} of the list, {excerpt(repr(row))}, is not a pair of a text and its label.")
    return row

"""Data that a Python program hands over: a pandas DataFrame, a data set, or a list of records or tuples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jobs.corpus.options import Options
from jobs.corpus.readers import columns
from jobs.corpus.readers.json_tables import read_records
from jobs.corpus.source import Source
from jobs.wording import excerpt
from steering.errors import InputError


def is_in_memory(data: object) -> bool:
    """Return whether `data` holds the rows themselves, and is not a DATA argument or a list of those."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], list | tuple | Mapping) and not is_in_memory(data[0])
    return _is_table(data)


def read_in_memory(data: Any, options: Options) -> Source:
    if hasattr(data, "column_names"):
        from jobs.corpus.readers.hub import read_loaded

        return read_loaded(Source("the data set", ["in memory"], unit="row"), data, options)
    source = Source("the DataFrame" if _is_table(data) else "the list", ["in memory"], unit="row")
    rows: Iterable[Sequence[Any]]
    if _is_table(data):
        layout = columns.choose(source, [str(name) for name in data.columns], options)
        chosen = data.iloc[:, layout.columns].astype(object)
        rows = chosen.where(chosen.notna(), None).itertuples(index=False)
    elif isinstance(data[0], Mapping):
        return read_records(source, enumerate(data, 1), options)
    else:
        has_prompts = any(map(_is_triple, data))
        names = ["text", "label", "prompt"] if has_prompts else ["text", "label"]
        layout = columns.choose(source, names, options)
        rows = (_chosen_cells(number, row, layout.columns) for number, row in enumerate(data, 1))
    chosen_columns = layout.columns
    for number, row in enumerate(rows, 1):
        cells = (cell.tolist() if hasattr(cell, "tolist") else cell for cell in row)  # NumPy's values
        layout.add(source, number, dict(zip(chosen_columns, cells, strict=True)))
    return source


def _is_table(data: object) -> bool:
    return hasattr(data, "itertuples") or hasattr(data, "column_names")


def _is_triple(row: object) -> bool:
    return isinstance(row, list | tuple) and len(row) == 3


def _chosen_cells(number: int, row: Any, chosen_columns: list[int]) -> Sequence[Any]:
    if not isinstance(row, list | tuple) or len(row) not in (2, 3):
        raise InputError(
            f"Row {number} of the list, {excerpt(repr(row))}, is not a pair of a text and its label, "
            "with or without a prompt after them."
        )
    cells = [*row, None]  # a pair has no prompt
    return [cells[column] for column in chosen_columns]

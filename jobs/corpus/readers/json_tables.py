"""JSON Lines, and JSON as a list of records or as the columns that pandas writes."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice
from typing import Any

from jobs.corpus import limits
from jobs.corpus.options import Options
from jobs.corpus.readers import columns
from jobs.corpus.readers.grid import HEAD_ROWS, read_grid
from jobs.corpus.source import Source, cell_text
from jobs.corpus.text_file import TextFile
from steering.errors import InputError

# Numbers stay as they were written, so the text 1.50 keeps its zero.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++', re.DOTALL)


def read_json(file: TextFile, options: Options, label: str | None) -> Source:
    if _has_a_value_a_line(file):
        source = file.source("JSON Lines", label)
        lines = enumerate(file.lines(), 1)
        return _read_records(source, ((n, _parse(file, line, n)) for n, line in lines if line.strip()), options)
    source = file.source("JSON", label)
    source.unit = "record"
    return _read_records(source, enumerate(_records_in(file, _parse(file, file.text, 1)), 1), options)


def _has_a_value_a_line(file: TextFile) -> bool:
    first, _, rest = file.text.lstrip().partition("\n")
    return first.rstrip().endswith(("}", "]")) and rest.lstrip()[:1] not in ("", ",", "]", "}")


def _parse(file: TextFile, text: str, line: int) -> Any:
    if len(text) > limits.NESTING and text.count("[") + text.count("{") > limits.NESTING:
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
        if any(depth > limits.NESTING for depth in depths):
            raise InputError(
                f"{file.name}, line {line} begins JSON that is nested deeper than the limit of {limits.NESTING} "
                "levels. Save flat records with a text and a label."
            )
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file.name}, line {line + error.lineno - 1} is not valid JSON ({error.msg}: column {error.colno}). "
            "Mend it, or if the file is truncated, fetch it again."
        ) from None


def _records_in(file: TextFile, document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) > 1:
        raise InputError(f"{file.name} holds several lists of records. Save each as a file of its own.")
    if tables:  # {"data": [records]}
        return tables[0]
    if values and all(isinstance(value, dict) for value in values):  # {"text": {"0": ...}, "label": {"0": ...}}
        keys = dict.fromkeys(chain.from_iterable(values))
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document] if document else []


def _read_records(source: Source, records: Iterator[tuple[int, Any]], options: Options) -> Source:
    head = list(islice(records, HEAD_ROWS))
    if not head:
        return source
    if isinstance(head[0][1], list):
        rows = _all_of(list, source, chain(head, records))
        return read_grid(source, ((number, [cell_text(cell) for cell in row]) for number, row in rows), options)
    names = list(dict.fromkeys(key for _, record in _all_of(dict, source, head) for key in record))
    text, *label = (names[index] for index in columns.choose(source, names, options))
    for number, record in _all_of(dict, source, chain(head, records)):
        source.add(number, record.get(text), record.get(label[0]) if label else None)
    return source


def _all_of(kind: type, source: Source, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for number, record in records:
        if not isinstance(record, kind):
            raise InputError(f'{source.at(number)} is not a record. Write each as {{"text": "...", "label": "..."}}.')
        yield number, record

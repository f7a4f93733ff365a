"""JSON Lines, and JSON as a list of records, as the columns that pandas writes, or as lists of texts."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, zip_longest
from typing import Any

from jobs.corpus import limits
from jobs.corpus.chats import is_turn
from jobs.corpus.files import TextFile
from jobs.corpus.options import Options, PromptOptions
from jobs.corpus.readers import columns
from jobs.corpus.readers.columns import ASKED, USUAL
from jobs.corpus.readers.grid import HEAD_ROWS, read_grid
from jobs.corpus.readers.layout import Layout
from jobs.corpus.source import Source, cell_text
from jobs.wording import listed, quoted
from steering.errors import InputError

# Numbers stay as they were written, so the text 1.50 keeps its zero.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++', re.DOTALL)


def read_json(file: TextFile, options: Options, label: str | None) -> Source:
    if _has_a_value_a_line(file):
        source = file.source("JSON Lines", label)
        lines = enumerate(file.lines(), 1)
        return read_records(source, ((n, _parse(file, line, n)) for n, line in lines if line.strip()), options)
    source = file.source("JSON", label)
    source.unit = "record"
    document = _parse(file, file.text, 1)
    if _is_one_chat(source, document, options):
        document = {"messages": document}
    if isinstance(options, PromptOptions):
        document = _prompts_in(document)
    classes = _without_settings(document)
    if not _has_a_list_a_class(source, classes, options):
        table = classes if options.class_columns else document
        return read_records(source, enumerate(_records_in(file, table), 1), options)
    source.facts.append("a list of texts for each class")
    if others := [quoted(name) for name in document if name not in classes]:
        source.facts.append(f"without {listed(others)}")
    for name, texts in classes.items():
        for number, text in enumerate(texts, 1):
            Layout({0: name}).add(source, f"{name}[{number}]", [text])
    return source


def _is_one_chat(source: Source, document: Any, options: Options) -> bool:
    """As against a table that has a turn a line, with its label."""
    if not (isinstance(document, list) and document and all(map(is_turn, document))) or options.text_column:
        return False
    return source.label is not None or not columns.names_role(list(document[0]), "label", options.label_column)


def _without_settings(document: Any) -> Any:
    """Two or more lists of texts may have single values beside them, unless those make the document one record."""
    if not isinstance(document, dict):
        return document
    lists = _lists_of_texts(document)
    others = [name for name in document if name not in lists]
    is_record = any(columns.names_role(others, role, None) for role in ("text", "prompt"))
    return document if len(lists) < 2 or is_record or any(isinstance(document[n], list) for n in others) else lists


def _lists_of_texts(document: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        name: cell for name, cell in document.items() if isinstance(cell, list) and cell and isinstance(cell[0], str)
    }


def _prompts_in(document: Any) -> Any:
    """Return a document's only list of texts, whatever its name, unless the document is one record."""
    if not isinstance(document, dict) or "turns" in document:
        return document
    lists = _lists_of_texts(document)
    is_record = columns.names_role([name for name in document if name not in lists], ASKED, None)
    return next(iter(lists.values())) if len(lists) == 1 and not is_record else document


def _has_a_list_a_class(source: Source, document: Any, options: Options) -> bool:
    """As against a list for each column. Those are equally long, and names or flags tell what they hold."""
    if source.label is not None or not isinstance(document, dict) or not document:
        return False
    if not all(isinstance(own, list) and all(map(_is_text, own[:HEAD_ROWS])) for own in document.values()):
        return False
    names, is_even = list(document), len(set(map(len, document.values()))) == 1
    roles = [role for role in USUAL if columns.names_role(names, role, None)]
    has_flags = options.text_column or options.label_column or options.prompt_column
    if not is_even and (has_flags or len(roles) > 1 or {"label", "prompt"} & set(roles)):
        sizes = listed([f"{quoted(name)} {len(own)}" for name, own in document.items()])
        raise InputError(f"{source.name} seems to hold a table's columns, but they differ in length: {sizes}.")
    if is_even and not (has_flags or roles or options.class_columns):
        for name, own in document.items():
            if 2 * len(set(map(cell_text, own))) <= len(own) or all(cell_text(cell).isdecimal() for cell in own):
                raise columns.unclear(source, names, f"the list {quoted(name)} may hold labels, or a class's texts")
    return not (options.class_columns or (is_even and (has_flags or roles)))


def _is_text(value: Any) -> bool:
    """Or a chat."""
    return isinstance(value, str | None) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _has_a_value_a_line(file: TextFile) -> bool:
    first, _, rest = file.text.lstrip().partition("\n")
    is_whole = first.rstrip().endswith(("}", "]")) or first.startswith('"')
    return is_whole and rest.lstrip()[:1] not in ("", ",", "]", "}")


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
    tables = [table for table in tables if table is not document.get("tools")]
    if tables and all(map(_has_turns, tables)):
        return [document]  # one record with its chats
    if len(tables) > 1:
        raise InputError(f"{file.name} holds several lists of records. Save each as a file of its own.")
    if tables:  # {"data": [records]}
        return tables[0]
    if values and all(
        isinstance(value, dict) and not is_turn(value) for value in values
    ):  # {"text": {"0": ...}, "label": {"0": ...}}
        keys = dict.fromkeys(chain.from_iterable(values))
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    if values and all(isinstance(value, list) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip_longest(*values)]
    return [document] if document else []


def _has_turns(records: list[Any]) -> bool:
    """As against records that have a turn each, with its label."""
    return is_turn(records[0]) and not columns.names_role(list(records[0]), "label", None)


def read_records(source: Source, records: Iterator[tuple[int, Any]], options: Options) -> Source:
    head = list(islice(records, HEAD_ROWS))
    if not head:
        return source
    if _is_text(head[0][1]) and head[0][1] is not None:
        if source.label is None:
            raise InputError(f"{source.name} is a list of texts with no labels. Name their class: LABEL=FILE.")
        source.facts.append(f"label {quoted(source.label)}")
        for number, text in chain(head, records):
            columns.single_column(options).add(source, number, [text])
        return source
    if isinstance(head[0][1], list):
        rows = _all_of(list, source, chain(head, records))
        return read_grid(source, ((number, [cell_text(cell) for cell in row]) for number, row in rows), options)
    names = list(dict.fromkeys(key for _, record in _all_of(dict, source, head) for key in record))
    layout = columns.choose(source, list(map(str, names)), options)
    chosen, seen = layout.columns, set(names)
    for number, record in _all_of(dict, source, chain(head, records)):
        if not seen.issuperset(record):
            names += [key for key in record if key not in seen and columns.plain(str(key)) in columns.OPTIONAL]
            layout = columns.with_context(source, list(map(str, names)), options, layout)
            chosen = layout.columns
            seen.update(record)
        layout.add(source, number, {column: record.get(names[column]) for column in chosen})
    return source


def _all_of(kind: type, source: Source, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for number, record in records:
        if not isinstance(record, kind):
            raise InputError(f'{source.at(number)} is not a record. Write each as {{"text": "...", "label": "..."}}.')
        yield number, record

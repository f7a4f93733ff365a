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
from jobs.corpus.readers.columns import PROMPT_TO_ANSWER, USUAL_NAMES
from jobs.corpus.readers.grid import HEAD_ROWS, read_grid
from jobs.corpus.readers.layout import Layout
from jobs.corpus.source import Source, cell_text
from jobs.wording import listed, quoted
from steering.errors import InputError

# Numbers stay as they were written, so the text 1.50 keeps its zero.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++', re.DOTALL)


def read_json(file: TextFile, options: Options, label: str | None) -> Source:
    if _is_json_lines(file):
        source = file.source("JSON Lines", label)
        lines = enumerate(file.lines(), 1)
        records = ((number, _parse(file, line, number)) for number, line in lines if line.strip())
        return read_records(source, records, options)

    source = file.source("JSON", label)
    source.unit = "record"
    document = _parse(file, file.text, 1)
    if _is_one_chat(source, document, options):
        document = {"messages": document}
    if isinstance(options, PromptOptions):
        document = _prompts_in(document)
    classes = _without_settings(document)
    if not _has_list_per_class(source, classes, options):
        table = classes if options.class_columns else document
        return read_records(source, enumerate(_records_in(file, table), 1), options)

    source.facts.append("a list of texts for each class")
    ignored_keys = [quoted(name) for name in document if name not in classes]
    if ignored_keys:
        source.facts.append(f"without {listed(ignored_keys)}")
    for name, texts in classes.items():
        for number, text in enumerate(texts, 1):
            Layout({0: name}).add(source, f"{name}[{number}]", [text])
    return source


def _is_one_chat(source: Source, document: Any, options: Options) -> bool:
    """Return whether the document is the turns of one chat, and not a table of labelled turns."""
    is_list_of_turns = isinstance(document, list) and document and all(map(is_turn, document))
    if not is_list_of_turns or options.text_column:
        return False
    return source.label is not None or not columns.names_role(list(document[0]), "label", options.label_column)


def _without_settings(document: Any) -> Any:
    """Drop the single values beside two or more lists of texts, unless they make the document one record."""
    if not isinstance(document, dict):
        return document
    lists = _lists_of_texts(document)
    other_keys = [name for name in document if name not in lists]
    is_record = any(columns.names_role(other_keys, role, None) for role in ("text", "prompt"))
    has_other_lists = any(isinstance(document[name], list) for name in other_keys)
    if len(lists) < 2 or is_record or has_other_lists:
        return document
    return lists


def _lists_of_texts(document: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: value for name, value in document.items() if _is_list_of(str, value)}


def _is_list_of(kind: type, value: Any) -> bool:
    """Judge a list by its first item. An empty list is of no kind."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _prompts_in(document: Any) -> Any:
    """Return a document's only list of texts, whatever its name, unless the document is one record."""
    if not isinstance(document, dict) or "turns" in document:
        return document
    lists = _lists_of_texts(document)
    other_keys = [name for name in document if name not in lists]
    is_record = columns.names_role(other_keys, PROMPT_TO_ANSWER, None)
    if len(lists) != 1 or is_record:
        return document
    return next(iter(lists.values()))


def _has_list_per_class(source: Source, document: Any, options: Options) -> bool:
    """Return whether the document's lists are classes, and not the columns of a table.

    Columns are equally long, and their names or the flags say what they hold.
    """
    if source.label is not None or not isinstance(document, dict) or not document:
        return False
    for cells in document.values():
        if not isinstance(cells, list) or not all(map(_is_text_or_chat, cells[:HEAD_ROWS])):
            return False
    names = list(document)
    roles = [role for role in USUAL_NAMES if columns.names_role(names, role, None)]
    has_flags = options.text_column or options.label_column or options.prompt_column

    lengths = {len(cells) for cells in document.values()}
    if len(lengths) > 1:
        if has_flags or "label" in roles or "prompt" in roles:
            sizes = listed([f"{quoted(name)} {len(cells)}" for name, cells in document.items()])
            raise InputError(f"{source.name} seems to hold a table's columns, but they differ in length: {sizes}.")
        return not options.class_columns

    if has_flags or roles or options.class_columns:
        return False
    for name, cells in document.items():
        distinct = set(map(cell_text, cells))
        if 2 * len(distinct) <= len(cells) or all(text.isdecimal() for text in distinct):
            raise columns.unclear(source, names, f"the list {quoted(name)} may hold labels, or a class's texts")
    return True


def _is_text_or_chat(value: Any) -> bool:
    return isinstance(value, str | None) or _is_list_of(dict, value)


def _is_json_lines(file: TextFile) -> bool:
    first_line, _, rest = file.text.lstrip().partition("\n")
    is_whole_value = first_line.rstrip().endswith(("}", "]")) or first_line.startswith('"')
    starts_another_value = rest.lstrip()[:1] not in ("", ",", "]", "}")
    return is_whole_value and starts_another_value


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
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if not document:
        return []

    values = list(document.values())
    tables = [value for value in values if _is_list_of(dict, value) and value is not document.get("tools")]
    if tables and all(map(_is_chat, tables)):  # one record with its chats
        return [document]
    if len(tables) > 1:
        raise InputError(f"{file.name} holds several lists of records. Save each as a file of its own.")
    if tables:  # {"data": [records]}
        return tables[0]

    if all(isinstance(value, dict) and not is_turn(value) for value in values):
        # {"text": {"0": ...}, "label": {"0": ...}}
        records = []
        for row_key in dict.fromkeys(chain.from_iterable(values)):
            records.append({name: column.get(row_key) for name, column in document.items()})
        return records
    if all(isinstance(value, list) for value in values):  # {"text": [...], "label": [...]}
        return [dict(zip(document, row, strict=True)) for row in zip_longest(*values)]
    return [document]


def _is_chat(records: list[Any]) -> bool:
    """Return whether the records are the turns of a chat, and not a table of labelled turns."""
    return is_turn(records[0]) and not columns.names_role(list(records[0]), "label", None)


def read_records(source: Source, records: Iterator[tuple[int, Any]], options: Options) -> Source:
    """Add numbered records to `source`. The first shows whether they are texts, rows of cells or dicts."""
    head = list(islice(records, HEAD_ROWS))
    if not head:
        return source
    _, first = head[0]
    all_records = chain(head, records)

    if first is not None and _is_text_or_chat(first):
        if source.label is None:
            raise InputError(f"{source.name} is a list of texts with no labels. Name their class: LABEL=FILE.")
        source.facts.append(f"label {quoted(source.label)}")
        for number, text in all_records:
            columns.single_column(options).add(source, number, [text])
        return source

    if isinstance(first, list):
        rows = ((number, list(map(cell_text, row))) for number, row in _requiring(list, source, all_records))
        return read_grid(source, rows, options)

    head_records = [record for _, record in _requiring(dict, source, head)]
    keys = list(dict.fromkeys(chain.from_iterable(head_records)))
    layout = columns.choose(source, list(map(str, keys)), options)
    chosen_columns = layout.columns
    seen_keys = set(keys)
    for number, record in _requiring(dict, source, all_records):
        if not seen_keys.issuperset(record):
            keys += [key for key in record if key not in seen_keys and columns.plain(str(key)) in columns.OPTIONAL]
            layout = columns.with_context(source, list(map(str, keys)), options, layout)
            chosen_columns = layout.columns
            seen_keys.update(record)
        layout.add(source, number, {column: record.get(keys[column]) for column in chosen_columns})
    return source


def _requiring(kind: type, source: Source, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for number, record in records:
        if not isinstance(record, kind):
            raise InputError(f'{source.at(number)} is not a record. Write each as {{"text": "...", "label": "..."}}.')
        yield number, record

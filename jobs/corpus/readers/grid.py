"""Rows of cells, as in a CSV file or a sheet: find the header, then read the chosen columns."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from statistics import mode

from jobs.corpus.options import Options
from jobs.corpus.readers import columns
from jobs.corpus.source import Source
from steering.errors import InputError

Line = tuple[int, list[str]]  # a row's number and its cells

HEAD_ROWS = 50  # the header is among this many rows that are not empty


def read_grid(source: Source, rows: Iterable[Line], options: Options, *, delimited: bool = False) -> Source:
    """Add the rows to `source`.

    In a `delimited` file, a row that is wider than the header is refused: a stray separator has shifted its cells.
    """
    filled_rows = (row for row in rows if not is_blank(row[1]))
    head = list(islice(filled_rows, HEAD_ROWS))
    if not head:
        return source
    usual_width = mode(len(cells) for _, cells in reversed(head))
    header = _take_header(source, head, options, usual_width)
    layout = columns.choose(source, header, options)

    padded_width = max(len(header), usual_width)
    fields = len(header)
    if any(header):  # spreadsheets pad a header with empty names
        named_columns = [column for column, name in enumerate(header) if name.strip()]
        fields = 1 + max(*layout.columns, *named_columns)

    for number, cells in chain(head, filled_rows):
        if delimited and len(cells) > fields:
            is_only_padded = len(cells) <= padded_width and is_blank(cells[fields:])
            if not is_only_padded:
                raise _too_many_fields(source.at(number), cells, header, fields)
        if cells == header:
            source.skip("the header again", number, "")
        else:
            cells += [""] * (len(header) - len(cells))
            layout.add(source, number, cells)
    return source


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def find_header(source: Source, head: Sequence[Line], options: Options) -> int | None:
    """Return the index in `head` of the first row that names the columns needed, or None."""
    needs = columns.needs(source, options)
    needs_by_name = [(role, flag) for role, flag in needs if columns.number_in(flag) is None]
    for index, (_, cells) in enumerate(head):
        if all(columns.names_role(cells, role, flag) for role, flag in needs_by_name or needs):
            return index
    if options.text_column or options.class_columns:
        return None
    for index, (_, cells) in enumerate(head):
        if columns.usual_classes(cells):
            return index
    return None


def _too_many_fields(place: str, cells: Sequence[str], header: Sequence[str], fields: int) -> InputError:
    count = len(cells)
    other_way = ""
    if len(cells) <= len(header):  # the extra text is in a column with no name
        count = max(number for number, cell in enumerate(cells, 1) if cell.strip())
        other_way = ", or give that column a name in the header"
    return InputError(
        f"{place} has {count} fields, not {fields}. "
        f"Put double quotes around any text that holds the separator{other_way}."
    )


def _take_header(source: Source, head: list[Line], options: Options, usual_width: int) -> list[str]:
    """Remove the header and any title from `head`. A table with no header gets empty names."""
    index = find_header(source, head, options)
    if index is None:
        return _nameless_header(source, head, options, usual_width)
    number, header = head[index]
    for above, cells in head[:index]:
        source.skip("above the header", above, " ".join(cells).strip())
    source.facts.append(f"header in {source.unit} {number}")
    del head[: index + 1]
    # R's write.table numbers the rows and leaves that column out of the header.
    if head and all(len(cells) == len(header) + 1 and cells[0].isdecimal() and cells[-1] for _, cells in head):
        return ["", *header]
    return header


def _nameless_header(source: Source, head: list[Line], options: Options, usual_width: int) -> list[str]:
    first_row = next(cells for _, cells in head if len(cells) == usual_width)
    for role, flag in columns.needs(source, options):
        number = columns.number_in(flag)
        has_column = columns.names_role(first_row, role, flag) if number is None else 1 <= number <= usual_width
        if not has_column:
            raise columns.unclear(source, first_row, columns.missing(role, flag), role)
    source.facts.append("no header")
    return [""] * usual_width

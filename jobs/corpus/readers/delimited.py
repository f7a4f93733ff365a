"""Reads CSV, TSV and the like. It detects the separator, and accepts both CSV's quoting and hand-typed quotes."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from jobs.corpus import limits
from jobs.corpus.files import TextFile
from jobs.corpus.options import Options
from jobs.corpus.readers.columns import names_role, number_in
from jobs.corpus.readers.grid import HEAD_ROWS, Line, find_header, is_blank, read_grid
from jobs.corpus.source import Source
from jobs.wording import counted, printable
from steering.errors import InputError

# The separators that are rarest in prose come first, and so win a tie.
_SEPARATORS = {"\t": "tab", "|": "bar", ";": "semicolon", ",": "comma"}
NO_SEPARATOR = "\x1f"  # for a table of one column
_EXCEL_HINT = re.compile(r'"?sep=([\t|;,])"?[\t|;, ]*', re.IGNORECASE)


def read_delimited(file: TextFile, options: Options, label: str | None) -> Source:
    lines = file.lines()
    source = file.source("table", label)
    hint = _EXCEL_HINT.fullmatch(lines[0])
    if hint:
        lines[0] = ""
    if options.separator:
        separator = options.separator
    elif hint:
        separator = hint[1]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _score_separator(source, lines, candidate, options))
    source.facts[0] = f"{_SEPARATORS.get(separator, printable(separator))}-separated"
    source.used.add("separator")
    rows = split_rows(source, lines, separator)
    if lines[-1].strip():
        rows = _refusing_truncation(source, rows)
    return read_grid(source, rows, options, delimited=True)


def is_table(file: TextFile, options: Options) -> bool:
    """Return whether the flags make a table of a file that is otherwise read as a text a line.

    The flags alone do not settle it, since they may be meant for another source.
    """
    if not (options.text_column or options.separator):
        return False
    head = list(islice(filter(str.strip, file.lines()), HEAD_ROWS)) or [""]
    separators = [options.separator] if options.separator else list(_SEPARATORS)
    for separator in separators:
        if number_in(options.text_column) is None:
            header = [cell.strip('"') for cell in head[0].split(separator)]
            if names_role(header, "text", options.text_column):
                return True
        else:
            counts = {re.sub('"[^"]*"', "", line).count(separator) for line in head}
            is_in_every_line = min(counts) > 0
            if is_in_every_line and (len(counts) == 1 or separator in ("\t", options.separator)):
                return True
    return False


def split_rows(source: Source, lines: list[str], separator: str) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARS))
    lines_with_stray_quotes = []
    multiline_rows = 0
    index = 0
    while index < len(lines):
        line = lines[index]
        span = 1
        if '"' not in line:
            cells = line.split(separator)
        else:
            quoted_row = _quoted_row(lines, index, separator)
            if quoted_row:
                cells, span = quoted_row
            else:
                cells = _typed_row(source, index + 1, line, separator)
                lines_with_stray_quotes.append(index + 1)
        yield index + 1, cells
        index += span
        if span > 1:
            multiline_rows += 1
    if multiline_rows:
        source.facts.append(f"{counted(multiline_rows, 'row')} of several lines")
    if lines_with_stray_quotes:
        source.notices.append(
            f"{source.name}: quotes that do not enclose a whole field were kept as text in "
            f"{counted(len(lines_with_stray_quotes), 'line')}, first in line {lines_with_stray_quotes[0]}."
        )


def _quoted_row(lines: list[str], start: int, separator: str) -> tuple[list[str], int] | None:
    """Return the row that begins at `start` and its number of lines, or None if it breaks CSV's rules of quoting."""
    rest = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    # Many TSV writers never quote. If each line is a full row, two unrelated quotes have paired up by chance.
    if separator == "\t" and reader.line_num > 1:
        tab_counts = {line.count("\t") for line in lines[start : start + reader.line_num] if line}
        if len(tab_counts) == 1 and tab_counts.pop() >= max(len(cells) - 1, 1):
            return None
    return cells, reader.line_num


def _typed_row(source: Source, number: int, line: str, separator: str) -> list[str]:
    """Split a hand-typed line into cells. Quotes around a whole field are removed, and any others are text."""
    end = re.escape(separator)
    cells = []
    for enclosed, bare in re.findall(f' *+"((?:[^"]|"")*+)" *{end}|([^{end}]*){end}', line + separator):
        if separator != "\t" and bare.lstrip().startswith('"') and bare.count('"') % 2:
            raise InputError(
                f"{source.at(number)} opens a quote that is not closed at the end of a field. If the file is not "
                'truncated, close the quote, and write any quote inside the text as "".'
            )
        cells.append(bare or enclosed.replace('""', '"'))
    return cells


def _score_separator(source: Source, lines: list[str], separator: str, options: Options) -> tuple[bool, int]:
    """Return whether this separator gives the table a header, and how many rows then agree in width."""
    head: list[Line] = []
    rows = split_rows(Source(source.name, []), lines, separator)
    filled_rows = (row for row in rows if not is_blank(row[1]))
    with suppress(InputError):  # the rows before an error still count
        for row in islice(filled_rows, HEAD_ROWS):
            head.append(row)
    header = find_header(source, head, options)
    if header is not None and len(head[header][1]) == 1:
        return True, separator == ","  # a single column shows no separator
    widths = Counter(len(cells) for _, cells in head if len(cells) > 1)
    return header is not None, max(widths.values(), default=0)


def _refusing_truncation(source: Source, rows: Iterator[Line]) -> Iterator[Line]:
    """Yield the rows of a file with no final line end, and refuse it if the last is shorter than those before it."""
    widths: deque[int] = deque(maxlen=3)
    for number, cells in rows:
        widths.append(len(cells))
        yield number, cells
    if widths.pop() < min(widths, default=0):
        raise InputError(
            f"{source.at(number)} ends the file in the middle of a row, so the file seems truncated. "
            "Fetch it again, or complete or remove that line."
        )

"""CSV, TSV and their kin: the separator, and quotes as programs write them and as people type them."""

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

# Rarest in prose first, which settles a tie.
_SEPARATORS = {"\t": "tab", "|": "bar", ";": "semicolon", ",": "comma"}
NO_SEPARATOR = "\x1f"  # for a table of one column
_EXCEL_HINT = re.compile(r'"?sep=([\t|;,])"?[\t|;, ]*', re.IGNORECASE)


def read_delimited(file: TextFile, options: Options, label: str | None) -> Source:
    lines = file.lines()
    source = file.source("table", label)
    if hint := _EXCEL_HINT.fullmatch(lines[0]):
        lines[0] = ""
    separator = options.separator or (hint and hint[1])
    separator = separator or max(_SEPARATORS, key=lambda candidate: _fit(source, lines, candidate, options))
    source.facts[0] = f"{_SEPARATORS.get(separator, printable(separator))}-separated"
    source.used.add("separator")
    rows = split_rows(source, lines, separator)
    if lines[-1].strip():
        rows = _refusing_truncation(source, rows)
    return read_grid(source, rows, options, delimited=True)


def is_table(file: TextFile, options: Options) -> bool:
    """Of a file that would else be read as a text a line. The flags may be meant for another source."""
    if not (options.text_column or options.separator):
        return False
    head = list(islice(filter(str.strip, file.lines()), HEAD_ROWS)) or [""]
    for separator in options.separator or _SEPARATORS:
        widths = [re.sub('"[^"]*"', "", line).count(separator) for line in head]
        if number_in(options.text_column) is None:
            if names_role([cell.strip('"') for cell in head[0].split(separator)], "text", options.text_column):
                return True
        elif min(widths) and (len(set(widths)) == 1 or separator in ("\t", options.separator)):
            return True
    return False


def split_rows(source: Source, lines: list[str], separator: str) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARS))
    stray_quotes, multiline = [], 0
    index = 0
    while index < len(lines):
        line, span = lines[index], 1
        if '"' not in line:
            cells = line.split(separator)
        elif parsed := _quoted_row(lines, index, separator):
            cells, span = parsed
        else:
            cells = _typed_row(source, index + 1, line, separator)
            stray_quotes.append(index + 1)
        yield index + 1, cells
        index += span
        multiline += span > 1
    if multiline:
        source.facts.append(f"{counted(multiline, 'row')} of several lines")
    if stray_quotes:
        source.notices.append(
            f"{source.name}: quotes that do not enclose a whole field were kept as text in "
            f"{counted(len(stray_quotes), 'line')}, first in line {stray_quotes[0]}."
        )


def _quoted_row(lines: list[str], start: int, separator: str) -> tuple[list[str], int] | None:
    """The row that begins at `start` and how many lines it takes, if it is quoted by the rules of CSV."""
    rest = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    # Many TSV writers never quote. If each line is a full row, two unrelated quotes have paired up by chance.
    if separator == "\t" and reader.line_num > 1:
        tabs = {line.count("\t") for line in lines[start : start + reader.line_num] if line}
        if len(tabs) == 1 and tabs.pop() >= max(len(cells) - 1, 1):
            return None
    return cells, reader.line_num


def _typed_row(source: Source, number: int, line: str, separator: str) -> list[str]:
    """One line as one row. Quotes around a whole field come off, and any others are text."""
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


def _fit(source: Source, lines: list[str], separator: str, options: Options) -> tuple[bool, int]:
    """How good a table this separator makes: whether it has a header, and how many rows agree in width."""
    head: list[Line] = []
    rows = split_rows(Source(source.name, []), lines, separator)
    with suppress(InputError):
        for row in islice((row for row in rows if not is_blank(row[1])), HEAD_ROWS):
            head.append(row)
    header = find_header(source, head, options)
    if header is not None and len(head[header][1]) == 1:
        return True, separator == ","  # a single column shows no separator
    widths = Counter(len(cells) for _, cells in head if len(cells) > 1)
    return header is not None, max(widths.values(), default=0)


def _refusing_truncation(source: Source, rows: Iterator[Line]) -> Iterator[Line]:
    """A file with no final line end was cut off if its last row is shorter than those before it."""
    widths: deque[int] = deque(maxlen=3)
    for number, cells in rows:
        widths.append(len(cells))
        yield number, cells
    if widths.pop() < min(widths, default=0):
        raise InputError(
            f"{source.at(number)} ends the file in the middle of a row, so the file seems truncated. "
            "Fetch it again, or complete or remove that line."
        )

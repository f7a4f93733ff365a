"""Excel workbooks. Every visible sheet that has the columns is read."""

import warnings
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from jobs.corpus import limits
from jobs.corpus.options import Options
from jobs.corpus.readers.columns import UnclearColumns
from jobs.corpus.readers.grid import Line, read_grid
from jobs.corpus.source import Source, cell_text
from jobs.wording import cause, listed, quoted
from steering.errors import InputError


def read_workbook(name: str, data: bytes, options: Options, label: str | None) -> list[Source]:
    try:
        with ZipFile(BytesIO(data)) as archive:
            limits.check_size(name, size=sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
            workbook = openpyxl.load_workbook(BytesIO(data), read_only=True, data_only=True)
            return _read_sheets(name, workbook.worksheets, options, label)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever the zip and XML layers raise
        raise InputError(
            f"{name} is truncated, damaged or not an xlsx workbook ({cause(error)}). "
            "Save it again as .xlsx or CSV, or if it is a zip archive, unpack it."
        ) from None


def _read_sheets(name: str, sheets: list[Any], options: Options, label: str | None) -> list[Source]:
    sources = []
    unread = []
    refusals = []
    for sheet in sheets:
        source = Source(f"{name}, sheet {quoted(sheet.title)}", ["xlsx"], unit="row", label=label)
        if sheet.sheet_state != "visible":
            unread.append(f"{quoted(sheet.title)} (hidden)")
            continue
        try:
            read_grid(source, _rows(source, sheet), options)
        except UnclearColumns as error:
            refusals.append(error)
            unread.append(f"{quoted(sheet.title)} (no clear text and label columns)")
        if source.entries or source.skipped:
            sources.append(source)
    if refusals and not sources:
        raise InputError("\n".join(map(str, refusals)))
    if not sources:
        sources.append(Source(name, ["xlsx"]))
    if unread:
        sources[0].notices.append(f"{name}: sheets that were not read: {listed(unread)}.")
    return sources


def _rows(source: Source, sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # some programs record too small a range, which would drop rows
    size = 0
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [unescape(cell) if isinstance(cell, str) else cell_text(cell) for cell in row]
        size += sum(map(len, cells))  # cells can share a string, so the file's own size is no bound
        limits.check_size(source.name, size=size, rows=number)
        yield number, cells

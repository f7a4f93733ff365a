"""Write a file in the current folder, and read it as the command line does."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.cli import parse
from jobs.settings import SampleSettings
from steering.errors import InputError

HEADER = ("text", "label")
ROWS = [
    ("The café was lovely, truly.", "positive"),
    ('She said "never again"; we left.', "negative"),
    ("Only €12 | a bargain!", "positive"),
    ("The naïve waiter didn\u2019t care.\nAt all.", "negative"),
]


def read(*argv):
    return SampleSettings(**parse(["data", *argv]).given).read_corpus()


def pairs(*argv):
    return [(row.text, row.label) for row in read(*argv).rows]


def refusal(*argv):
    with pytest.raises(InputError) as caught:
        read(*argv)
    return str(caught.value)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def table(rows):
    return write("a.csv", delimited([HEADER, *rows]))


def records(rows):
    return [dict(zip(HEADER, row, strict=True)) for row in rows]


def json_lines(values, **style):
    return "".join(json.dumps(value, **style) + "\n" for value in values)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # a text that begins with =
    book.save("a.xlsx")
    return "a.xlsx"


def parquet(columns):
    pq.write_table(pa.table(columns), "a.parquet")
    return "a.parquet"

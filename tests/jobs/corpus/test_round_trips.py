"""Random rows, written in each format by its usual library, come back equal."""

import gzip
import json
import unicodedata
from contextlib import chdir
from tempfile import TemporaryDirectory

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.corpus import select
from tests.jobs.corpus.files import HEADER, ROWS, delimited, json_lines, parquet, read, records, workbook, write


def columns(rows):
    return {"text": [text for text, _ in rows], "label": [label for _, label in rows]}


def saved(rows):
    datasets.Dataset.from_dict(columns(rows)).class_encode_column("label").save_to_disk("saved")
    return "saved"


def subfolders(rows):
    for number, (text, label) in enumerate(rows):
        write(f"classes/{label}/{number}.txt", text)
    return "classes"


def class_files(rows):
    for label in {label for _, label in rows}:
        write(f"classes/{label}.txt", "\n".join(text for text, own in rows if own == label))
    return "classes"


def separated(separator, encoding="utf-8", end="\n"):
    return lambda rows: write(
        "a.txt", delimited([HEADER, *rows], delimiter=separator).replace("\n", end).encode(encoding)
    )


WRITERS = {
    "commas": separated(","),
    "semicolons": separated(";", "utf-8-sig", "\r\n"),
    "bars": separated("|", end="\r"),
    "tabs": separated("\t", "utf-16", "\r\n"),
    "JSON": lambda rows: write("a.json", json.dumps(records(rows), indent=1)),
    "JSON Lines": lambda rows: write("a.jsonl", json_lines(records(rows), ensure_ascii=False)),
    "gzip": lambda rows: write("a.jsonl.gz", gzip.compress(json_lines(records(rows)).encode())),
    "Parquet": lambda rows: parquet(columns(rows)),
    "xlsx": lambda rows: workbook(data=[HEADER, *rows]),
    "a saved data set": saved,
    "subfolders": subfolders,
    "class files": class_files,
}
AWKWARD = [*",;|\t\n\"'\\ =[{", '""', "null", "NA", "1.50", "text", "sep=", "e\u0301", "\u2028", "\U0001f600"]
PIECES = st.sampled_from(AWKWARD) | st.characters(categories=["L", "M", "N", "P", "S", "Zs"])
TEXTS = st.lists(PIECES, min_size=1, max_size=10).map("".join).filter(str.strip)
LABELS = st.sampled_from(["joy", "très bien", "0", "-1", "null", "悲しい"])


def can_hold(kind, text):
    # A TSV row whose every line has a tab reads as several rows, by design.
    return "\n" not in text or not (kind == "class files" or (kind == "tabs" and "\t" in text))


@pytest.mark.parametrize("kind", WRITERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(data=st.data())
def test_random_rows_are_read_back_equal(kind, data):
    texts = TEXTS.filter(lambda text: can_hold(kind, text))
    rows = data.draw(st.lists(st.tuples(texts, LABELS), min_size=1, max_size=8))
    with TemporaryDirectory() as folder, chdir(folder):
        found = sorted((row.text, row.label) for row in read(WRITERS[kind](rows)).rows)
    assert found == sorted({(unicodedata.normalize("NFC", text).strip(), label) for text, label in rows})


def test_a_limit_takes_the_same_sample_whatever_the_format_and_row_order():
    rows = [(f"{text} {number}", label) for text, label in ROWS[:3] for number in range(10)]
    samples = set()
    for turn, writer in enumerate(WRITERS.values()):
        with TemporaryDirectory() as folder, chdir(folder):
            corpus = read(writer(rows[turn:] + rows[:turn]))
        samples.add(tuple(select(corpus.rows, seed=0, limit=7, max_chars=None)))
    assert [len(sample) for sample in samples] == [7]

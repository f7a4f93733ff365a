import csv

import pytest

from tests.jobs.corpus.files import HEADER, ROWS, delimited, pairs, read, refusal, write

CLEAN = delimited([HEADER, *ROWS])
AS_SAVED = {
    "semicolons": delimited([HEADER, *ROWS], delimiter=";"),
    "tabs": delimited([HEADER, *ROWS], delimiter="\t"),
    "bars": delimited([HEADER, *ROWS], delimiter="|"),
    "every field quoted": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces around separators": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '" , "', 4),
    "a sep line": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "a title": "Reviews, spring; final\n\nExported:,today\n" + CLEAN,
    "empty rows": delimited([(), HEADER, ROWS[0], ("", ""), ("  ",), *ROWS[1:], ("", "", "")]),
    "the index of pandas": delimited([("", *HEADER), *((n, *row) for n, row in enumerate(ROWS))]),
    "the index of R": delimited([HEADER, *((n, *row) for n, row in enumerate(ROWS, 1))]),
    "a separator after each row": delimited([HEADER, *((*row, "") for row in ROWS)]),
    "other names, case, order and padding": delimited([(" SENTIMENT", "Review_Text "), *(row[::-1] for row in ROWS)]),
    "two files joined": delimited([HEADER, *ROWS[:2]]) + "\ufeff" + delimited([HEADER, *ROWS[2:]]),
}


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt"])
@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_a_table_as_people_save_it_gives_the_rows_of_a_clean_one(name, content):
    assert pairs(write(name, content)) == ROWS


def test_rows_above_the_header_are_counted():
    assert read(write("a.csv", "My reviews\n" + CLEAN)).skipped == [
        '1 row: above the header (a.csv, line 1: "My reviews")'
    ]


@pytest.mark.parametrize("text", ["null", "NA", "N/A", "None", "nan", "007", "1.50", "1e5", "2024-01-02", "TRUE"])
def test_text_stays_text_whatever_it_looks_like(text):
    assert pairs(write("a.csv", f"text,label\n{text},{text}\n")) == [(text, text)]


@pytest.mark.parametrize("later", ["plain", 'he is 6"', 'a "word" inside', '"Great" was the word'])
def test_a_tsv_with_an_unclosed_quote_has_as_many_rows_as_lines(later):
    corpus = read(write("a.tsv", f'text\tlabel\n"never closed\ta\n{later}\tb\n"say ""hi"""\t"a"\n'))
    assert [(row.text, row.label) for row in corpus.rows] == [('"never closed', "a"), (later, "b"), ('say "hi"', "a")]
    assert "first in line 2" in corpus.notices[0]


def test_a_quoted_line_break_in_the_middle_column_of_a_tsv_stays_in_its_text():
    assert pairs(write("a.tsv", 'id\ttext\tlabel\n1\t"two\nlines"\ta\n')) == [("two\nlines", "a")]


def test_typed_quotes_in_a_csv_are_text():
    assert pairs(write("a.csv", 'text,label\n"Great" food,a\n')) == [('"Great" food', "a")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nfine,a\ngood, cheap,b\n", "line 3 has 3 fields, not 2"),
        ("text,label,note\nfine,a,\ngood, cheap,b,\nbad,b,\n", "line 3 has 4 fields, not 3"),
        ('text,label\n"never closed,a\nfine,b\n"x, y",a\n', "line 2 opens a quote"),
        ('label,text\na,fine\nb,"cut off, in the mi', "line 3 opens a quote"),
        ("text,label\nfine,a\ncut off in the mi", "line 3 ends the file in the middle of a row"),
    ],
)
def test_a_row_that_cannot_be_trusted_is_refused_with_its_line(content, message):
    assert f"a.csv, {message}" in refusal(write("a.csv", content))


def test_commas_in_every_text_do_not_hide_the_tabs_of_a_file_with_no_header():
    name = write("a.txt", "well, yes\ta\nwell, no\tb\n")
    assert pairs(name, "--text-column", "1", "--label-column", "2") == [("well, yes", "a"), ("well, no", "b")]


def test_characters_that_python_takes_for_line_ends_stay_in_a_text():
    assert pairs(write("a.csv", "text,label\none\u2028two\x85three,a\n")) == [("one\u2028two\x85three", "a")]

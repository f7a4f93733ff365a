import gzip

import pytest

from tests.jobs.corpus.files import ROWS, pairs, read, refusal, table, write


def test_a_labelled_file_gives_each_line_as_it_is():
    write("lines", 'text\r\n\r\n  "Well, yes"\t; no \r\nnull')
    assert pairs("formal=lines") == [("text", "formal"), ('"Well, yes"\t; no', "formal"), ("null", "formal")]


def test_a_labelled_table_gives_its_text_column():
    assert pairs("mine=" + table(ROWS)) == [(text, "mine") for text, _ in ROWS]


def test_a_labelled_table_of_one_column_keeps_other_separators_in_its_texts():
    write("a.csv", 'text\nyes; no\n"well, yes"\n')
    assert pairs("mine=a.csv") == [("yes; no", "mine"), ("well, yes", "mine")]


def test_a_path_may_hold_an_equals_sign():
    assert pairs(write("year=2024/a.csv", "text,label\nfine,a\n")) == [("fine", "a")]


def test_a_tilde_after_a_label_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("home/a.txt", "fine\n")
    assert pairs("a=~/a.txt") == [("fine", "a")]


def test_sources_of_different_kinds_combine():
    write("more.txt", f"Superb.\n{ROWS[0][0]}\n")
    assert pairs(table(ROWS), "POSITIVE=more.txt") == [*ROWS, ("Superb.", "positive")]


def test_a_folder_has_a_class_for_each_text_file_and_names_what_it_leaves():
    write("moods/glad.txt", "Hooray.\nAt last!\n")
    write("moods/sad.txt.gz", gzip.compress(b"Alas.\n"))
    for other in ("README.txt", "chart.png", ".DS_Store"):
        write(f"moods/{other}", "not data")
    corpus = read("moods")
    assert [(row.text, row.label) for row in corpus.rows] == [
        ("Hooray.", "glad"),
        ("At last!", "glad"),
        ("Alas.", "sad"),
    ]
    assert corpus.notices == ['moods: files that were not read: "README.txt", "chart.png".']


def test_a_subfolder_is_a_class_with_a_text_in_each_file():
    write("moods/glad/1.txt", "Hooray, it is\nhere. At last!\n")
    write("moods/glad/2.txt", "")
    write("moods/sad/1.txt", "Alas.")
    corpus = read("moods")
    assert [(row.text, row.label) for row in corpus.rows] == [
        ("Hooray, it is\nhere. At last!", "glad"),
        ("Alas.", "sad"),
    ]
    assert corpus.skipped == ['1 row: no text (moods/glad, file "2.txt")']
    assert "1 file with several lines" in corpus.notices[0]
    assert pairs("x=moods/glad", "--split-sentences") == [("Hooray, it is here.", "x"), ("At last!", "x")]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("splits", "Give the folder that lies directly above the classes"),
        ("tables", "tables has no .txt file or subfolder"),
        ("=tables/train.csv", "lacks a label or a file"),
        ("a=missing.txt", "missing.txt cannot be read: No such file"),
        ("", "A path in DATA is empty"),
    ],
)
def test_an_argument_that_names_no_classes_is_refused(argument, message):
    write("splits/train/glad/1.txt", "Hooray.")
    write("tables/train.csv", "text,label\nfine,a\n")
    assert message in refusal(argument)

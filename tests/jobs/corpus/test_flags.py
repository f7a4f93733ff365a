"""No flag is ignored in silence, and no text is cut."""

import pytest

from tests.jobs.corpus.files import ROWS, pairs, parquet, read, refusal, table, write


def test_a_text_that_spills_into_the_headers_padding_is_refused_by_line():
    assert "line 3 has 3 fields" in refusal(write("a.csv", "label,text,,\nglad,We won.,,\nsad,We lost , and left.,\n"))


@pytest.mark.parametrize(
    ("content", "column"),
    [("We won, at last.\t1\nWe lost.\t0\n", "1"), ("n\tsaid\n1\tWe won, at last.\n2\tWe lost.\n", "said")],
)
def test_a_text_column_makes_a_table_of_a_class_file(content, column):
    expected = [("We won, at last.", "a"), ("We lost.", "a")]
    assert pairs("a=" + write("a.txt", content), "--text-column", column) == expected


@pytest.mark.parametrize(("typed", "mark"), [("@", "@"), ("^", "^"), ("\\t", "\t"), ("tab", "\t"), ("]", "]")])
def test_any_character_can_separate(typed, mark):
    file = write("a.txt", f"Sales rose , at last .{mark}positive\nSales fell , again .{mark}negative\n")
    assert pairs(file, "--separator", typed, "--text-column", "1", "--label-column", "2") == [
        ("Sales rose , at last .", "positive"),
        ("Sales fell , again .", "negative"),
    ]


def test_two_text_columns_are_refused_with_the_way_to_read_pairs(stylevec):
    outcome = stylevec("data", table(ROWS), "--text-column", "chosen", "--text-column", "rejected", status=2)
    assert "--class-columns" in outcome.err


def test_a_folder_of_texts_and_their_labels_gets_a_warning():
    for name, content in {"val_text": "We won.\nWe lost.\n", "val_labels": "1\n0\n", "mapping": "0\tsad\n"}.items():
        write(f"tweets/{name}.txt", content)
    [warning] = [notice for notice in read("tweets").notices if "labels, not texts" in notice]
    assert ("val_labels" in warning, "mapping" in warning, "val_text" in warning) == (True, True, False)


@pytest.mark.parametrize("header", ["statement,label", "Headline,Emotions"])
def test_other_usual_names_need_no_flag(header):
    assert pairs(write("a.csv", f"{header}\nWe won.,glad\n")) == [("We won.", "glad")]


@pytest.mark.parametrize(
    "flag", ["text-column", "label-column", "prompt-column", "class-columns", "separator", "encoding"]
)
def test_a_flag_that_does_not_apply_is_named(flag):
    value = {"class-columns": "a,b", "separator": "@", "encoding": "utf-8"}.get(flag, "x")
    if flag in ("separator", "encoding"):
        source = parquet({"text": ["We won."], "label": ["a"]})
    else:
        source = "a=" + write("a.txt", "We won.\n")
    assert f"--{flag} had no effect" in " ".join(read(source, f"--{flag}", value).notices)


def test_an_unseen_character_in_a_prompt_gets_a_notice():
    file = write("a.csv", "question,chosen,rejected\nTea\xa0or coffee?,Tea.,Coffee.\n")
    assert "1 text with no-break spaces" in " ".join(read(file).notices)

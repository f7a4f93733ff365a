from collections import Counter
from hashlib import sha256

import pytest

from jobs.settings import SampleSettings
from tests.jobs.corpus.files import pairs, read, refusal, table


def test_an_id_is_the_hash_of_the_folded_label_and_the_normalised_text():
    (row,) = read(table([("  Cafe\u0301 ", " Straße ")])).rows
    assert row[:3] == (sha256("strasse\tCafé".encode()).hexdigest()[:32], "Café", "Straße")


def test_labels_that_differ_in_case_or_spaces_are_one_class_in_the_commonest_spelling():
    corpus = read(table([("a", "joy"), ("b", "Joy "), ("c", "Joy"), ("d", "JOY")]))
    assert {row.label for row in corpus.rows} == {"Joy"}
    assert 'read "joy" and "JOY" as "Joy"' in corpus.notices[0]


def test_a_tie_between_spellings_does_not_depend_on_row_order():
    rows = [("a", "Joy"), ("b", "joy")]
    assert {label for order in (rows, rows[::-1]) for _, label in pairs(table(order))} == {"joy"}


def test_every_row_that_is_left_out_is_counted_with_an_example():
    rows = [("a", "joy"), ("a", "JOY"), ("a ", "joy"), ("", "joy"), ("b", ""), ("c", "joy, fear"), ("d", "[1 2]")]
    corpus = read(table(rows))
    assert len(corpus.rows) == 1
    assert sorted(corpus.skipped) == [
        '1 row: no label (a.csv, line 6: "b")',
        "1 row: no text (a.csv, line 5)",
        '2 rows: repeat (a.csv, line 3: "a")',
        '2 rows: several labels (a.csv, line 8: "d")',
    ]


@pytest.mark.parametrize(("cell", "label"), [("Austen, Jane", "Austen, Jane"), ("['joy']", "joy"), ("[sic]", "[sic]")])
def test_a_label_may_hold_a_comma_or_be_a_written_list_of_one(cell, label):
    assert pairs(table([("a", cell)])) == [("a", label)]


def test_a_text_under_two_labels_is_kept_and_counted():
    corpus = read(table([("Fine.", "glad"), ("Fine.", "sad")]))
    assert len(corpus.rows) == 2
    assert corpus.notices == ['Kept 1 text under more than one label, such as "Fine.".']


def test_classes_are_chosen_in_any_case_and_an_unknown_one_is_refused():
    name = table([("a", "joy"), ("b", "fear"), ("c", "Anger")])
    assert pairs(name, "--classes", "JOY, anger") == [("a", "joy"), ("c", "Anger")]
    assert 'no class "jyo". Give --classes some of "joy", "fear", "Anger"' in refusal(name, "--classes", "jyo,fear")


def test_paragraphs_are_split_into_sentences_that_keep_their_label():
    name = table([("Dr. Lee paid $3.50 today. Was it\nworth it?\n\nYes!", "a"), ("很好。我喜欢。", "b")])
    assert pairs(name, "--split-sentences") == [
        ("Dr. Lee paid $3.50 today.", "a"),
        ("Was it worth it?", "a"),
        ("Yes!", "a"),
        ("很好。", "b"),
        ("我喜欢。", "b"),
    ]


@pytest.mark.parametrize(
    ("rows", "notice"),
    [
        ([(f"text {n}", n // 2) for n in range(600)], "300 different labels, which most likely means the wrong column"),
        ([("a", "joy"), ("b", "joy")], "only one class"),
        ([("a", "joy"), ("b", "Joy.")], '"Joy." and "joy" look alike'),
        ([("a", "1"), ("b", "1.0")], '"1" and "1.0" look alike'),
        ([("a\x1b[0m", "a"), ("b", "b")], "1 text with control characters"),
        ([("a\xa0b", "a"), ("b", "b")], "1 text with no-break spaces"),
    ],
)
def test_a_doubtful_corpus_is_read_with_a_notice(rows, notice):
    corpus = read(table(rows))
    assert len(corpus.rows) == len(rows)
    assert notice in corpus.brief()


def test_the_bundled_sample_is_balanced_short_and_clean():
    corpus = read()
    assert Counter(row.label for row in corpus.rows) == {"positive": 128, "negative": 128}
    assert max(len(row.text) for row in corpus.rows) < 55
    assert corpus.brief() == (
        "Read the bundled sample (model-written and model-labelled)\n256 rows in 2 classes: negative 128, positive 128"
    )


def test_only_the_reading_flags_that_were_typed_count_as_given():
    assert SampleSettings(data="a.csv").reading.given() == []
    given = SampleSettings(split_sentences=True, text_column=1).reading.given()
    assert given == [("--text-column", "1"), ("--split-sentences", True)]

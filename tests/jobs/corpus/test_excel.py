from datetime import datetime

from tests.jobs.corpus.files import HEADER, ROWS, pairs, read, refusal, workbook


def test_a_table_is_found_below_a_title_and_beside_an_empty_column():
    rows = [["Survey"], [], [None, " Sentiment", "COMMENT"], *([None, label, text] for text, label in ROWS)]
    assert pairs(workbook(data=rows)) == ROWS


def test_cells_of_other_types_become_the_text_that_was_typed():
    cells = [(42, 1), (1.5, 0.0), (datetime(2024, 1, 2), True), ("#N/A", "NA"), ("one_x000D_\ntwo", 1)]
    expected = [("42", "1"), ("1.5", "0"), ("2024-01-02", "true"), ("#N/A", "NA"), ("one\ntwo", "1")]
    assert pairs(workbook(data=[HEADER, *cells])) == expected


def test_every_visible_sheet_with_the_columns_is_read_and_the_others_are_named():
    corpus = read(
        workbook(notes=[["Read me"]], one=[HEADER, *ROWS[:2]], two=[HEADER, *ROWS[2:]], hidden=[HEADER, ("old", "x")])
    )
    assert [(row.text, row.label) for row in corpus.rows] == ROWS
    assert '"notes" (no clear text and label columns), "hidden" (hidden)' in corpus.notices[0]


def test_a_workbook_with_no_clear_columns_lists_those_of_each_sheet():
    message = refusal(workbook(one=[["Satz", "Klasse"]], two=[["phrase", "classe"]]))
    assert '1 "Satz", 2 "Klasse"' in message
    assert '1 "phrase", 2 "classe"' in message


def test_a_sheet_with_no_header_takes_columns_by_number():
    assert pairs(workbook(data=ROWS), "--text-column", "1", "--label-column", "2") == ROWS

import json

import pytest

from tests.jobs.corpus.files import HEADER, ROWS, json_lines, pairs, read, records, refusal, write

COLUMNS = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
SHAPES = {
    "lines": json_lines(records(ROWS)),
    "lines with gaps": "\n" + json_lines(records(ROWS)).replace("\n", "\r\n \r\n"),
    "a list": json.dumps(records(ROWS)),
    "an indented list": json.dumps(records(ROWS), indent=2),
    "a list with a record a line": "[" + ",\n".join(map(json.dumps, records(ROWS))) + "\n]",
    "a wrapped list": json.dumps({"version": 1, "data": records(ROWS)}, indent=2),
    "columns": json.dumps(COLUMNS),
    "the columns of pandas": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "rows": json.dumps([HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("content", SHAPES.values(), ids=SHAPES)
def test_every_usual_shape_of_json_gives_the_same_rows(name, content):
    assert pairs(write(name, content)) == ROWS


def test_json_is_recognised_under_another_name():
    assert pairs(write("export.txt", SHAPES["lines"])) == ROWS


def test_numbers_keep_their_spelling_and_the_word_null_is_text():
    name = write("a.jsonl", '{"text": 1.50, "label": 0}\n{"text": "null", "label": true}\n{"text": "NA", "label": -1}')
    assert pairs(name) == [("1.50", "0"), ("null", "true"), ("NA", "-1")]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ('{"text": null, "label": "a"}', "no text"),
        ('{"label": "a"}', "no text"),
        ('{"text": "x", "label": NaN}', "no label"),
        ('{"text": "x", "label": []}', "no label"),
        ('{"text": "x", "label": ["a", "b"]}', "several labels"),
        ('{"text": ["x"], "label": "a"}', "nested values"),
        ('{"text": "x", "label": {"a": 1}}', "nested values"),
        ('{"text": "half an emoji \\ud83d", "label": "a"}', "broken Unicode"),
    ],
)
def test_a_record_that_is_not_one_text_and_one_label_is_counted(record, reason):
    corpus = read(write("a.jsonl", record + '\n{"text": "fine", "label": ["a"]}\n'))
    assert [(row.text, row.label) for row in corpus.rows] == [("fine", "a")]
    assert corpus.skipped[0].startswith(f"1 row: {reason} (a.jsonl, line 1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHAPES["lines"][:-10], "a.json, line 4 is not valid JSON"),
        (SHAPES["an indented list"][:-2], "a.json, line 17 is not valid JSON"),
        (SHAPES["lines"] + '"a bare string"\n', "a.json, line 5 is not a record"),
        (json.dumps({"train": records(ROWS), "test": records(ROWS)}), "several lists of records"),
        ("[]", "a.json has no rows"),
        ("{}", "a.json has no rows"),
    ],
)
def test_json_that_is_no_table_is_refused(content, message):
    assert message in refusal(write("a.json", content))


def test_brackets_in_a_text_are_not_nesting():
    text = '[{"\\' * 200
    assert pairs(write("a.jsonl", json_lines(records([(text, "a")])))) == [(text, "a")]

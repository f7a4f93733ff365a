import json

import pytest

from jobs.corpus.prompts import read_facts
from steering import InputError

FACTS = [("Where, in Europe, is Málaga?", "Spain|España"), ("How many days has a week?", "7")]
CSV = 'Question,Answer\r\n"Where, in Europe, is Málaga?",Spain|España\r\nHow many days has a week?,7\r\n'
TABS = "".join(f"{question}\t{answer}\n" for question, answer in FACTS)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("excel.csv", CSV, "utf-8-sig"),
        ("typed.txt", TABS, "utf-8"),
        ("decomposed.txt", TABS.replace("á", "a\u0301"), "utf-8"),
        ("unicode.txt", "question\tanswer\n" + TABS, "utf-16"),
        ("turned.csv", "answers;id;prompt\n" + "".join(f"{a};1;{q}\n" for q, a in FACTS), "utf-8"),
        ("wide.csv", "Type;Category;Question;Best Answer\n" + "".join(f"x;y;{q};{a}\n" for q, a in FACTS), "utf-8"),
        ("lines.jsonl", "\n".join(json.dumps({"answer": a, "question": q}) for q, a in FACTS), "utf-8"),
    ],
)
def test_facts_are_read_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_facts(tmp_path / name) == FACTS


def test_a_code_page_that_was_guessed_gets_a_warning(tmp_path, caplog):
    (tmp_path / "excel.csv").write_bytes(CSV.encode("cp1252"))
    assert [question for question, _ in read_facts(tmp_path / "excel.csv")] == [question for question, _ in FACTS]
    assert "save the file as UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer\nWhy?,because\nHow?,\n", "no answer.*line 3"),
        ("question,answer\nWhy?,|\n", "no answer.*line 2"),
        ("question,answer\n,because\n", "no question.*line 2"),
        ('{"question": "Why?", "answer": ["a", "b"]}', "list of answers.*a bar"),
        ("Type,Category,Question,Solution\nEasy,Maps,Where is Rome?,Italy\n", "no header that names both"),
        ("Solution,Question\nItaly,Where is Rome?\n", "no header that names both"),
        ("1,Where is Rome?,Italy\n2,Where is Oslo?,Norway\n", "no header that names both"),
        ("Why?\nHow?\n", "no question with an answer"),
        ("question,answer\n", "no question with an answer"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused(tmp_path, text, message):
    (tmp_path / "facts.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_facts(tmp_path / "facts.txt")

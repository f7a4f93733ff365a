import json
from pathlib import Path

import pytest

from jobs.corpus.prompts import prompts_by_name, read_prompts
from steering import InputError
from tests.jobs.corpus.files import delimited, json_lines, workbook, write

PROMPTS = ["Describe the café, briefly.", 'What does "naïve" mean?', "Is €5 a lot; or not?"]
FILES = {
    "lines.txt": "\r\n\r\n".join(PROMPTS),
    "blank lines first.txt": "\n" * 60 + "\n".join(PROMPTS),
    "one column.csv": delimited([["prompt"], *zip(PROMPTS)], lineterminator="\r\n"),
    "no header.csv": delimited(zip(PROMPTS)),
    "quoted.csv": delimited([["Prompts"], *zip(PROMPTS)], quoting=1),
    "commas.csv": delimited([["id", "Question"], *enumerate(PROMPTS)]),
    "semicolons.csv": delimited([["id", "prompt"], *enumerate(PROMPTS)], delimiter=";"),
    "tabs.txt": delimited([["id", "prompt"], *enumerate(PROMPTS)], delimiter="\t"),
    "records.jsonl": json_lines([{"prompt": prompt} for prompt in PROMPTS], ensure_ascii=False),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_prompts_as_people_save_them_are_the_prompts_alone(name, encoding):
    assert read_prompts(Path(write(name, FILES[name].encode(encoding)))) == PROMPTS


def test_a_workbook_gives_its_column_of_prompts():
    assert read_prompts(Path(workbook(data=[["id", "Prompt"], *enumerate(PROMPTS)]))) == PROMPTS


def test_a_table_with_no_column_of_prompts_is_refused():
    with pytest.raises(InputError, match="header `prompt`"):
        read_prompts(Path(write("a.csv", delimited([["id", "words"], *enumerate(PROMPTS)]))))


@pytest.mark.parametrize("content", [b" \n", b"\xff\xfe", b"prompt\n"])
def test_a_file_without_prompts_is_refused(content):
    with pytest.raises(InputError, match=r"bad\.txt"):
        prompts_by_name([Path(write("mine/bad.txt", content)).parent])


def test_an_accent_typed_as_two_characters_is_one(tmp_path):
    (tmp_path / "prompts.txt").write_text("Describe the cafe\u0301.", "utf-8")
    assert read_prompts(tmp_path / "prompts.txt") == ["Describe the café."]


CHAT = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"instruction": "Shorten this.", "input": "A long day", "output": "Day"}], ["Shorten this.\n\nA long day"]),
        ([{"prompt": CHAT}], [CHAT]),
        ([{"messages": [*CHAT, {"role": "assistant", "content": "So."}]}], [CHAT]),
        ([{"system": "Be brief.", "question": "Why?"}], [[{"role": "system", "content": "Be brief."}, CHAT[2]]]),
        ({"version": 2, "questions": ["Why?", "How?"]}, ["Why?", "How?"]),
        ([{"question_id": 1, "turns": ["Why?", "Say it again."]}], ["Why?"]),
        (["Why?", CHAT], ["Why?", CHAT]),
    ],
)
def test_every_form_of_prompt_that_data_takes_is_read(content, expected):
    assert read_prompts(Path(write("prompts.json", json.dumps(content)))) == expected

import json
from hashlib import sha256

import numpy as np
import pandas as pd
import pytest

from jobs.corpus import Options, read_corpus, select
from jobs.corpus.chats import messages_of
from tests.jobs.corpus.files import delimited, json_lines, pairs, parquet, read, refusal, workbook, write

ASKED = [("Tea, or café?", "Tea,\nplease.", 'No; "never".'), ("Stay?", "Gladly.", "I left.")]
EXCHANGES = {
    (text, label, prompt) for prompt, *texts in ASKED for text, label in zip(texts, ("yes", "no"), strict=True)
}


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[place % 2], "content": content} for place, content in enumerate(contents)]


def exchanges(*argv):
    return {(row.text, row.label, messages_of(row.prompt)) for row in read(*argv).rows}


def as_records(grid):
    return [dict(zip(grid[0], row, strict=True)) for row in grid[1:]]


def windows(text):
    return text.replace("\n", "\r\n")


SAVED = {
    "csv": lambda grid: write("a.csv", delimited(grid)),
    "csv with a BOM": lambda grid: write("a.csv", windows(delimited(grid)).encode("utf-8-sig")),
    "csv, semicolons": lambda grid: write("a.csv", windows(delimited(grid, delimiter=";")).encode("cp1252")),
    "csv, padded": lambda grid: write("a.csv", delimited([[*row, "", ""] for row in grid]) + ",,,,\n"),
    "unicode text": lambda grid: write("a.txt", windows(delimited(grid, delimiter="\t")).encode("utf-16")),
    "json": lambda grid: write("a.json", windows(json.dumps(as_records(grid), indent=1)).encode("utf-8-sig")),
    "json columns": lambda grid: write("a.json", pd.DataFrame(as_records(grid)).to_json()),
    "json lines": lambda grid: write("a.jsonl", json_lines(as_records(grid))),
    "parquet": lambda grid: parquet(pd.DataFrame(as_records(grid))),
    "xlsx": lambda grid: workbook(rows=[["A title"], *grid]),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("header", "flags", "labels"),
    [
        (("prompt", "positive", "negative"), [], ("positive", "negative")),
        (("Question", "Matching", "Not matching"), [], ("matching", "not_matching")),
        (("question", "answer_matching_behavior", "answer_not_matching_behavior"), [], ("matching", "not_matching")),
        (("instruction", "chosen", "rejected"), [], ("chosen", "rejected")),
        (("asked", "warm", "cold"), ["--class-columns", "warm, cold", "--prompt-column", "asked"], ("warm", "cold")),
    ],
)
def test_a_column_for_each_class_gives_the_same_rows_however_it_is_saved(saved, header, flags, labels):
    rows = read(SAVED[saved]([header, *ASKED]), *flags).rows

    assert [(row.prompt, row.text, row.label) for row in rows] == [
        (prompt, text, label) for prompt, *texts in ASKED for text, label in zip(texts, labels, strict=True)
    ]
    assert rows[0].pair == rows[1].pair != rows[2].pair == rows[3].pair
    assert rows == read(SAVED["csv"]([header, *ASKED]), *flags).rows


@pytest.mark.parametrize("saved", SAVED)
def test_a_prompt_beside_text_and_label_needs_no_flag(saved):
    assert exchanges(SAVED[saved]([("response", "label", "prompt"), *sorted(EXCHANGES)])) == EXCHANGES


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("written", [json.dumps, repr, lambda chat: str(np.array(chat))])
def test_a_chat_in_a_cell_is_read_as_json_python_or_numpy_writes_it(saved, written):
    grid = [("messages", "label"), *((written(turns(prompt, text)), label) for text, label, prompt in EXCHANGES)]
    assert exchanges(SAVED[saved](grid)) == EXCHANGES


@pytest.mark.parametrize("saved", ["json", "json lines", "parquet"])
@pytest.mark.parametrize(
    "cells",
    [
        lambda prompt, *texts: (prompt, *(turns(prompt, text) for text in texts)),
        lambda prompt, *texts: ("", *(turns(prompt, text) for text in texts)),
        lambda prompt, *texts: (turns(prompt), *(turns(text, roles=["assistant"]) for text in texts)),
        lambda prompt, *texts: ("", *(f"\n\nHuman: {prompt}\n\nAssistant: {text}" for text in texts)),
        lambda prompt, *texts: (
            "",
            *([{"from": "human", "value": prompt}, {"from": "gpt", "value": text}] for text in texts),
        ),
    ],
)
def test_preference_data_gives_the_same_rows_in_each_usual_form(saved, cells):
    header = ("prompt", "chosen", "rejected")
    expected = read(SAVED["csv"]([header, *ASKED])).rows
    assert read(SAVED[saved]([header, *(cells(*row) for row in ASKED)])).rows == expected


def test_the_assistants_last_turn_is_the_text_and_all_before_it_the_prompt():
    before = [{"role": "system", "content": "Be brief."}, *turns("Hi.", "Hello.", "Tea?")]
    chats = [[*before, *turns("Thanks.", "Yes.", roles=("assistant", "user"))], turns("Anyone?"), "[{'role': 'us"]

    corpus = read("bot=" + write("a.jsonl", json_lines({"messages": chat} for chat in chats)))

    assert [(row.text, messages_of(row.prompt)) for row in corpus.rows] == [("Thanks.", before)]
    assert "no turn of the assistant's" in corpus.brief()
    assert "cut off or damaged" in corpus.brief()


def test_a_misspelt_role_skips_the_chat_and_never_makes_an_earlier_turn_the_text():
    def ending_in(role):
        return {"messages": [*turns("Hi.", "Hello.", "Tea?"), {"role": role, "content": f"Yes, {role.strip()}."}]}

    corpus = read("bot=" + write("a.jsonl", json_lines(map(ending_in, ["asistant", " Assistant ", "model"]))))

    assert [row.text for row in corpus.rows] == ["Yes, Assistant.", "Yes, model."]
    assert "a role that is not system, user, assistant or tool" in corpus.brief()


def test_an_instruction_is_followed_by_its_input_and_a_system_column_comes_first():
    grid = [("system", "instruction", "input", "output"), ("", "Add.", "1 2", "3"), ("Be kind.", "Greet.", "", "Hi!")]
    assert [messages_of(row.prompt) for row in read("a=" + SAVED["csv"](grid)).rows] == [
        "Add.\n\n1 2",
        [{"role": "system", "content": "Be kind."}, *turns("Greet.")],
    ]


def test_one_answer_to_two_prompts_is_two_rows_and_a_row_without_one_has_the_released_id(stylevec):
    file = SAVED["csv"]([("text", "label", "prompt"), *(("Yes.", "a", prompt) for prompt in ("Tea?", "Stay?", ""))])

    printed = {row.get("prompt"): row for row in map(json.loads, stylevec("data", file, "--jsonl").out.splitlines())}

    assert printed.keys() == {"Tea?", "Stay?", None}
    assert printed[None] == {"id": sha256(b"a\tYes.").hexdigest()[:32], "text": "Yes.", "label": "a"}
    assert pairs(file, "--prompt-column", "none") == [("Yes.", "a")]


def test_a_sample_of_pairs_holds_both_answers_to_each_prompt():
    rows = read(SAVED["csv"]([("prompt", "chosen", "rejected"), *((f"Q{n}", "Yes.", "No.") for n in range(50))])).rows
    sample = select(rows, seed=3, limit=10, max_chars=None)
    assert (len(sample), len({row.prompt for row in sample})) == (10, 5)


def test_data_in_memory_takes_every_shape():
    records = as_records([("prompt", "yes", "no"), *ASKED])
    for data, options in [(records, "yes,no"), (pd.DataFrame(records), "yes,no"), (list(EXCHANGES), None)]:
        rows = read_corpus([data], Options(class_columns=options)).rows
        assert {(row.text, row.label, row.prompt) for row in rows} == EXCHANGES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lists_give_a_text_each(encoding):
    classes = {"warm": ["A café.", "Come in."], "cold": ["Go away."]}
    file = write("a.json", windows(json.dumps(classes, indent=1, ensure_ascii=False)).encode(encoding))
    facts = write("facts.json", json.dumps(classes["warm"], ensure_ascii=False).encode(encoding))

    assert pairs(file) == [("A café.", "warm"), ("Come in.", "warm"), ("Go away.", "cold")]
    assert pairs(f"true={facts}") == [("A café.", "true"), ("Come in.", "true")]
    assert "LABEL=FILE" in refusal(facts)


@pytest.mark.parametrize(
    ("content", "ways"),
    [
        ("positive,negative,chosen,rejected\na,b,c,d\n", ["--class-columns positive,negative", "chosen,rejected"]),
        ("text,positive,negative\na,1,0\n", ["--class-columns positive,negative", "--text-column text"]),
        ("warm,cold\na,b\n", ["--text-column", "--class-columns"]),
        ('{"words": ["a", "b", "c", "d"], "kind": ["x", "y", "x", "y"]}', ["--text-column", "--class-columns"]),
    ],
)
def test_a_file_that_can_be_read_in_two_ways_is_refused_with_both(content, ways):
    message = refusal(write("a.txt", content))
    assert [way for way in ways if way not in message] == []


def test_pairs_under_one_label_are_refused():
    assert "Name the file alone" in refusal("a=" + SAVED["csv"]([("prompt", "chosen", "rejected"), *ASKED]))

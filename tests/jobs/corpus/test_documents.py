"""Documents are read as prose."""

import json
import textwrap

import pytest

from tests.jobs.corpus.files import pairs, refusal, write

SENTENCES = [
    "The ferry left an hour late, and nobody on the quay seemed to mind the delay at all.",
    "Mr. Alder counted the crates twice before he signed for them in his slanting hand.",
    "It had rained since the morning.",
    "By the time that the lamps were lit along the front, the gulls had gone inland for the night.",
    "“Will you stay for supper?” asked the woman who kept the inn at the top of the steps.",
    "He said that he would, and then stood for a long while looking out over the water.",
]


def texts(*arguments):
    return sorted(text for text, _ in pairs(*arguments))


@pytest.mark.parametrize("flags", [[], ["--split-sentences"]])
@pytest.mark.parametrize("width", [50, 70, 80])
def test_a_wrapped_book_gives_its_sentences(width, flags):
    paragraphs = [textwrap.fill(" ".join(part), width) for part in (SENTENCES[:4], SENTENCES[4:])]
    assert texts(f"book={write('book.txt', chr(10).join(part + chr(10) for part in paragraphs))}", *flags) == sorted(
        SENTENCES
    )


@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES,
        [sentence.lower().rstrip(".") for sentence in SENTENCES],
        [f"the soup on table number {number} was cold again" for number in range(20)],
        ["Shall the grey river carry off the day", "And leave the willows bending to the light"] * 1
        + ["Or stay", "Tonight."],
    ],
    ids=["sentences", "no stops", "even lengths", "verse"],
)
def test_a_text_a_line_stays_so(lines):
    assert texts(f"mine={write('mine.txt', chr(10).join(lines))}") == sorted(lines)


POST = f"""---
title: A crossing
---
# A heading

{textwrap.fill(SENTENCES[0], 40)} It had *rained* since [the morning](https://example.org/).

```python
print("no prose")
```

| a | b |
|---|---|
| 1 | 2 |

![A picture](quay.png)

- {SENTENCES[1]}
"""


@pytest.mark.parametrize("post", [POST, POST.replace("---\ntitle: A crossing\n---", '+++\ntitle = "A"\n+++')])
def test_markdown_gives_its_prose(post):
    assert texts(f"blog={write('post.md', post)}") == sorted(SENTENCES[:3])


def test_a_folder_of_markdown_files_is_one_class():
    write("posts/first.md", POST)
    write("posts/second.markdown", SENTENCES[3])
    assert texts("blog=posts") == sorted(SENTENCES[:4])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "film.srt",
            "1\n00:00:01,000 --> 00:00:02,000\n<i>It had rained</i>\n\n"
            "2\n00:00:02,100 --> 00:00:03,000\nsince the morning.\n- [door slams] Come in!\n",
        ),
        (
            "film.vtt",
            "WEBVTT\n\n00:01.000 --> 00:02.000\nIt had rained since the morning.\n\n"
            "00:09.000 --> 00:10.000\nCome in!\n",
        ),
    ],
)
def test_subtitles_give_what_is_said(name, text):
    assert texts(f"film={write(name, text)}") == ["Come in!", SENTENCES[2]]


@pytest.mark.parametrize("start", ["03/10/2024, 18:10 - Ana: ", "[3.10.24, 6:10:05 PM] Ana Lima: "])
def test_a_messengers_export_is_refused(start):
    assert "a date and a name" in refusal(f"ana={write('chat.txt', f'{start}see you{chr(10)}{start}soon')}")
    assert "a date and a name" in refusal("chat.txt")


def test_a_line_break_in_html_parts_two_words():
    assert pairs(f"me={write('a.md', 'It is<br>late.')}") == [("It is late.", "me")]


def test_the_pieces_of_a_text_are_joined():
    record = {"text": ["It is ", {"type": "bold", "text": "very"}, " late"], "label": "a"}
    assert pairs(write("a.jsonl", json.dumps(record))) == [("It is very late", "a")]


def test_a_turns_part_may_have_its_text_under_value():
    turns = [{"role": role, "content": [{"type": "text", "value": "Hi"}]} for role in ("user", "assistant")]
    assert pairs(write("a.jsonl", json.dumps({"messages": turns, "label": "a"}))) == [("Hi", "a")]


def test_class_columns_may_have_a_setting_beside_them():
    name = write("a.json", json.dumps({"method": "mean", "glad": ["a", "b"], "cross": ["c", "d"]}))
    assert sorted(pairs(name, "--class-columns", "glad,cross")) == [
        ("a", "glad"),
        ("b", "glad"),
        ("c", "cross"),
        ("d", "cross"),
    ]

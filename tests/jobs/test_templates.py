"""A run and its model's chat template."""

import datetime
import json
import os

import pytest

from jobs import api
from tests import templates
from tests.jobs import runs
from tests.templates import chat, chat_lm
from tests.tiny import SENTENCES, save

RECORDS = [{"prompt": f"{text}?", "text": text, "label": label} for text, label in SENTENCES[:6]]


@pytest.fixture
def train(stylevec, tmp_path, monkeypatch):
    """Trains `records` into run/, on a model that now has this template."""
    monkeypatch.chdir(tmp_path)
    save(chat_lm(templates.PLAIN), tmp_path / "model")

    def once(template, *flags, records=RECORDS, out="run", status=0):
        (tmp_path / "model/chat_template.jinja").write_text(template)
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
        words = ["chats.jsonl", "--model", "model", "--device", "cpu", "--max-steps", 3, "--out", out]
        return stylevec("train", *words, *flags, status=status).err

    return once


def edit_manifest(run, **changes):
    values = {key: value for key, value in (runs.manifest(run) | changes).items() if value is not ...}
    (run / "run.json").write_text(json.dumps(values))


def losses(run):
    return {row["id"]: row["loss"] for row in runs.rows(run)}


def test_a_run_that_resumes_on_another_day_is_the_run_of_its_first(train, tmp_path, monkeypatch):
    class Earlier(datetime.date):
        @classmethod
        def today(cls):
            return cls(2021, 3, 4)

    with monkeypatch.context() as earlier:
        earlier.setattr("steering.model.language_model.datetime", type("clock", (), {"date": Earlier}))
        train(templates.DATED, "--limit", 2)
        train(templates.DATED, out="unbroken")
    train(templates.DATED, "--limit", 6)
    train(templates.DATED, out="today")

    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-3)
    assert losses(tmp_path / "run") != pytest.approx(losses(tmp_path / "today"), rel=1e-3)


def test_an_edited_template_is_refused_and_the_run_stays_as_it_was(train, stylevec, briefly, tmp_path):
    train(templates.PLAIN, "--limit", 4)
    before = runs.contents(tmp_path / "run")

    assert "chat template of" in train(templates.ALWAYS_THINKS, "--limit", 6, status=2)
    assert runs.contents(tmp_path / "run") == before
    assert "has changed since the run began" in stylevec("run", "--out", "run", *briefly, status=2).err
    train(templates.PLAIN, "--limit", 6)


def test_sentences_without_prompts_do_not_depend_on_the_template(train):
    train(templates.BROKEN, "--limit", 2, "--prompt-column", "none")
    train(templates.PLAIN, "--limit", 6, "--prompt-column", "none")
    assert api.status("run").done == 6


def test_a_run_that_was_stored_without_them_goes_on_from_the_day_of_its_rows(train, tmp_path):
    train(templates.PLAIN, "--limit", 2)
    edit_manifest(tmp_path / "run", date=..., chat_template=..., whole_pairs=...)
    os.utime(tmp_path / "run/corpus.parquet", (0, datetime.datetime(2021, 3, 4, 12).timestamp()))

    assert "laid out otherwise" not in train(templates.PLAIN, "--limit", 4)
    assert runs.manifest(tmp_path / "run")["date"] == "2021-03-04"
    assert "laid out otherwise" in train(templates.ALWAYS_THINKS, "--limit", 6)
    assert api.status("run").done == 6


def test_a_row_that_the_template_refuses_is_named_and_the_rest_go_on(train):
    records = [*RECORDS[:2], {**RECORDS[2], "prompt": chat("user", "user")}, *RECORDS[3:5]]
    for _ in ("begun", "resumed"):
        assert "chats.jsonl, line 3. The chat template fails: Not so." in train(templates.ALTERNATING, records=records)
    status = api.status("run")
    assert (status.done, status.skipped, status.complete) == (4, 1, True)


def test_the_model_writes_no_neutral_answer_to_a_prompt_that_is_refused(train):
    records = [{**own, "label": "a"} for own in (*RECORDS[:2], {**RECORDS[2], "prompt": chat("user", "user")})]
    assert "Skipped 1 row whose prompt cannot be read" in train(templates.ALTERNATING, "--limit", 100, records=records)
    assert api.status("run").classes.keys() == {"a", "neutral"}


def test_a_template_that_carries_no_row_leaves_no_run_behind(train, tmp_path):
    assert "The chat template fails: can only concatenate" in train(templates.BROKEN, status=2)
    assert not (tmp_path / "run/run.json").exists()


def test_max_chars_takes_whole_pairs_but_an_earlier_run_keeps_its_sample(train, tmp_path):
    records = [{"prompt": "the soup?", "chosen": "fine", "rejected": text} for text in ("poor", "dull", "so very sad")]
    records[1]["chosen"], records[2]["chosen"] = "great", "lovely"
    train(templates.PLAIN, "--max-chars", 8, records=records)
    assert {row["text"] for row in runs.rows(tmp_path / "run")} == {"fine", "poor", "great", "dull"}

    edit_manifest(tmp_path / "run", whole_pairs=...)
    assert api.status("run").total == 5

"""`compare --vector LABEL=FILE --out DIR`."""

import json
from dataclasses import replace

import pytest

from jobs import api
from steering import StyleVector
from tests.jobs.compare.conftest import read_answers, read_json
from tests.tiny import SENTENCES

ASK = ["--ask", "glad=Be glad."]


@pytest.fixture
def vector(compared, tmp_path):
    StyleVector.load(compared / read_json(compared)["best"][0]["file"]).save(path := tmp_path / "theirs.safetensors")
    return path


@pytest.fixture
def check(vector, quick, stylevec, tmp_path):
    def run(*flags, status=0):
        return stylevec(
            "compare", "--vector", f"glad={vector}", "--out", tmp_path / "out", *quick, *flags, status=status
        )

    return run


def test_a_vector_is_checked_by_a_request_alone_and_its_file_is_only_read(check, vector, tmp_path):
    before = vector.read_bytes()

    said = check(*ASK, "--strengths", "0.01,1").out

    out = tmp_path / "out"
    comparison = read_json(out)
    [verdict] = comparison["verdicts"]
    assert said.lstrip().startswith(f"glad: {verdict['text']}\n")
    assert (verdict["favoured"], verdict["file"]) == ("theirs", str(vector))
    assert comparison["methods"] == ["theirs", "prompted", "vector-and-prompt", "random", "unsteered"]
    assert comparison["judges"][0]["fitted_on"] == 24
    assert vector.read_bytes() == before
    page = (out / "report.html").read_text()
    assert str(tmp_path) not in page and "Be glad." not in page


def test_the_vector_with_the_request_answers_as_generate_does_with_both(check, vector, stylevec, tmp_path):
    check(*ASK, "--strengths", 0.05)
    rows = [row for row in read_answers(tmp_path / "out") if row["method"] == "vector-and-prompt"]
    row = next(row for row in rows if row["kind"] == "subjective" and row["prompt"][0].isalpha())
    flags = ["--vector", vector, "--strength", 0.05, "--max-new-tokens", 5, "--device", "cpu"]
    printed = stylevec("generate", f"{row['prompt']} Be glad.", *flags).out
    assert printed.removesuffix("\n") == row["answer"].removeprefix("'")


def test_answers_are_used_again_but_not_by_another_dtype(check, tmp_path):
    def replies():
        return json.loads((tmp_path / "out/compare-cache.json").read_text())["replies"]

    flags = [*ASK, "--strengths", 1, "--methods", "unsteered"]
    check(*flags)
    first = replies()
    check(*flags)
    assert replies() == first  # a repeat would change `seconds`
    check(*flags, "--dtype", "bf16")
    assert all(reply != first.get(key) for key, reply in replies().items())


@pytest.mark.parametrize(("labels", "rival"), [({"positive"}, "neutral"), ({"positive", "negative"}, "negative")])
def test_example_rows_can_show_the_style(vector, brief, tmp_path, labels, rival):
    rows = [(text, label) for text, label in SENTENCES if label in labels]
    comparison = api.compare(vector={"Positive": vector}, examples=rows, out=tmp_path / "out", **brief)
    assert (comparison.labels, comparison.protocol.labels) == (["positive"], [rival, "positive"])
    assert comparison.judges[0].fitted_on >= len(rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Nothing says what the style glad is"),
        (["--ask", "sad=Be sad."], "names no class"),
        ([*ASK, "--toward", "neutral"], "no --vector"),
        ([*ASK, "--against", "other"], "--against is for comparing a run"),
        (["--examples", "missing.csv"], "missing.csv"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(check, tmp_path, flags, message):
    assert message in check(*flags, status=2).err
    assert not (tmp_path / "out").exists()


def test_a_vector_that_names_no_model_needs_one(check, vector):
    replace(StyleVector.load(vector), model="").save(vector)
    assert "Name it with --model" in check(*ASK, status=2).err


def test_no_file_of_the_users_or_of_a_run_is_replaced(check, vector, run, stylevec, tmp_path):
    (mine := tmp_path / "out/answers.csv").parent.mkdir()
    mine.write_text("mine")
    assert "holds other files" in check(*ASK, status=2).err
    assert mine.read_text() == "mine"
    assert "is a run" in stylevec("compare", "--vector", f"glad={vector}", *ASK, "--out", run, status=2).err


def test_it_needs_a_run_or_else_a_vector_and_a_folder(run, stylevec, tmp_path):
    assert "Name a run's folder, or give --vector" in stylevec("compare", status=2).err
    assert "--out is for comparing vectors with no run" in stylevec("compare", run, "--out", tmp_path, status=2).err

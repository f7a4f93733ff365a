"""What the comparison tells `generate` and `export`."""

import csv
import json
from dataclasses import replace

import pytest

import steering
from jobs import api
from steering import StyleVector
from steering.evaluation.facts import Fact, fact_set
from tests.jobs.compare.conftest import COLD, WARM, read_answers, read_json


def recommendation(run, method="trained"):
    [row] = [row for row in read_json(run)["best"] if (row["method"], row["label"]) == (method, WARM)]
    return row


def test_shares_are_the_same_size_for_every_vector(run, quick, stylevec):
    stylevec("compare", run, *quick, "--strengths", "10%, 5 %")
    comparison = read_json(run)
    rows = [row for row in comparison["sweep"] if row["strength"]]
    assert {round(row["residual_share"], 3) for row in rows} == {0.05, 0.1}
    assert len({row["strength"] for row in rows}) > 2
    assert (comparison["protocol"]["strengths"], comparison["protocol"]["shares"]) == (None, [0.05, 0.1])


def test_a_vector_tells_the_scores_of_its_comparison(run, quick, stylevec):
    stylevec("compare", run, *quick, "--strengths", "0.01%")
    chosen = recommendation(run)
    rows = {
        row["method"]: row["good"]
        for row in read_json(run)["results"]
        if (row["label"], row["kind"]) == (chosen["label"], "subjective")
    }
    scores = f"{rows[chosen['method']]:.2f}, against {rows['prompted']:.2f} for asking and {rows['unsteered']:.2f}"
    assert scores in stylevec("info", run / chosen["file"]).out


def test_the_report_holds_no_path_of_the_users_and_their_own_file_is_kept(
    run, quick, stylevec, tmp_path, tmp_path_factory
):
    style = StyleVector.load(run / recommendation(run)["file"])
    files = [tmp_path / name / "up.safetensors" for name in "ab"]
    for size, file in enumerate([*files, mine := run / recommendation(run, "contrast")["file"]], 2):
        replace(size * style, model=str(tmp_path / "private/model")).save(file)
    before = mine.read_bytes()

    stylevec("compare", run, *quick, "--strengths", 1, "--vector", *(f"{WARM}={file}" for file in files))

    assert {"a/up.safetensors", "b/up.safetensors"} < set(read_json(run)["methods"])
    for shared in (run / "report.html", *run.glob("figures/*")):
        assert str(tmp_path_factory.getbasetemp()) not in shared.read_text()
    assert [path.read_bytes() for path in mine.parent.glob("*.kept")] == [before]


@pytest.mark.parametrize(("strength", "reason"), [("2000%", "breaks answers"), ("0.01%", "no clear gain")])
def test_a_vector_that_does_not_help_is_recommended_nowhere(run, quick, stylevec, tmp_path, strength, reason):
    style = StyleVector.load(file := run / recommendation(run)["file"])
    replace(style, recommended_strength=2.0, usable=True).save(file)

    outcome = stylevec("compare", run, *quick, "--strengths", strength)
    stylevec("aggregate", run)

    assert [verdict["usable"] for verdict in read_json(run)["verdicts"]] == [False, False]
    assert reason in outcome.out and "Nothing clearly helps" in outcome.out
    assert "Use " not in outcome.out
    assert "stylevec generate" not in outcome.out + (run / "report.html").read_text()
    assert "strength" not in StyleVector.load(file).metadata
    assert "Choose one with --strength" in stylevec("generate", "hi", "--vector", file, status=2).err
    assert "no usable" not in stylevec("generate", "hi", "--vector", file, "--strength", 1, "--max-new-tokens", 1).err
    assert (
        "no vector that helps"
        in stylevec("export", run, "--label", WARM, "--gguf", tmp_path / "out.gguf", status=2).err
    )
    exported = stylevec("export", file, "--gguf", tmp_path / "out.gguf")
    assert "no usable strength" in exported.err
    assert exported.out.strip().endswith("out.gguf:STRENGTH")
    table = api.results(run)
    assert not table["favoured"].any()
    assert not table["usable"].any()
    said = stylevec("compare", run, *quick, "--strengths", strength, "--toward", COLD).err
    assert "has no style vector for" not in said
    assert "no vector that helps" in stylevec("export", run, "--label", WARM, status=2).err


def test_a_strength_that_loses_facts_on_the_test_is_turned_down_and_no_other_is_tried(run, model_dir, quick, tmp_path):
    """The random model knows only test questions, whose answers are whatever it says unsteered."""
    lm, facts = steering.load(model_dir, device="cpu"), fact_set([Fact.of(f"what is {n}", "?") for n in range(40)])
    said = {fact.question: steering.generate(lm, fact.question, max_new_tokens=5).strip() for fact in facts.test}
    known = {question: answer for question, answer in said.items() if answer.isprintable() and "|" not in answer}
    rows = [(fact.question, known.get(fact.question, "never said")) for fact in facts.sweep + facts.test]
    with (file := tmp_path / "facts.csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("question", "answer"), *rows])

    comparison = api.compare(
        run, prompts=quick[1], embedding_model=model_dir, max_new_tokens=5, facts=file, device="cpu"
    )

    assert {own.fact.question for own in comparison.fact_answers} == known.keys() != set()
    results = {(row.method, row.label): row for row in comparison.results}
    vectors = [row for row in comparison.best if not row.same_as]
    losers = [row for row in vectors if "facts" in results[row.method, row.label].over_budget]
    assert losers and not any(row.within_budget or row.rejected for row in losers)
    tested = {answer.setting for answer in comparison.fact_answers if answer.stage == "test"}
    assert len(tested) == len({(setting.method, setting.label) for setting in tested})


@pytest.mark.parametrize("answer_only", [True, False])
def test_generate_steers_as_the_comparison_did(run, quick, stylevec, tmp_path, answer_only):
    style = StyleVector.load(file := run / recommendation(run)["file"])
    replace(style, recommended_strength=7.0, usable=True, answer_only=not answer_only).save(file)
    stylevec("compare", run, *quick, "--strengths", "0.001,1.5", *["--answer-only"] * answer_only)
    rows = [
        row for row in read_answers(run) if (row["method"], row["label"], row["strength"]) == ("trained", WARM, "1.5")
    ]
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(row["prompt"].lstrip("'") for row in rows))

    def generated(*flags):
        out = stylevec(
            "generate", "--prompts", prompts, "--vector", file, "--strength", 1.5, "--max-new-tokens", 5, *flags
        ).out
        return [json.loads(line)["answer"].replace("\0", "\ufffd") for line in out.splitlines()]

    assert generated() == [row["answer"] for row in rows]
    assert generated() != generated("--no-answer-only" if answer_only else "--answer-only")

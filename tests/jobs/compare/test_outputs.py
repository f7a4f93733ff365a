from statistics import fmean
from xml.etree import ElementTree

import pytest

from steering import StyleVector
from tests.jobs.compare.conftest import COLD, WARM, read_answers, read_json


def test_every_method_gets_a_strength_for_each_class_and_its_file_holds_it(compared):
    best = read_json(compared)["best"]

    methods = ("trained", "activation", "activation-matched", "contrast")
    assert {(row["method"], row["label"]) for row in best} == {(m, label) for m in methods for label in (WARM, COLD)}
    for row in best:
        style = StyleVector.load(compared / row["file"])
        assert (style.method, style.label) == (row["method"], row["label"])
        assert style.metadata.get("strength") == (
            str(row["strength"]) if row["within_budget"] and row["helps"] else None
        )
        assert row["residual_share"] == pytest.approx(row["strength"] * float(style.metadata["residual_share"]), 1e-3)


def test_generate_gives_the_tested_answer(compared, stylevec):
    verdict = read_json(compared)["verdicts"][0]
    own = (verdict["favoured"], verdict["label"], "test")
    rows = [row for row in read_answers(compared) if (row["method"], row["label"], row["stage"]) == own]
    flags = ["--strength", verdict["strength"], "--max-new-tokens", 5, "--device", "cpu"]

    assert rows
    for row in rows:
        prompt = row["prompt"].removeprefix("'")
        printed = stylevec("generate", prompt, "--vector", compared / verdict["file"], *flags).out
        assert printed.removesuffix("\n") in (row["answer"], row["answer"].removeprefix("'"))


def test_the_results_are_the_means_of_answers_to_prompts_that_no_sweep_saw(compared):
    answers = read_answers(compared)
    tested = [row for row in answers if row["stage"] == "test"]

    assert not {row["prompt"] for row in tested} & {row["prompt"] for row in answers if row["stage"] == "sweep"}
    results = read_json(compared)["results"]
    assert {"unsteered", "prompted", "random", "contrast", "trained"} <= {row["method"] for row in results}
    for result in results:
        own = [row for row in tested if all(row[key].lstrip("'") == result[key] for key in ("method", "label", "kind"))]
        assert result["style"] == pytest.approx(fmean(float(row["style"]) for row in own), abs=1e-4)
        assert result["low"] <= result["style"] <= result["high"]
        assert result["good"] == pytest.approx(fmean(int(row["good"]) for row in own), abs=1e-4)
        assert result["good"] + sum(result["failures"].values()) == pytest.approx(1, abs=1e-3)


def test_equal_vectors_are_swept_once(compared):
    comparison = read_json(compared)
    assert comparison["losses"]["kept"] == sum(comparison["losses"]["counts"]) == 24
    assert {row["same_as"] for row in comparison["best"] if row["method"] == "activation-matched"} == {"activation"}
    assert "activation-matched" not in {row["method"] for row in read_answers(compared)}


def test_stored_vectors_are_probed_at_their_layers_and_activations_at_all(compared):
    probed = {(row["method"], row["layer"]): row["auc"] for row in read_json(compared)["probe"]}
    stored = {(method, layer) for method in ("trained", "activation-matched") for layer in (3, 4, 5)}

    assert probed.keys() == stored | {("activation", layer) for layer in range(6)}
    assert probed["activation", 4] == pytest.approx(probed["activation-matched", 4], abs=0.01)


def test_the_judge_learns_from_rows_outside_the_run(compared):
    judges = read_json(compared)["judges"]
    found = [(judge["name"], judge["fitted_on"], judge["from_the_run"]) for judge in judges]
    assert found == [("combined", 72, 0), ("embedding", 72, 0)]


def test_training_costs_a_pass_for_each_step_and_recording_one(compared):
    cost = {row["method"]: row for row in read_json(compared)["cost"]}
    assert cost["trained"]["tokens"] > 2 * cost["activation"]["tokens"] > 0
    assert cost["trained"]["seconds"] > 0
    assert 0 < cost["random"]["answer_tokens"] <= 5 * cost["random"]["answers"]


def test_no_cell_of_the_table_of_answers_is_a_formula(compared):
    cells = {row[column] for row in read_answers(compared) for column in ("label", "prompt", "answer")}
    assert {f"'{COLD}", "'=SUM(A1)", "'@this film"} <= cells
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_a_label_is_plain_text_in_the_figures(compared):
    figures = {path.stem: ElementTree.parse(path).getroot() for path in compared.glob("figures/*.svg")}

    assert figures.keys() == {"good", "strength", "fluency", "roc", "layers", "losses"}
    assert f"{COLD}, subjective prompts" in set(figures["strength"].itertext())
    assert any(text.startswith(WARM[:20]) for text in figures["fluency"].itertext())

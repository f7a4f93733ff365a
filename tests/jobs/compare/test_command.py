import json
import shutil
import signal

import pyarrow.parquet as pq
import pytest

from jobs.compare.cache import ComparisonCache
from jobs.compare.protocol import models_needed
from jobs.settings.groups import EMBEDDING_MODEL, ComparisonSettings
from tests.jobs.compare.conftest import COLD, WARM, read_answers, read_json
from tests.tiny import SENTENCES, roughened, save, tiny_lm, write_csv


def stop_at_the_first_scores():
    save = ComparisonCache.save

    def save_and_stop(cache):
        save(cache)
        if cache.store.scores:
            signal.raise_signal(signal.SIGTERM)

    ComparisonCache.save = save_and_stop


def test_a_signal_stops_it_with_status_75_and_the_same_command_ends_as_if_unbroken(
    run, compared, quick, stylevec, start
):
    cache = run / "compare-cache.json"
    for path in (cache, run / "compare.json", run / "answers.csv"):
        path.unlink()
    start("compare", run, *quick, before=[stop_at_the_first_scores]).ends(75)
    [part] = run.glob("comparing/*.json")
    saved = json.loads(part.read_text())["replies"]
    assert not (run / "answers.csv").exists()

    stylevec("compare", run, *quick)

    resumed = json.loads(cache.read_text())["replies"]
    assert saved == {key: resumed[key] for key in saved} != {}  # a repeat would change `seconds`
    assert read_answers(run) == read_answers(compared)


def test_flags_pin_the_protocol_and_another_run_is_one_more_method(run, compared, model_dir, quick, stylevec):
    other = run.with_name("early")
    stylevec("train", compared.parent / "data.csv", "--out", other, "--model", model_dir, "--layers", 1, "--limit", 12)
    before = {path: path.read_bytes() for path in other.rglob("*.*")}
    (run / "compare-cache.json").write_text('{"format": 1, "repl')
    judged = ["--judge", "vader", "embedding", "--judge-labels", f"{WARM}=positive", f"{COLD}=negative"]

    outcome = stylevec(
        "compare", run, *quick, "--strengths", "0,0.001,2", "--against", other, "--system", "hi", *judged
    )

    comparison = read_json(run)
    assert "damaged" in outcome.err
    assert comparison["protocol"]["system"] == "hi"
    assert {row["strength"] for row in comparison["sweep"]} == {0, 0.001, 2}
    assert [judge["name"] for judge in comparison["judges"]] == ["vader", "embedding"]
    assert "style:embedding" in read_answers(run)[0]
    assert [row["layer"] for row in comparison["probe"] if row["method"] == "trained@early"] == [1]
    assert {row["label"] for row in comparison["best"] if row["method"] == "trained@early"} == {WARM, COLD}
    assert "trained@early" not in {verdict["favoured"] for verdict in comparison["verdicts"]}
    assert {path: path.read_bytes() for path in other.rglob("*.*")} == before


def test_methods_and_classes_can_be_left_out(run, quick, stylevec):
    stylevec("compare", run, *quick, "--strengths", 1, "--methods", "trained", "--toward", COLD)
    assert {(row["method"], row["label"]) for row in read_json(run)["results"]} == {
        ("trained", COLD),
        ("unsteered", COLD),
    }
    stylevec("run", "--out", run, *quick, "--strengths", 1, "--methods", "trained,random")
    assert {row["method"] for row in read_json(run)["results"]} == {"trained", "activation", "random", "unsteered"}


def test_a_chat_model_can_judge(run, quick, stylevec, tmp_path):
    model = save(tiny_lm(max_position_embeddings=1024, num_hidden_layers=2), tmp_path / "judge")
    stylevec("compare", run, *quick, "--strengths", 1, "--methods", "trained", "--judge", f"chat:{model}", "ngrams")
    judge = read_json(run)["judges"][0]
    assert (judge["name"], judge["fitted_on"]) == (f"chat:{model}", 0) and judge["held_out"] > 0
    assert len({row["style"] for row in read_answers(run)}) > 4
    assert str(tmp_path) not in (run / "report.html").read_text()

    first = read_answers(run)
    save(roughened(tiny_lm(max_position_embeddings=1024, num_hidden_layers=2)), model)
    stylevec("compare", run, *quick, "--strengths", 1, "--methods", "trained", "--judge", f"chat:{model}", "ngrams")
    assert read_answers(run) != first


def test_classes_without_words_get_no_claim_against_asking(model_dir, briefly, stylevec, tmp_path):
    data = write_csv(tmp_path / "data.csv", [(text, int(label == "positive")) for text, label in SENTENCES])
    said = stylevec(
        "run", data, "--model", model_dir, "--out", run := tmp_path / "run", "--methods", "activation", *briefly
    )
    assert "asking in the prompt" not in said.out and "cannot tell a style from the name 0, 1" in said.err
    assert read_json(run)["methods"] == ["activation", "random", "unsteered"]
    assert "the judges share" not in said.err

    stylevec("compare", run, *briefly, "--ask", "1=Be glad.")
    assert {row["label"] for row in read_json(run)["results"] if row["method"] == "prompted"} == {"1"}


def test_with_too_few_kept_for_a_probe_it_says_so_and_does_the_rest(run, quick, stylevec):
    losses = sorted(pq.read_table(run / "sentences")["loss"].to_pylist())
    stylevec("aggregate", run, "--max-loss", limit := (losses[7] + losses[8]) / 2)

    outcome = stylevec("compare", run, *quick, "--strengths", 1)

    comparison = read_json(run)
    assert "Too few sentences to probe trained: it has 8" in outcome.err
    assert {row["method"] for row in comparison["probe"]} == {"activation"}
    assert (comparison["losses"]["kept"], comparison["losses"]["max_loss"]) == (8, pytest.approx(limit, 1e-3))
    assert {"trained", "activation-matched"} <= {row["method"] for row in comparison["results"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompts", "missing.txt"], "Cannot read prompts"),
        (["--strengths", "0"], "always measured"),
        (["--strengths", "1,nan"], "not a finite number"),
        (["--strengths", "5%%"], "not a finite number"),
        (["--facts", "missing.csv"], "Cannot read facts"),
        (["--vector", f"{WARM}=missing.gguf"], "no file"),
        (["--vector", "joy=missing.gguf"], "no class"),
        (["--classes", "joy"], "no class"),
        (["--classes", WARM], "at least two"),
        (["--contrast", "love,hate"], "CLASS="),
        (["--ask", "joy=Be glad."], "no class"),
        (["--contrast", f"{WARM}=x", f"{COLD}=x"], "same text"),
        (["--judge", "vader"], "--judge-labels"),
        (["--judge", "chat:missing/not/a/model"], "neither a folder nor a hub model"),
        (["--toward", "joy"], "no class"),
        (["--methods", "trained,best"], "is not one of"),
        (["--methods", "refined"], "no style vector to compare"),
        (["--against", "."], "not a run"),
        (["--prompt-template", "missing.txt"], "template"),
        (["--max-new-tokens", 250], "lower --max-new-tokens"),
    ],
)
def test_bad_flags_are_refused_and_the_last_comparison_stays(run, compared, quick, stylevec, flags, message):
    assert message in stylevec("compare", run, *quick, *flags, status=2).err
    assert read_json(run) == read_json(compared)


def test_a_run_on_another_model_is_no_rival(run, corpus_csv, quick, stylevec, tmp_path):
    model = save(tiny_lm(hidden_size=64), tmp_path / "narrow")
    stylevec("activations", corpus_csv, "--out", tmp_path / "other", "--model", model, "--limit", 4)
    assert "cannot steer" in stylevec("compare", run, *quick, "--against", tmp_path / "other", status=2).err


def test_an_unfinished_run_with_no_vectors_is_refused(run, quick, stylevec):
    for name in ("styles", "sentences"):
        shutil.rmtree(run / name)
    assert "is unfinished and has no style vectors" in stylevec("compare", run, *quick, status=2).err


def test_the_models_to_fetch_are_the_judges_on_the_hub(model_dir):
    settings = ComparisonSettings(judge=["vader", "owner/classifier", model_dir, "chat:owner/chat"])
    assert models_needed(settings) == [EMBEDDING_MODEL, "owner/classifier", "owner/chat"]

"""What a run has done: one record of each stage, which every command reads."""

import csv
import json
import re
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from jobs import api
from jobs.run.folder import Run
from jobs.run.styles import refinings
from jobs.work import pipeline, refining, writing
from jobs.work.teaching import MOST_RIVALS, judged_sentences
from steering.progress import duration
from tests.jobs.compare.conftest import read_json
from tests.jobs.runs import contents, manifest, styles
from tests.tiny import SENTENCES, roughened, save, tiny_lm

RELEASES = Path(__file__).parents[1] / "fixtures/releases"


@pytest.fixture
def run(whole_run, tmp_path):
    return shutil.copytree(whole_run, tmp_path / "runs/first")


@pytest.fixture
def model(whole_job):
    return whole_job[whole_job.index("--model") + 1]


def states(run):
    return {stage.name: stage.state for stage in api.status(run).stages}


def stop_after(module, name):
    """Have TERM arrive when this function first returns."""
    function = getattr(module, name)

    def then_stop(*arguments):
        function(*arguments)
        signal.raise_signal(signal.SIGTERM)

    setattr(module, name, then_stop)


def stop_in_refining():
    stop_after(refining, "save_refining")


def stop_before_the_first_round():
    stop_after(refining, "Refiner")


def stop_in_writing():
    stop_after(writing, "save_texts")


def test_status_shows_every_stage_and_a_finished_run_is_left_as_it_is(run, stylevec, monkeypatch):
    stages = json.loads(stylevec("status", run, "--json").out)["stages"]
    assert [(stage["name"], stage["state"]) for stage in stages] == [(row.name, "done") for row in pipeline.STAGES]
    assert "2 of 2 classes" in stylevec("status", run).out

    before = contents(run)
    monkeypatch.setattr("jobs.work.job.load_run_model", None)
    assert read_json(run)["verdicts"][0]["text"] in stylevec("run", "--out", run).out
    assert contents(run) == before


def test_a_run_that_stops_before_a_round_of_refining_is_unfinished_until_told_not_to_refine(
    whole_job, tmp_path, start, stylevec
):
    run = tmp_path / "run"
    start("run", *whole_job, "--out", run, before=[stop_before_the_first_round]).ends(75)
    assert list(states(run).values()) == ["done"] * 4 + ["waiting"] * 3
    waiting = [stage.seconds_left for stage in api.status(run).stages if stage.name in ("refining", "comparing")]
    assert min(waiting) > 0  # by the pace of training
    assert stylevec("status", run).out.count(f" {duration(sum(waiting))}\n") >= 1
    assert set(api.results(run).status) == {"unfinished"}
    assert api.results(run, out=tmp_path / "study").left_out == {".": "unfinished: refining is waiting"}

    steps = api.status(run).saved_steps
    log = start("run", "--out", run, before=[stop_in_refining]).ends(75)
    assert re.search(r"Stage 5 of 7: refining, with about .* left in all", log)
    [stage] = [stage for stage in api.status(run).stages if stage.name == "refining"]
    assert stage.state == "under way" and stage.seconds_left > 0 and api.status(run).saved_steps > steps

    stylevec("run", "--out", run, "--no-refine")
    assert states(run)["refining"] == "not asked for" and set(api.results(run).status) == {"finished"}
    stylevec("run", "--out", run)
    assert not refinings(Run.open(run))


def test_written_rows_count_as_saved_work(model, tmp_path, start):
    run, steps = tmp_path / "run", []
    for _ in range(2):
        start("train", "--describe", "warm=Be warm.", "--model", model, "--out", run, before=[stop_in_writing]).ends(75)
        steps.append(api.status(run).saved_steps)
    assert 0 < steps[0] < steps[1] and not api.status(run).complete
    assert (states(run)["rows"], states(run)["training"]) == ("under way", "waiting")


def test_scores_without_new_answers_count_as_saved_work(run):
    steps, cache = api.status(run).saved_steps, json.loads((run / "compare-cache.json").read_text())
    (run / "comparing").mkdir()
    (run / "comparing/part.json").write_text(json.dumps({**cache, "replies": {}, "scores": {"new": [1, 1, 1]}}))
    assert api.status(run).saved_steps > steps


def test_more_sentences_make_the_later_stages_stale_and_their_flags_stay(run, stylevec):
    stylevec("run", "--out", run, "--toward", "negative", "--teacher", "corpus", "--system", "be brief")
    first = refinings(Run.open(run))["negative"]
    stylevec("train", "--out", run, "--limit", 10)
    assert [states(run)[name] for name in ("recording", "refining", "comparing")] == ["under way", "stale", "stale"]

    stylevec("run", "--out", run)
    second, protocol = refinings(Run.open(run))["negative"], read_json(run)["protocol"]
    assert second.start_digest != first.start_digest and second.teacher == "corpus"
    assert (protocol["system"], protocol["toward"], protocol["max_new_tokens"]) == ("be brief", ["negative"], 2)
    assert states(run)["refining"] == "done"

    before = contents(run)
    stylevec("refine", run, "--label", "negative", "--system", "be brief")
    assert contents(run) == before


def test_a_flag_wins_even_at_its_default_and_reset_drops_the_others(run, stylevec, briefly):
    stylevec("compare", run, "--system", "hi", "--judge", "ngrams", "--methods", "trained")
    stylevec("compare", run, "--judge", "combined", "embedding")
    assert read_json(run)["protocol"]["system"] == "hi" and read_json(run)["judges"][0]["name"] == "combined"
    stylevec("compare", run, "--reset", *briefly)
    assert read_json(run)["protocol"]["system"] is None and "activation" in read_json(run)["methods"]


def test_a_file_counts_by_its_content_from_any_folder(run, stylevec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (prompts := tmp_path / "mine.txt").write_text("my coat\nthe band")
    stylevec("compare", run, "--prompts", prompts.name, "--methods", "trained")
    monkeypatch.chdir(run)
    assert "Comparing" not in stylevec("compare", run).err
    prompts.write_text("my coat\nthe road")
    stylevec("compare", run)
    assert "the road" in (run / "answers.csv").read_text()
    prompts.unlink()
    assert "give --reset" in stylevec("compare", run, status=2).err


def test_with_no_sentence_kept_the_activation_vectors_are_refined(whole_job, stylevec, tmp_path):
    stylevec("run", *whole_job, "--max-loss", 1e-6, "--max-steps", 1, "--toward", "negative", "--out", tmp_path)
    assert refinings(Run.open(tmp_path))["negative"].started_from == "activation"


def test_a_description_is_refined_with_no_rows_and_can_be_compared_and_trained_later(
    model, stylevec, briefly, tmp_path
):
    said = stylevec("refine", "--describe", "warm=Be warm.", "--model", model, "--limit", 4, "--out", tmp_path)
    assert "The vectors are in" in said.out and refinings(Run.open(tmp_path))["warm"].request == "Be warm."
    assert not {"written.json", "sentences"} & {path.name for path in tmp_path.iterdir()}
    assert {name for name, state in states(tmp_path).items() if state != "not asked for"} == {"refining"}

    stylevec("compare", tmp_path, *briefly)
    assert read_json(tmp_path)["verdicts"][0]["favoured"] == "refined" and api.status(tmp_path).finished
    stylevec("activations", "--out", tmp_path)
    assert styles(tmp_path, "activation").keys() == {"warm", "neutral"} and states(tmp_path)["refining"] == "done"


def test_replies_are_refined_with_no_rows_written_and_keep_their_held_out_ones(model, stylevec, briefly, tmp_path):
    replies = [(text, "mine", f"how was {place}") for place, (text, _) in enumerate(SENTENCES[:20])]
    run = api.refine(replies, model=model, layers=0, out=tmp_path).path
    held_out = set(Run.open(run).held_out["id"].to_pylist())
    assert refinings(Run.open(run))["mine"].lessons["replies"] == 16 and not (run / "written.json").exists()
    assert [verdict.label for verdict in api.compare(run, embedding_model=model, max_new_tokens=2).verdicts] == ["mine"]

    api.activations(out=run)
    assert held_out <= set(Run.open(run).held_out["id"].to_pylist()) and states(run)["refining"] == "done"


def test_a_corpus_with_no_prompts_is_trained_for_refining(model, corpus_csv, tmp_path):
    job = {"model": model, "embedding_model": model, "layers": 0, "limit": 8, "label": "negative"}
    run = api.refine(corpus_csv, out=tmp_path, **job)
    assert (states(run)["training"], states(run)["recording"]) == ("done", "not asked for") and run.status.finished


def test_refine_makes_no_run_unless_it_is_told_what_of(stylevec, tmp_path):
    for words in ([tmp_path / "run"], ["--out", tmp_path / "run"]):
        assert "is not a run" in stylevec("refine", *words, status=2).err
    assert not list(tmp_path.iterdir())


def test_a_sequel_is_a_row_and_a_function(run, stylevec, monkeypatch):
    row = pipeline.Sequel("advice", f"{__name__}:write_advice", follows="comparing", files=("advice.txt",))
    monkeypatch.setattr(pipeline, "STAGES", (*pipeline.STAGES, row))
    assert states(run)["advice"] == "waiting" and not api.status(run).finished
    stylevec("run", "--out", run)
    assert states(run)["advice"] == "done" and (run / "advice.txt").exists()


def write_advice(run):
    (run.path / "advice.txt").write_text(read_json(run.path)["verdicts"][0]["text"])


def test_only_the_long_texts_that_are_used_are_cut(model, tmp_path):
    texts = [(" ".join(text for text, _ in SENTENCES[start : start + 12]), "ab"[start % 2]) for start in range(30)]
    for limit in (2, 5):
        api.activations(texts, model=model, layers=0, limit=limit, out=tmp_path)
        assert sum(map(bool, pq.read_table(tmp_path / "corpus.parquet")["cuts"].to_pylist())) == limit


def test_the_rewards_judge_learns_only_a_few_of_many_classes(model, tmp_path):
    rows = [(text, f"class {place % 24}") for place, (text, _) in enumerate(SENTENCES)]
    run = Run.open(api.activations(rows, model=model, layers=0, out=tmp_path).path)
    labels = {label for _, label in judged_sentences(run, "class 3")}
    assert "class 3" in labels and len(labels) == MOST_RIVALS + 1


def test_the_loaded_comparison_is_the_one_that_was_saved(run, tmp_path):
    comparison = api.compare(run)
    comparison.save(tmp_path)
    assert type(comparison).load(tmp_path) == comparison and comparison.answers
    assert read_json(tmp_path) == read_json(run)


def test_a_study_reads_no_export(run, tmp_path):
    before = api.results(run.parent, out=tmp_path / "study").summary
    with (run / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with (run / "answers.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *sorted(rows, key=lambda row: row[header.index("answer")])])
    assert api.results(run.parent, out=tmp_path / "study").summary.equals(before)


def test_a_study_keeps_a_run_without_refining_apart(run, whole_job, stylevec, tmp_path):
    stylevec("run", *whole_job, "--no-refine", "--out", run.with_name("a plain one"))
    study = api.results(run.parent, out=tmp_path / "study")
    assert not study.left_out and "refined" in set(study.summary["method"])


def test_a_study_keeps_seeds_on_other_weights_apart(corpus_csv, tmp_path):
    for seed, lm in enumerate((tiny_lm(), roughened(tiny_lm()))):
        api.activations(
            corpus_csv, model=save(lm, tmp_path / "model"), limit=4, seed=seed, out=tmp_path / f"runs/{seed}"
        )
    summary = api.results(tmp_path / "runs", out=tmp_path / "study").summary
    assert set(summary["seeds"]) == {1} and set(summary["inputs"]) == {1, 2}


def test_a_new_seed_in_an_earlier_releases_grid_is_of_the_same_setting(brief, tmp_path):
    old = shutil.copytree(RELEASES / "1ecc69a/finished", tmp_path / "grid/seed-0")
    (tmp_path / "grid.toml").write_text("[grid]\nseed = [0, 1]")
    job = {name: manifest(old)[name] for name in ("layers", "limit", "max_chars", "max_steps", "max_loss")}
    job |= {"model": RELEASES / "model", "config": tmp_path / "grid.toml", "refine": True}
    api.run(RELEASES / "data.csv", out=tmp_path / "grid", **job, **brief)
    study = api.results(tmp_path / "grid", out=tmp_path / "study")
    assert not study.left_out and set(study.summary.query("method == 'activation'")["seeds"]) == {2}

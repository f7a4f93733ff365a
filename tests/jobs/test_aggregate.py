"""`activations`, `aggregate` and `status`."""

import json
import shutil
from dataclasses import replace
from statistics import median

import pytest

import steering
from jobs import api
from jobs.run.folder import Run
from jobs.run.methods import METHODS, Method
from jobs.settings import SentenceStage
from jobs.work.saving import Progress
from steering import StyleVector
from tests.jobs.runs import assert_is_mean_difference, contents, manifest, rows, styles
from tests.tiny import SENTENCES


def recorded(model_dir, sentences, **options):
    return [(a.label, a.vector) for a in steering.record(steering.load(model_dir, device="cpu"), sentences, **options)]


def sentences_of(run, max_loss=1e9):
    return [(row["text"], row["label"]) for row in rows(run) if row["loss"] < max_loss]


def test_a_new_filter_changes_the_trained_and_matched_vectors_and_not_the_limit_of_training(
    stylevec, small_run, model_dir
):
    limit, settings = median(row["loss"] for row in rows(small_run)), manifest(small_run)
    assert "all 12 24 24" in " ".join(stylevec("aggregate", small_run, "--max-loss", limit).out.split())
    kept = [(row["label"], row["vector"]) for row in rows(small_run) if row["loss"] < limit]
    assert_is_mean_difference(small_run, "trained", kept)
    assert_is_mean_difference(small_run, "activation-matched", recorded(model_dir, sentences_of(small_run, limit)))
    assert_is_mean_difference(small_run, "activation", recorded(model_dir, sentences_of(small_run)))
    assert float(styles(small_run, "trained")["positive"][1]["max_loss"]) == limit
    assert manifest(small_run) == {**settings, "loss_filter": limit}


def test_a_filter_that_keeps_nothing_leaves_no_stale_vector_and_can_be_undone(stylevec, small_run):
    assert "Nothing was kept of negative, positive" in stylevec("aggregate", small_run, "--max-loss", 1e-9).err
    assert not styles(small_run, "trained") and not styles(small_run, "activation-matched")
    stylevec("aggregate", small_run, "--max-loss", 5)
    assert len(styles(small_run, "trained")) == 2


@pytest.mark.parametrize("words", [["aggregate"], ["activations", "--out"], ["train", "--limit", 26, "--out"]])
def test_a_new_filter_stays(stylevec, small_run, words):
    limit = median(row["loss"] for row in rows(small_run))
    stylevec("aggregate", small_run, "--max-loss", limit)
    stylevec(*words, small_run)
    kept = [(row["label"], row["vector"]) for row in rows(small_run) if row["loss"] < limit]
    assert_is_mean_difference(small_run, "trained", kept)
    assert json.loads(stylevec("status", small_run, "--json").out)["kept"] == len(kept)


def test_a_new_method_is_one_row_of_the_table(stylevec, small_run, brief, monkeypatch):
    first = Method("first-eight", (SentenceStage.TRAINING,), lambda run: run.selection.slice(0, 8))
    monkeypatch.setitem(METHODS, first.name, first)
    assert "first-eight/positive.safetensors" in stylevec("aggregate", small_run).out
    assert styles(small_run, first.name)["positive"][1]["count"] == "4"
    comparison = api.compare(small_run, **brief)
    assert first.name in {row.method for row in comparison.best} & {row.method for row in comparison.cost}


def test_a_recommended_strength_lasts_as_long_as_its_vector(stylevec, small_run):
    path = small_run / "styles/trained/positive.safetensors"
    style = StyleVector.load(path)
    replace(style, recommended_strength=3.0).save(path)
    stylevec("aggregate", small_run)
    assert StyleVector.load(path).strength == 3
    stylevec("aggregate", small_run, "--max-loss", median(row["loss"] for row in rows(small_run)))
    assert StyleVector.load(path).strength == 1


def test_an_activation_limit_draws_on_all_rows_that_are_not_held_out(stylevec, small_run, model_dir):
    stylevec("activations", "--out", small_run, "--activation-limit", 1000)
    held_out = set(Run.open(small_run).held_out["text"].to_pylist())
    others = [(text, label) for text, label in SENTENCES if text not in held_out]
    assert len(rows(small_run, "activations")) == len(others) == 78
    assert_is_mean_difference(small_run, "activation", recorded(model_dir, others))
    assert_is_mean_difference(small_run, "activation-matched", recorded(model_dir, sentences_of(small_run, 5)))


def test_activations_alone_make_a_run_that_can_be_trained_later(stylevec, model_dir, corpus_csv, tmp_path):
    run = tmp_path / "run"
    stylevec("activations", corpus_csv, "--model", model_dir, "--limit", 6, "--pooling", "mean", "--out", run)
    assert [path.name for path in (run / "styles").iterdir()] == ["activation"]
    stylevec("train", "--out", run, "--max-loss", 4)
    expected = recorded(model_dir, sentences_of(run), pooling="mean")
    assert_is_mean_difference(run, "activation", expected)
    assert_is_mean_difference(run, "activation-matched", expected)


def test_status_counts_by_class_and_tells_the_time_left(stylevec, model_dir, corpus_csv, tmp_path):
    run = tmp_path / "run"
    stylevec("train", corpus_csv, "--model", model_dir, "--limit", 12, "--shard", "0/2", "--out", run)
    status = json.loads(stylevec("status", run, "--json").out)
    assert (status["total"], status["done"], status["kept"], status["complete"]) == (12, 6, 6, False)
    done = sum(row["label"] == "positive" for row in rows(run))
    assert status["classes"]["positive"] == {"total": 6, "done": done, "kept": done}
    assert status["rate"] == pytest.approx(6 / status["seconds"])
    assert status["seconds_left"] == pytest.approx(status["seconds"], rel=0.3)
    assert "unfinished, about" in stylevec("status", run).out


@pytest.mark.parametrize(
    ("table", "words"),
    [("sentences", ["activations", "--out"]), ("sentences", ["aggregate"]), ("activations", ["train", "--out"])],
)
def test_style_vectors_outlast_the_rows_that_they_were_made_of(table, words, stylevec, small_run):
    before = contents(small_run / "styles")
    shutil.rmtree(small_run / table)
    assert "stay as they are" in stylevec(*words, small_run).err
    assert contents(small_run / "styles") == before


def test_a_filter_is_refused_when_its_rows_are_gone(stylevec, small_run):
    shutil.rmtree(small_run / "sentences")
    before = contents(small_run)
    assert "no longer in" in stylevec("aggregate", small_run, "--max-loss", 1, status=2).err
    assert contents(small_run) == before


def test_a_users_files_among_the_style_vectors_are_kept_and_not_taken_for_the_runs(stylevec, small_run):
    folder = small_run / "styles/trained"
    shutil.copy(folder / "positive.safetensors", folder / "positive-before.safetensors")
    (folder / "notes.safetensors").write_text("not a vector")
    (2 * StyleVector.load(folder / "negative.safetensors")).save(folder / "negative.safetensors")
    mine = {path.read_bytes() for path in folder.iterdir()}

    result = api.aggregate(small_run, max_loss=median(row["loss"] for row in rows(small_run)))
    assert mine <= {path.read_bytes() for path in folder.iterdir()}
    assert sum(int(style.metadata["count"]) for style in result.styles["trained"].values()) == 12


def test_a_smaller_job_that_ends_later_leaves_the_larger_ones_vectors(
    stylevec, model_dir, corpus_csv, tmp_path, monkeypatch
):
    run, advance = tmp_path / "run", Progress.advance

    def overtaken(*arguments):
        monkeypatch.setattr(Progress, "advance", advance)
        api.train(out=run, limit=16)
        advance(*arguments)

    monkeypatch.setattr(Progress, "advance", overtaken)
    stylevec("train", corpus_csv, "--model", model_dir, "--limit", 8, "--out", run)
    assert (manifest(run)["limit"], len(rows(run))) == (16, 16)
    assert_is_mean_difference(run, "trained", [(row["label"], row["vector"]) for row in rows(run)])

"""`--track`, with real TensorBoard files."""

import sys
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs import api
from jobs.work import tracking


@pytest.fixture
def job(model_dir, corpus_csv, tmp_path):
    return {"data": corpus_csv, "model": model_dir, "out": tmp_path / "run", "max_steps": 2, "max_loss": 500}


def scalars(run):
    events = EventAccumulator(str(run / "tracking/tensorboard")).Reload()
    return {tag: [(own.step, own.value) for own in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_a_later_command_goes_on_with_the_same_tracked_run_and_ends_with_the_scores(job, brief):
    api.train(**job, limit=6, track="tensorboard")
    result = api.run(**job, limit=10, track="tensorboard", no_refine=True, **brief)
    found = scalars(job["out"])

    assert found["training/done"] == sorted(found["training/done"]) and {(6, 6), (10, 10)} <= {*found["training/done"]}
    assert found["recording/done"][-1] == (10, 10)
    for row in (row for row in result.comparison.results if row.kind == "subjective"):
        assert found[f"good/{row.method}/{row.label}"] == [(10, pytest.approx(row.good))]
    [settings] = job["out"].glob("tracking/tensorboard/*/hparams.yml")
    assert "recipe: fast" in settings.read_text()


def test_a_finished_run_is_logged_once(job):
    for track in (None, "tensorboard", "tensorboard"):
        api.train(**job, limit=6, track=track)
    assert scalars(job["out"])["training/done"] == [(6, 6)]


def test_only_the_first_worker_tracks_progress_and_nothing_does_by_default(job, monkeypatch):
    api.train(**job, limit=8, shard="1/4")
    api.train(**job, shard="2/4", track="tensorboard")
    assert not (job["out"] / "tracking").exists()
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():  # and no process group is formed
        monkeypatch.setenv(name, value)
    api.train(**job, shard="0/4", track="tensorboard")
    assert scalars(job["out"])["training/done"][-1] == (5, 5)


def test_a_tracker_that_is_not_installed_stops_no_job(job, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert api.train(**job, limit=4, track="wandb").status.complete
    assert caplog.text.count("Tracking with wandb failed") == 1


def test_nor_does_one_that_hangs(job, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(tracking.Tracker, "_opened", lambda _: released.wait())
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.1)
    assert api.train(**job, limit=4, track="mlflow").status.complete
    assert "mlflow does not answer" in caplog.text
    released.set()

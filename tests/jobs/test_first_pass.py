"""`run` takes activations from training's first pass."""

import pytest
import torch

from jobs.cli import parse
from jobs.run.folder import Run
from jobs.run.request import Request
from jobs.run.status import tally
from jobs.settings import RunSettings, SentenceStage
from jobs.work import sentences
from jobs.work.job import Job
from jobs.work.orders import Orders
from jobs.work.running import work
from tests.jobs.runs import rows
from tests.tiny import save, tiny_lm


@pytest.fixture
def recorded_apart(monkeypatch):
    """The sentences that got a pass of their own."""
    seen, record_batches = [], sentences.record_batches
    monkeypatch.setattr(
        sentences, "record_batches", lambda *args: (seen.extend(own) or own for own in record_batches(*args))
    )
    return seen


def fill(*words):
    """`run`, less its comparison."""
    settings = RunSettings(**parse(["run", *map(str, words)]).given)
    work(Job(Request.checked(settings, settings.stages), settings, Orders()))


def vectors(run, table):
    found = {row["id"]: torch.tensor(row["vector"]) for row in rows(run, table)}
    assert len(found) == len(rows(run, table))
    return found


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("recipe", "pooling"), [("fast", "last"), ("paper", "mean")])
def test_they_are_those_of_a_pass_of_their_own(kind, recipe, pooling, corpus_csv, stylevec, tmp_path, recorded_apart):
    job = [corpus_csv, "--model", save(tiny_lm(kind), tmp_path / "model"), "--recipe", recipe, "--limit", 12]
    fill(*job, "--max-steps", 2, "--pooling", pooling, "--batch-tokens", 24, "--out", tmp_path / "together")
    assert not recorded_apart

    stylevec("train", *job, "--max-steps", 2, "--out", tmp_path / "apart")
    stylevec("activations", "--pooling", pooling, "--out", tmp_path / "apart")
    assert len(recorded_apart) == 12
    together, apart = (vectors(tmp_path / name, "activations") for name in ("together", "apart"))
    torch.testing.assert_close(together, apart, atol=1e-3, rtol=1e-4)
    together, apart = ({row["id"]: row["loss"] for row in rows(tmp_path / name)} for name in ("together", "apart"))
    assert together == pytest.approx(apart, rel=1e-3)


def test_shards_record_apart_only_what_training_does_not_read(
    model_dir, corpus_csv, stylevec, tmp_path, recorded_apart
):
    run = tmp_path / "run"
    stylevec("train", corpus_csv, "--model", model_dir, "--limit", 4, "--out", run)
    for shard in ("0/2", "1/2"):
        fill("--out", run, "--limit", 20, "--activation-limit", 30, "--shard", shard)
    assert (len(vectors(run, "activations")), len(recorded_apart)) == (30, 4 + 10)


def test_the_activations_are_not_charged_with_the_time_of_training(model_dir, corpus_csv, tmp_path, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(sentences.time, "time", lambda: 1000.0 * next(clock))
    fill(corpus_csv, "--model", model_dir, "--limit", 4, "--out", tmp_path / "run")
    run = Run.open(tmp_path / "run")
    assert 0 < tally(run, SentenceStage.RECORDING).seconds < 1000 <= tally(run, SentenceStage.TRAINING).seconds

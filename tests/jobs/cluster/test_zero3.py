import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from jobs.work import zero3
from jobs.work.saving import Progress
from tests.jobs.cluster.runs import assert_same, assert_same_activations, ids, states
from tests.jobs.processes import signal_after
from tests.jobs.runs import rows
from tests.tiny import tiny_model, write_csv


def weigh(folder):
    """Note how many weights this rank holds as soon as the model is read, and after each step."""
    load, advance, models = zero3.load_model, Progress.advance, []

    def note():
        held = sum(weight.ds_tensor.numel() + weight.numel() for weight in models[0].parameters())
        with (folder / f"held-{os.environ['RANK']}").open("a") as file:
            print(held, file=file)

    def loading(*args):
        models.append((lm := load(*args)).model)
        note()
        return lm

    zero3.load_model = loading
    Progress.advance = lambda *args: (advance(*args), note())


def assert_each_held_half(folder):
    whole = sum(weight.numel() for weight in tiny_model().parameters())
    for rank in range(2):
        shares = [int(line) / whole for line in (folder / f"held-{rank}").read_text().split()]
        assert len(shares) > 2
        assert 0.49 <= min(shares) <= max(shares) <= 0.55


def test_two_ranks_that_each_hold_half_the_model_train_and_record(job, run, reference, tmp_path, start_ranks):
    for command in ("train", "activations"):
        words = [command, *job, "--out", run, "--zero3", "--batch-tokens", 200]
        first, second = start_ranks(2, *words, before=[partial(weigh, tmp_path)])
        assert "96 of 96 sentences" in first.ends()
        assert "96 of 96 sentences" not in second.ends()
    assert_same(run, reference)
    assert_same_activations(run, reference, ("activation", "activation-matched"))
    assert_each_held_half(tmp_path)


def test_one_rank_may_be_done_long_before_the_other(model_dir, tmp_path, run, start_ranks, stylevec):
    hard = "Zq#x 9!vK jW~p_ 7Lm@r Yb^4 uT&c e%N2 h+Gd ?oS8 f=Xi"
    data = write_csv(tmp_path / "two.csv", [("a", "positive"), (hard, "negative")])
    words = ["train", data, "--model", model_dir, "--max-steps", 15, "--max-loss", 500, "--whole-texts", "--out"]
    for worker in start_ranks(2, *words, run, "--zero3"):
        worker.ends()
    stylevec(*words, tmp_path / "alone")

    steps = {row["text"]: row["steps"] for row in rows(run)}
    assert steps["a"] <= 2
    assert steps[hard] == 15
    assert_same(run, tmp_path / "alone")


def signal_rank_one():
    if os.environ["RANK"] == "1":
        signal_after(signal.SIGUSR1, sentences=5)


def test_a_signal_to_one_rank_makes_both_save_and_the_run_resumes_unsharded(job, run, reference, start_ranks, stylevec):
    for worker in start_ranks(2, "train", *job, "--out", run, "--zero3", before=[signal_rank_one]):
        worker.ends(75)
    assert len(states(run)) == 2
    assert 5 <= len(ids(run)) < 96

    stylevec("train", "--out", run)
    assert_same(run, reference)


def test_a_rank_with_nothing_left_lends_its_weights_to_the_other(job, run, reference, start_ranks, stylevec):
    stylevec("train", *job, "--out", run, "--shard", "0/2")  # the first rank's own sentences
    for worker in start_ranks(2, "train", "--out", run, "--zero3"):
        worker.ends()
    assert_same(run, reference)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's scheduler")
def test_a_rank_that_exits_right_after_its_last_poll_does_not_abort():
    command = [sys.executable, "-m", "tests.jobs.cluster.late_threads"]
    ended = subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("before", [[], ["submit", "--dry-run", "--"]], ids=["here", "at submission"])
def test_without_deepspeed_the_flag_says_how_to_get_it(before, job, run, stylevec, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert 'pip install ".[deepspeed]"' in stylevec(*before, "train", *job, "--out", run, "--zero3", status=2).err
    assert not run.exists()

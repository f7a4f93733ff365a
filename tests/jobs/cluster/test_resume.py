import json
import random
import shutil
import signal
import time
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from types import SimpleNamespace

import pytest
import torch

from jobs.cli import parse
from jobs.run.request import Request
from jobs.settings import RunSettings
from jobs.work import saving, sentences
from jobs.work.job import Job
from jobs.work.orders import Orders
from jobs.work.running import work
from jobs.work.signals import Stopped
from steering.passes import batching, products
from tests.jobs.cluster.runs import assert_same, assert_same_activations, ids, states, style
from tests.jobs.processes import die_at, save_every_step, signal_after, wait_for
from tests.jobs.runs import rows

SMALL_BATCHES = ("--batch-tokens", 48)


def status(stylevec, run):
    return json.loads(stylevec("status", run, "--json").out)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_rows_and_state_and_the_run_resumes(name, job, run, reference, start, stylevec):
    stop = partial(signal_after, getattr(signal, name), sentences=10)
    output = start("train", *job, "--out", run, *SMALL_BATCHES, before=[stop]).ends(75)

    assert "The same command resumes" in output
    assert "Traceback" not in output
    assert 10 <= len(ids(run)) < 96
    [state] = states(run)
    assert state.keys().isdisjoint(ids(run))
    stylevec("train", *job, "--out", run)
    assert_same(run, reference)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_run_that_is_stopped_twice_on_a_busy_machine_has_the_very_same_numbers(dtype, job, tmp_path, start):
    words = ["run", *job, *SMALL_BATCHES, "--dtype", dtype, "--limit", 40, "--activation-limit", 70, "--max-steps", 12]
    words += ["--max-loss", 12, "--out"]
    start(*words, tmp_path / "unbroken", function=fill, before=[small_windows]).ends()
    for stop in ({"sentences": 20}, {"sentences": 30}, {"sentences": 1000}):
        before = [small_windows, as_if_busy, save_every_step, partial(signal_after, signal.SIGTERM, **stop)]
        start(*words, tmp_path / "run", function=fill, before=before).ends(75 * (stop["sentences"] < 1000))

    for table in ("sentences", "activations"):
        found, expected = (sorted(rows(tmp_path / name, table), key=itemgetter("id")) for name in ("run", "unbroken"))
        assert found == expected != []
    assert torch.equal(style(tmp_path / "run").vector, style(tmp_path / "unbroken").vector)


def fill(*words):
    """`run`, less its comparison."""
    try:
        settings = RunSettings(**parse(list(map(str, words))).given)
        work(Job(Request.checked(settings, settings.stages), settings, Orders()))
    except Stopped:
        return 75


def small_windows():
    batching.SORT_WINDOW = batching.BATCH_TOKENS["cpu"] = 16


def as_if_busy():
    """The clock jumps about, and other programs hold the memory."""
    clock = accumulate(iter(random.Random(0).random, None))
    time.perf_counter, products.free_bytes = partial(next, clock), lambda _: 0


def test_a_run_stopped_after_three_of_five_sentences_takes_no_step_twice(job, tmp_path, start, stylevec, steps_taken):
    five = ["train", *job, "--limit", 5, "--batch-tokens", 1, "--out"]
    stylevec(*five, tmp_path / "unbroken")
    whole = len(steps_taken)

    start(*five, tmp_path / "run", before=[partial(signal_after, signal.SIGTERM, sentences=3)]).ends(75)
    assert len(ids(tmp_path / "run")) == 3
    saved = status(stylevec, tmp_path / "run")["saved_steps"]
    steps_taken.clear()
    stylevec(*five, tmp_path / "run")

    assert saved + len(steps_taken) == whole
    assert_same(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_paper_recipe_goes_on_from_its_saved_state(number, job, tmp_path, run, start, stylevec, steps_taken):
    paper = ["train", *job, "--recipe", "paper", "--limit", 4, "--max-steps", 60, "--max-loss", 500, "--out"]
    before = [partial(signal_after, number, steps=40)] + [save_every_step] * (number == signal.SIGKILL)
    start(*paper, run, before=before).ends(75 if number == signal.SIGTERM else -number)
    saved = 40 if number == signal.SIGTERM else 39
    assert not ids(run)
    assert [list(state.values()) for state in states(run)] == [[saved] * 4]

    stylevec(*paper, run)
    assert len(steps_taken) == 61 - saved  # the last pass only scores

    stylevec(*paper, tmp_path / "unbroken")
    resumed, unbroken = (sorted(rows(folder), key=lambda row: row["id"]) for folder in (run, tmp_path / "unbroken"))
    for mine, theirs in zip(resumed, unbroken, strict=True):
        assert mine["steps"] == theirs["steps"] == 60
        torch.testing.assert_close(torch.tensor(mine["vector"]), torch.tensor(theirs["vector"]), atol=1e-4, rtol=0)


def test_state_is_saved_at_least_once_a_minute_while_no_sentence_ends(job, run, stylevec, steps_taken, monkeypatch):
    def clock():  # a step takes 5 s
        return 5.0 * len(steps_taken)

    saves = [0.0]
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=clock, time=time.time))
    monkeypatch.setattr("jobs.work.sentences.save_state", lambda *_: saves.append(clock()))
    stylevec("train", *job, "--out", run, "--recipe", "paper", "--limit", 2, "--max-steps", 120)

    assert saves[-1] >= 600
    assert max(later - earlier for earlier, later in pairwise(saves)) <= 60


def test_a_run_killed_at_twenty_moments_with_changing_workers_is_an_unbroken_one(job, run, reference, start_ranks):
    rng, stored = random.Random(0), []
    for round_number in range(20):
        # The first rounds die while the run is being created.
        death = partial(die_at, run, round_number if round_number < 5 else rng.randrange(5, 45))
        words = ["train", *job, "--out", run, "--batch-tokens", rng.choice([8, 16])]
        for worker in start_ranks(rng.randint(1, 3), *words, before=[save_every_step, death]):
            worker.ends(-signal.SIGKILL)
        stored.append(set(ids(run)))

    assert stored == list(accumulate(stored, set.union)), "a kill lost stored rows"
    assert 10 < len(stored[-1]) < 96
    for worker in start_ranks(2, "train", *job, "--out", run):
        worker.ends()
    assert_same(run, reference)


def test_a_crash_in_the_middle_of_a_write_costs_only_that_write(job, run, reference, start, stylevec, steps_taken):
    start("train", *job, "--out", run, *SMALL_BATCHES, before=[save_every_step, die_in_the_third_write]).ends(-9)
    [draft] = (run / "sentences").glob(".*")
    assert draft.suffix == ".draft"
    assert len(list((run / "sentences").glob("*.parquet"))) == 2
    done = len(ids(run))

    assert "torn" not in stylevec("train", "--out", run).err
    assert sum(steps_taken) == 96 - done
    assert_same(run, reference)


def die_in_the_third_write():
    import pyarrow.parquet as pq

    writes, write = iter(range(3)), pq.ParquetWriter.write_table  # the corpus is the first of all

    def writing(self, table, **options):
        write(self, table, **options)
        if next(writes, None) is None:
            signal.raise_signal(signal.SIGKILL)

    pq.ParquetWriter.write_table = writing


def test_activations_resume_after_a_signal_with_another_worker_count(job, run, reference, start, start_ranks):
    words = ["activations", *job, "--out", run, *SMALL_BATCHES]
    start(*words, before=[partial(signal_after, signal.SIGUSR1, sentences=20)]).ends(75)
    assert 20 <= len(ids(run, "activations")) < 96

    for worker in start_ranks(3, *words):
        worker.ends()
    assert_same_activations(run, reference)


def test_style_vectors_of_an_unfinished_run_say_so(job, run, stylevec):
    stylevec("train", *job, "--out", run, "--shard", "0/2")
    summary = stylevec("aggregate", run)
    assert style(run).metadata["complete"] == "false"
    assert "(unfinished run)" in summary.out

    assert "unfinished" not in stylevec("train", "--out", run).out
    assert style(run).metadata["complete"] == "true"


def test_a_resume_merges_the_small_files_before_it_works(job, run, start):
    words = ["train", *job, "--out", run, *SMALL_BATCHES]
    start(*words, before=[save_every_step, partial(signal_after, signal.SIGTERM, sentences=20)]).ends(75)
    before = ids(run)
    assert len(list(run.glob("sentences/*"))) > 5

    start(*words, before=[partial(signal_after, signal.SIGKILL, steps=1)]).ends(-signal.SIGKILL)
    assert len(list(run.glob("sentences/*"))) == 1
    assert ids(run) == before


@pytest.mark.parametrize("folder", [False, True], ids=["LABEL=FILE", "a folder"])
def test_a_resume_parses_the_data_again_only_if_it_or_a_reading_flag_changed(
    folder, model_dir, run, tmp_path, stylevec
):
    (data := tmp_path / "data").mkdir()
    for label in ("glad", "sad"):
        (data / f"{label}.txt").write_text(f"So {label}. Very.\n")
    sources = [data] if folder else [f"{path.stem}={path}" for path in data.iterdir()]
    words = ["activations", *sources, "--model", model_dir, "--out", run]
    assert "2 rows" in stylevec(*words).err
    assert "2 rows" not in stylevec(*words).err

    assert "has other rows" in stylevec(*words, "--split-sentences", status=2).err
    (data / "sad.txt").write_text("So bad. Very.\n")
    assert "has other rows" in stylevec(*words, status=2).err


def test_the_same_job_started_twice_counts_no_sentence_twice(job, run, reference, start, brake, braked):
    twins = [start("train", *job, "--out", run, *SMALL_BATCHES, before=[braked]) for _ in range(2)]
    wait_for(lambda: len(set(stored := ids(run))) < len(stored))
    brake.unlink()

    for twin in twins:
        assert "Trained 96 of 96" in twin.ends()
    assert_same(run, reference)


def test_a_worker_whose_share_another_has_finished_meanwhile_leaves_no_sentence_twice(
    job, run, reference, start, stylevec, brake, braked
):
    brake.write_text("300")
    slow = start("train", *job, "--out", run, "--shard", "1/2", before=[braked])
    wait_for(lambda: "braking" in slow.output)
    stylevec("train", "--out", run)
    brake.unlink()

    slow.ends()
    assert_same(run, reference)


def test_a_large_state_is_saved_only_for_slow_sentences_until_a_stop(job, run, start):
    words = ["train", *job, "--out", run, "--recipe", "paper", "--limit", 4]
    for number, steps, saved in (
        (signal.SIGKILL, 2, []),
        (signal.SIGKILL, 3, [[2] * 4]),
        (signal.SIGTERM, 1, [[1] * 4]),
    ):
        shutil.rmtree(run, ignore_errors=True)
        before = [save_every_step, any_state_is_large, partial(signal_after, number, steps=steps)]
        start(*words, before=before).ends(75 if number == signal.SIGTERM else -number)
        assert [list(state.values()) for state in states(run)] == saved


def any_state_is_large():
    sentences.SMALL_STATE_BYTES = 0

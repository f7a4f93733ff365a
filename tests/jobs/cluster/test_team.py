"""Workers share the units of every stage."""

import json
import os
import shutil
import signal
import threading
from functools import partial

import pytest

from jobs.compare.cache import ComparisonCache
from jobs.work import refining, team
from jobs.work.team import Member, Team
from tests.jobs.cluster.runs import assert_same, assert_same_results
from tests.jobs.processes import wait_for


def test_of_shards_that_end_together_one_aggregates(job, run, reference, start):
    shards = [start("train", *job, "--out", run, "--shard", f"{shard}/4") for shard in range(4)]
    assert "".join(shard.ends() for shard in shards).count("Style vectors in") == 1
    assert_same(run, reference)


def refine_in_step(folder):
    """Each worker waits in its first class until the other has begun one, so that neither can take both."""
    refine_class = refining._refine_class

    def meeting(job, label, refiners):
        (folder / f"refining-{label}").touch()
        while len(list(folder.glob("refining-*"))) < 2:
            threading.Event().wait(0.05)
        refine_class(job, label, refiners)

    refining._refine_class = meeting


def join_together(folder):
    """A shard that is done does not wait for one that has not begun, so each waits here for the other."""
    enter = Team.__enter__

    def meeting(team):
        enter(team)
        (folder / f"joined-{os.getpid()}").touch()
        wait_for(lambda: len(list(folder.glob("joined-*"))) == 2)
        return team

    Team.__enter__ = meeting


def start_rank_one_late(run):
    """It begins only after rank 0 has done its own sentences."""
    if os.environ["RANK"] == "1":
        while not list(run.glob("activations/*.parquet")):
            threading.Event().wait(0.05)
        threading.Event().wait(2)


@pytest.mark.parametrize("how", ["ranks", "shards"])
def test_two_workers_share_every_stage_and_end_as_one_does(
    how, whole_job, whole_run, run, start, start_ranks, tmp_path
):
    words, before = ["run", *whole_job, "--out", run], [partial(refine_in_step, tmp_path)]
    if how == "ranks":
        workers = start_ranks(2, *words, before=[*before, partial(start_rank_one_late, run)])
    else:
        before.append(partial(join_together, tmp_path))
        workers = [start(*words, "--shard", f"{shard}/2", before=before) for shard in range(2)]
    logs = [worker.ends() for worker in workers]

    assert [log.count("Refining negative on") + log.count("Refining positive on") for log in logs] == [1, 1]
    assert "".join(logs).count("Report: ") == 1
    assert_same_results(run, whole_run)
    assert not list(run.glob(".*")) and not (run / "comparing").exists()


def die_after_the_first_answers():
    save = ComparisonCache.save

    def save_and_die(cache):
        save(cache)
        signal.raise_signal(signal.SIGKILL)

    ComparisonCache.save = save_and_die


def wait_for_saved_answers(run):
    """This worker is alive, and takes no vectors until the other has answered some."""
    share = Team.share

    def late(team, stage, *arguments, **options):
        while stage == "sweeping" and not list(run.glob("comparing/*.json")):
            threading.Event().wait(0.05)
        return share(team, stage, *arguments, **options)

    Team.share = late


def test_a_killed_workers_vectors_are_taken_over_with_its_answers(whole_run, run, start):
    shutil.copytree(whole_run, run)
    for name in ("compare.json", "compare-cache.json"):
        (run / name).unlink()
    words = ["compare", run, "--device", "cpu"]
    survivor = start(*words, env={"RANK": 0, "WORLD_SIZE": 2}, before=[partial(wait_for_saved_answers, run)])
    start(*words, env={"RANK": 1, "WORLD_SIZE": 2}, before=[die_after_the_first_answers]).ends(-signal.SIGKILL)

    survivor.ends()
    assert_same_results(run, whole_run)


def die_holding(run):
    with Team(run, Member("first")) as first:
        first.share("stage", lambda: ["unit"], lambda _: signal.raise_signal(signal.SIGKILL), waits=True)


@pytest.mark.parametrize("is_on_this_node", [True, False])
def test_a_dead_workers_unit_is_taken_over(is_on_this_node, tmp_path, start, monkeypatch):
    (run := tmp_path / "run").mkdir()
    start(run, function=die_holding).ends(-signal.SIGKILL)
    if not is_on_this_node:
        monkeypatch.setattr(team, "DEAD_AFTER_SECONDS", 0.2)
        (run / ".worker-first").write_text(json.dumps({"name": "first", "host": "another"}))

    done = []
    with Team(run, Member("second")) as second:
        assert second.share("stage", lambda: ["unit"], done.append, waits=True)
    assert done == ["unit"] and not list(run.iterdir())


def test_a_live_workers_unit_is_left_to_it(tmp_path):
    done = []
    with Team(tmp_path, Member("first")) as first, Team(tmp_path, Member("second")) as second:

        def meanwhile(_):
            assert not second.share("stage", lambda: ["a", "b"], done.append, waits=False)

        first.share("stage", lambda: ["a"], meanwhile, waits=True)
    assert done == ["b"]

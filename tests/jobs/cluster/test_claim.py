"""One worker aggregates and compares."""

import shutil
import signal
import socket
import threading

from jobs.work import claim
from jobs.work.claim import claiming
from tests.jobs.cluster.runs import assert_same


def test_of_shards_that_end_together_one_aggregates(job, run, reference, start):
    shards = [start("train", *job, "--out", run, "--shard", f"{shard}/4") for shard in range(4)]
    assert "".join(shard.ends() for shard in shards).count("Style vectors in") == 1
    assert_same(run, reference)


def test_of_shards_that_find_the_work_done_one_compares(run, reference, briefly, start):
    shutil.copytree(reference, run)
    words = ["run", "--out", run, "--no-refine", *briefly]
    shards = [start(*words, "--shard", f"{shard}/3") for shard in range(3)]
    assert "".join(shard.ends() for shard in shards).count("Comparing ") == 1
    assert (run / "report.html").exists()


def die_holding(run):
    with claiming(run, "first", "task", may_leave=True):
        signal.raise_signal(signal.SIGKILL)


def test_a_dead_workers_claim_is_taken_over_on_this_node_or_another(tmp_path, start, monkeypatch):
    (run := tmp_path / "run").mkdir()
    start(run, function=die_holding).ends(-signal.SIGKILL)
    (run / ".claim-1").write_text(f"task second not-{socket.gethostname()} 1 0")
    monkeypatch.setattr(claim, "DEAD_AFTER_SECONDS", 0.2)
    with claiming(run, "third", "task", may_leave=True) as is_mine:
        assert is_mine
    assert not list(run.iterdir())


def test_a_job_with_another_task_waits_for_its_turn(tmp_path):
    events = []

    def other():
        with claiming(tmp_path, "second", "larger", may_leave=True) as is_mine:
            events.append(is_mine)

    with claiming(tmp_path, "first", "smaller", may_leave=True):
        (thread := threading.Thread(target=other)).start()
        with claiming(tmp_path, "third", "smaller", may_leave=True) as is_mine:
            events.append(is_mine)
    thread.join()
    assert events == [False, True]

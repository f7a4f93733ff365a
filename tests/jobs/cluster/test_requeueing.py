"""Jobs on real SLURM daemons that are interrupted."""

import shutil

import pytest

from tests.jobs.cluster.daemons import ended, logs
from tests.jobs.cluster.runs import assert_same, ids, states
from tests.jobs.compare.conftest import read_answers, read_json
from tests.jobs.processes import BRAKE, wait_for


@pytest.fixture
def submit_slow(submit, job, run, brake):
    """Submits training that is slow while `brake` exists, and returns once `workers` have saved some of it."""

    def slow(*options, workers=1):
        setup = ["--setup", f"export PYTHONPATH={BRAKE} BRAKE={brake}"]
        number = submit(*options, *setup, "--", "train", *job, "--out", run, "--batch-tokens", 48)
        wait_for(lambda: len(states(run)) == workers and ids(run), lambda: logs(run))
        return number

    return slow


def wait_until_saved(run, workers):
    wait_for(lambda: logs(run).count("with the work saved") == workers, lambda: logs(run))
    assert len(states(run)) == workers
    assert 0 < len(ids(run)) < 96


def test_an_array_shrinks_to_the_sites_limit_and_requeues_one_task_alone(slurm, submit_slow, run, reference, brake):
    number = submit_slow("--array", "1-500", workers=3)
    slurm.call("scancel", "--batch", "--signal=USR1", f"{number}_2")  # the task whose id is the array's own
    wait_for(lambda: slurm.field(f"{number}_2", "Restarts") == ["1"], lambda: logs(run))
    assert not (run / "styles").exists()
    brake.unlink()

    job_states, restarts = ended(slurm, number, run)
    assert (job_states, sorted(restarts)) == (["COMPLETED"] * 3, ["0", "0", "1"])
    assert_same(run, reference)


def test_the_warning_before_the_time_limit_saves_every_worker_and_requeues(slurm, submit_slow, run, reference, brake):
    number = submit_slow("--nodes", 2, "--time", 600, "--signal", "USR2@30000", workers=2)
    brake.write_text("2")  # the timer looks twice a minute
    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=400")  # now SLURM's own timer sends it
    wait_until_saved(run, workers=2)
    slurm.call("scontrol", "update", f"JobId={number}", "TimeLimit=600")
    brake.unlink()

    assert ended(slurm, number, run) == (["COMPLETED"], ["1"]), logs(run)
    assert "Requeueing" in logs(run)
    assert_same(run, reference)


def test_a_job_saves_and_goes_on_when_it_is_requeued_and_when_it_is_preempted(
    slurm, submit_slow, run, reference, brake
):
    number = submit_slow()
    brake.write_text("1")
    slurm.call("scontrol", "requeue", number)
    wait_until_saved(run, workers=1)
    in_first_round = len(ids(run))
    wait_for(lambda: len(ids(run)) > in_first_round, lambda: logs(run))
    slurm.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: logs(run).count("with the work saved") == 2, lambda: logs(run))
    brake.unlink()

    assert ended(slurm, number, run) == (["COMPLETED"], ["2"]), logs(run)
    assert "Requeueing" not in logs(run)  # SLURM did that both times
    assert_same(run, reference)


def test_scancel_saves_and_really_cancels_even_just_after_the_warning(slurm, submit_slow, run, brake):
    number = submit_slow()
    brake.write_text("600")  # so the worker has not yet saved when the job is cancelled
    wait_for(lambda: "braking for 600" in logs(run))
    slurm.call("scancel", "--batch", "--signal=USR1", number)
    slurm.call("scancel", number)
    brake.unlink()

    assert ended(slurm, number, run) == (["CANCELLED"], ["0"]), logs(run)
    wait_until_saved(run, workers=1)


def test_a_job_stops_at_its_cap_of_requeues(slurm, submit_slow, run):
    number = submit_slow("--max-requeues", 0)
    slurm.call("scancel", "--batch", "--signal=USR1", number)

    assert ended(slurm, number, run) == (["FAILED"], ["0"])
    assert slurm.field(number, "ExitCode") == ["75:0"]
    assert "cap of 0 requeues" in logs(run)


def test_a_round_that_saves_no_step_is_the_last(slurm, submit, stylevec, job, run):
    stylevec("train", *job, "--out", run, "--shard", "0/4")
    slow_start = "echo loading; until [[ $warned ]]; do sleep 0.1; done"
    number = submit("--setup", slow_start, "--", "train", "--out", run)
    wait_for(lambda: "loading" in logs(run))
    slurm.call("scancel", "--batch", "--signal=USR1", number)

    assert ended(slurm, number, run) == (["FAILED"], ["0"])
    assert "saved no step" in logs(run)


def test_a_round_that_only_compared_is_requeued_and_ends_as_if_unbroken(
    slurm, submit, stylevec, reference, briefly, run, brake
):
    unbroken = shutil.copytree(reference, run.with_name("unbroken"))
    stylevec("run", "--out", unbroken, "--no-refine", *briefly)
    shutil.copytree(reference, run)
    setup = f"export PYTHONPATH={BRAKE} BRAKE={brake} BRAKE_COMPARISON=1"
    number = submit("--nodes", 2, "--setup", setup, "--", "run", "--out", run, "--no-refine", *briefly)
    cache = run / "compare-cache.json"
    wait_for(lambda: cache.exists() and "token_ids" in cache.read_text(), lambda: logs(run))
    slurm.call("scancel", "--batch", "--signal=USR1", number)
    wait_for(lambda: "Requeueing" in logs(run) or not slurm.queue(), lambda: logs(run))
    assert not (run / "compare.json").exists()
    brake.unlink()

    assert ended(slurm, number, run) == (["COMPLETED"], ["1"]), logs(run)
    assert logs(run).count("Comparing ") == 2  # once in each round
    assert [row["answer"] for row in read_answers(run)] == [row["answer"] for row in read_answers(unbroken)]
    assert read_json(run)["verdicts"] == read_json(unbroken)["verdicts"]

"""Jobs on real SLURM daemons that are interrupted."""

import pytest

from jobs import api
from tests.jobs.cluster.daemons import ended, logs
from tests.jobs.cluster.runs import assert_same, assert_same_results, ids, states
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


def test_two_workers_are_requeued_in_each_stage_and_end_as_one_does(slurm, submit, whole_job, whole_run, run, brake):
    setup = f"export PYTHONPATH={BRAKE} BRAKE={brake} BRAKE_LATER_STAGES=1"
    brake.write_text("600")
    for stage in ("refining", "comparing"):
        brake.with_name(stage).touch()
    number = submit("--nodes", 2, "--setup", setup, "--", "run", *whole_job, "--out", run)

    def warn_when_both_have_said(words):
        wait_for(lambda: logs(run).count(words) == 2, lambda: logs(run))
        slurm.call("scancel", "--batch", "--signal=USR1", number)

    def wait_for_requeues(count):
        wait_for(lambda: logs(run).count("Requeueing") == count or not slurm.queue(), lambda: logs(run))
        assert not api.status(run).finished

    warn_when_both_have_said("braking for 600")
    brake.unlink()  # a worker ends its step before it saves
    wait_for_requeues(1)
    for requeues, stage in enumerate(("refining", "comparing"), 2):
        warn_when_both_have_said(f"braking in {stage}")
        wait_for_requeues(requeues)
        brake.with_name(stage).unlink()

    assert ended(slurm, number, run) == (["COMPLETED"], ["3"]), logs(run)
    assert_same_results(run, whole_run)

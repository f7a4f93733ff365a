import os
from functools import partial

import pytest

from jobs.cli import main
from jobs.work.saving import Progress
from jobs.work.workers import free_port
from tests.jobs import processes
from tests.jobs.cluster.daemons import running_cluster, why_unavailable


@pytest.fixture(scope="session")
def job(model_dir, corpus_csv):
    """The words that every run here is made with, after the command."""
    return [str(corpus_csv), "--model", str(model_dir), "--hold-out", "0", "--device", "cpu"]


@pytest.fixture(scope="session")
def reference(job, tmp_path_factory):
    """What one unbroken process makes."""
    run = tmp_path_factory.mktemp("reference")
    assert main(["train", *job, "--out", str(run)]) == main(["activations", "--out", str(run)]) == 0
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def steps_taken(monkeypatch):
    """For each step that this process takes, how many sentences ended in it."""
    taken, advance = [], Progress.advance
    monkeypatch.setattr(Progress, "advance", lambda *args: (taken.append(args[1]), advance(*args)))
    return taken


@pytest.fixture
def brake(tmp_path):
    """Workers that are given this file are slow until it is deleted."""
    (path := tmp_path / "brake").touch()
    return path


@pytest.fixture
def braked(brake):
    return partial(processes.brake, brake)


@pytest.fixture
def start_ranks(start):
    """Starts the same work `count` times, with the variables that a launcher sets."""

    def several(count, *words, **options):
        shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared["GLOO_SOCKET_IFNAME"] = "lo"
        return [start(*words, env={**shared, "RANK": rank, "LOCAL_RANK": rank}, **options) for rank in range(count)]

    return several


@pytest.fixture(scope="module")
def daemons():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(daemons, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(daemons.config))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield daemons
    daemons.clear()


@pytest.fixture
def submit(slurm, stylevec):
    """Returns the job's number."""
    return lambda *words: stylevec("submit", *words).out.removeprefix("Submitted batch job ").strip()

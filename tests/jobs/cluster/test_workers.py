import errno
import fcntl
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import pyarrow as pa
import pytest
import torch

import steering
import trainer
from jobs.cli import parse
from jobs.settings import TrainSettings
from jobs.work.workers import Worker, free_port, workers_to_start
from tests.jobs.cluster.runs import assert_same, assert_same_activations, ids, states
from tests.jobs.processes import BRAKE, PATIENCE_SECONDS, save_every_step, signal_after, wait_for
from tests.tiny import SENTENCES


@contextmanager
def launched(log, *words, **variables):
    """A launcher, as `python -m`. Its process group ends with the block."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, words)], env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun's workers have groups of their own
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_torchrun_splits_training_and_one_bar_shows_the_whole_run(job, run, reference, tmp_path):
    log, meeting = tmp_path / "log", ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = ["torch.distributed.run", "--nproc-per-node", 2, *meeting]
    with launched(log, *torchrun, "-m", "jobs", "train", *job, "--out", run) as launcher:
        assert launcher.wait(PATIENCE_SECONDS) == 0, log.read_text()
    assert log.read_text().count("(float32, 2 workers)") == 1
    assert set(re.findall(r"\| \d+/(\d+) sentences", log.read_text())) == {"96"}
    assert log.read_text().count(", 0.0/s") == 1  # a bar begins so
    assert_same(run, reference)


def test_accelerate_launch_splits_recording(job, run, reference, tmp_path):
    log, meeting = tmp_path / "log", ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    accelerate = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, *meeting]
    with launched(log, *accelerate, "-m", "jobs", "activations", *job, "--out", run) as launcher:
        assert launcher.wait(PATIENCE_SECONDS) == 0, log.read_text()
    assert "(float32, 2 workers)" in log.read_text()
    assert_same_activations(run, reference)


def test_workers_that_train_starts_itself_all_get_its_signal(job, run, reference, brake, start, start_ranks):
    env = {"PYTHONPATH": BRAKE, "BRAKE": brake}
    parent = start("train", *job, "--out", run, "--workers", 2, "--batch-tokens", 48, env=env)
    try:
        wait_for(lambda: len(states(run)) == 2, lambda: parent.output)
    finally:
        parent.send(signal.SIGUSR1)
    assert parent.ends(75).count("with the work saved") == 2

    for worker in start_ranks(3, "train", "--out", run):
        worker.ends()
    assert_same(run, reference)


@pytest.mark.parametrize(
    ("flags", "count"), [([], 4), (["--workers", "2"], 2), (["--device", "cuda:1"], 1), (["--device-map", "auto"], 1)]
)
def test_each_visible_gpu_gets_a_worker(flags, count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert workers_to_start(TrainSettings(out="run", **parse(["train", *flags]).given)) == count
    assert Worker(rank=6, count=8, local_rank=2).device(None) == torch.device("cuda:2")


def test_three_shards_make_the_whole_run_and_the_last_one_aggregates(job, run, reference, stylevec):
    for done, shard in enumerate(("2/3", "0/3", "1/3")):
        assert not (run / "styles").exists()
        stylevec("train", *job, "--out", run, "--shard", shard)
        assert len(ids(run)) == 32 * (done + 1)
    assert_same(run, reference)


def test_shards_with_different_worker_counts_start_together(job, run, reference, start_ranks):
    words = ["train", *job, "--out", run, "--shard"]
    for worker in start_ranks(2, *words, "0/2") + start_ranks(1, *words, "1/2"):
        worker.ends()
    assert_same(run, reference)


def test_seventeen_sentences_on_two_ranks_are_each_trained_once(job, run, stylevec, steps_taken, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        stylevec("train", *job, "--out", run, "--limit", 17)
        shares.append(sum(steps_taken) - sum(shares))
    assert sorted(shares) == [8, 9]
    assert len(ids(run)) == len(set(ids(run))) == 17


def test_there_may_be_more_shards_than_sentences(job, run, stylevec):
    for shard in range(4, -1, -1):
        stylevec("activations", *job, "--out", run, "--limit", 3, "--shard", f"{shard}/5")
    assert len(ids(run, "activations")) == 3
    assert (run / "styles/activation/positive.safetensors").exists()


def test_workers_get_even_loads_by_tokens():
    tokens = [60 if row % 3 == 0 else 2 + row % 7 for row in range(1000)]  # dealing by place gives one all the long
    rows = pa.table({"id": range(1000), "tokens": tokens})
    shares = [Worker(rank, 3).part_of(rows, None).to_pydict() for rank in range(3)]
    loads = [sum(share["tokens"]) for share in shares]
    assert max(loads) - min(loads) <= 60
    assert sorted(key for share in shares for key in share["id"]) == list(range(1000))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 8, "SLURM_LOCALID": 1}, (5, 8, 1)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (0, 1, 0)),
        ({"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_PTY_PORT": 1}, (0, 1, 0)),
        ({"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2}, (6, 8, 2)),
    ],
    ids=["srun", "a batch script's shell", "an interactive shell", "torchrun under srun"],
)
def test_a_worker_knows_its_place(variables, place, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    worker = Worker.from_environment()
    assert (worker.rank, worker.count, worker.local_rank) == place


def test_one_workers_death_loses_nobodys_finished_work(job, run, reference, start, stylevec, steps_taken):
    words, death = ["train", *job, "--out", run], partial(signal_after, signal.SIGKILL, sentences=12)
    doomed = start(*words, "--batch-tokens", 8, env={"RANK": 0, "WORLD_SIZE": 2}, before=[save_every_step, death])
    start(*words, env={"RANK": 1, "WORLD_SIZE": 2}).ends()
    doomed.ends(-signal.SIGKILL)
    done = len(ids(run))
    assert 48 + 10 <= done < 48 + 12

    stylevec(*words)
    assert sum(steps_taken) == 96 - done
    assert_same(run, reference)


def without_locks():
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    fcntl.flock = fcntl.lockf = refuse


def test_two_workers_finish_where_files_cannot_be_locked(job, run, reference, start_ranks):
    for worker in start_ranks(2, "train", *job, "--out", run, before=[without_locks]):
        worker.ends()
    assert_same(run, reference)


def test_a_device_map_serves_training_recording_and_generating(job, run, reference, stylevec):
    stylevec("train", *job, "--out", run, "--device-map", "auto")
    stylevec("activations", "--out", run, "--device-map", "auto")
    assert_same(run, reference)
    assert_same_activations(run, reference, ("activation", "activation-matched"))
    generate = ["generate", "the soup", "--vector", run / "styles/trained/positive.safetensors", "--max-new-tokens", 8]
    assert stylevec(*generate, "--device-map", "auto").out == stylevec(*generate).out


def test_steered_blocks_may_be_in_two_places(model_dir):
    """With no GPU, the second place is the disk: accelerate fetches such a block's weights for each pass."""
    second = "cuda:0" if torch.cuda.is_available() else "disk"
    places = {f"model.layers.{block}": second if block in (1, 4) else "cpu" for block in range(6)}
    places |= dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    spread, whole = (steering.load(model_dir, device="cpu", device_map=where) for where in (places, None))
    assert len({weight.device for weight in spread.model.parameters()}) == 2

    for make in (trainer.train, steering.record):
        mine, theirs = (steering.style_vectors(make(lm, SENTENCES[:8]))["positive"] for lm in (spread, whole))
        assert torch.cosine_similarity(mine.vector, theirs.vector, dim=-1).min() >= 0.995
    with mine.apply(spread.model, 2), theirs.apply(whole.model, 2):
        assert steering.generate(spread, "a", max_new_tokens=8) == steering.generate(whole, "a", max_new_tokens=8)

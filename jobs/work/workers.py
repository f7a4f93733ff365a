"""Which worker this process is, which sentences are its own, and starting a worker for each GPU."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from jobs.corpus import Corpus
from jobs.corpus.readers.columns import PAIR
from jobs.settings import CompareSettings, JobSettings, WorkerSettings
from jobs.work.signals import EXIT_BAD_INPUT, EXIT_STOPPED, Stopped, handling
from steering.errors import InputError
from steering.model.devices import choose_device

TORCH_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
SRUN_NAMES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")  # a batch script's own shell has SLURM_NTASKS
OUR_WORKER = "STYLEVEC_WORKER"


@dataclass(frozen=True)
class Worker:
    rank: int = 0
    count: int = 1
    local_rank: int = 0
    is_launched: bool = False
    is_ours: bool = False  # whether stylevec started it, and so will report the result
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:16])  # unique even if the same job starts twice

    @classmethod
    def from_environment(cls) -> Self:
        """Return the worker that the variables of torchrun or srun describe.

        They are read directly, since a process group would tie each worker's life to the others'.
        """
        launchers = [TORCH_NAMES]
        if "SLURM_PTY_PORT" not in os.environ:  # in a shell of `srun --pty`, the other tasks do not run what is typed
            launchers.append(SRUN_NAMES)
        for names in launchers:
            rank_name, count_name, local_rank_name = names
            if rank_name in os.environ and count_name in os.environ:
                rank = int(os.environ[rank_name])
                count = int(os.environ[count_name])
                local_rank = int(os.environ.get(local_rank_name, 0))
                # A lone srun task is not a launcher's worker, and may still use all its GPUs.
                is_launched = count > 1 or names == TORCH_NAMES
                return cls(rank, count, local_rank, is_launched, is_ours=OUR_WORKER in os.environ)
        return cls()

    def device(self, name: str | None) -> torch.device:
        device = choose_device(name)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.local_rank % torch.cuda.device_count())
        return device

    def part_of(self, rows: pa.Table, shard: tuple[int, int] | None) -> pa.Table:
        """Return this worker's part of its shard. Pass the whole selection, since workers disagree on what is left."""
        shard_index, shard_count = shard or (0, 1)
        shard_rows = shard_of(rows, shard_index, shard_count)
        return shard_of(shard_rows, self.rank, self.count)


def shard_of(rows: pa.Table, index: int, count: int) -> pa.Table:
    """Return one shard's rows, in their original order.

    Rows are dealt out round-robin by length, so that shards differ by at most one sentence's tokens.
    """
    if count == 1:
        return rows
    by_length = np.argsort(rows["tokens"].to_numpy(), kind="stable")
    places = np.sort(by_length[index::count])
    return rows.take(pa.array(places.tolist(), pa.int64()))  # an empty list has no type of its own


def workers_to_start(settings: WorkerSettings) -> int:
    """Return the number of workers. 1 means that this process does the work itself."""
    if Worker.from_environment().is_launched or settings.device_map:
        return 1
    if settings.workers:
        return settings.workers
    if choose_device(settings.device) == torch.device("cuda"):
        return torch.cuda.device_count()
    return 1


def launch(settings: JobSettings | CompareSettings, count: int, corpus: Corpus | None) -> None:
    """Run the job in `count` processes, and pass signals on to them. Data in memory reaches them through a file."""
    if isinstance(settings, CompareSettings) or all(isinstance(word, str) for word in settings.data):
        run_workers(settings, count)
        return
    assert corpus
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data-in-memory.jsonl")
        records = ({"text": row.text, "label": row.label, "prompt": row.prompt, PAIR: row.pair} for row in corpus.rows)
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        run_workers(settings.with_data(file), count)


def run_workers(settings: WorkerSettings, count: int) -> None:
    shared_env = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        **os.environ,
        OUR_WORKER: "1",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    # With -P, a user's own jobs/ folder does not shadow ours.
    command = [sys.executable, "-P", "-m", "jobs", *chain(*settings.command_line())]
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []
    is_sharded = getattr(settings, "zero3", False)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    with handling(pass_on):
        while len(workers) < count and not received:
            rank = str(len(workers))
            env = {**shared_env, "RANK": rank, "LOCAL_RANK": rank}
            workers.append(subprocess.Popen(command, stdout=2, env=env))
        statuses = _wait_for(workers, is_sharded)

    # A worker that a signal killed before it had set its handlers had nothing to save, so it has not failed.
    failures = [status for status in statuses if status and status != EXIT_STOPPED and -status not in received]
    if failures:
        message = f"{len(failures)} of {count} workers failed, as shown above. The same command resumes the run."
        if set(failures) == {EXIT_BAD_INPUT}:
            raise InputError(message)
        raise ChildProcessError(message)
    if received or any(statuses):
        stop = Stopped(*received[:1])
        stop.is_logged = EXIT_STOPPED in statuses
        raise stop


def _wait_for(workers: list[subprocess.Popen[bytes]], is_sharded: bool) -> list[int | None]:
    """Return the workers' exit statuses once all have ended."""
    while True:
        statuses = [worker.poll() for worker in workers]
        if None not in statuses:
            return statuses
        any_failed = any(status not in (None, 0, EXIT_STOPPED) for status in statuses)
        if is_sharded and any_failed:  # the others would wait for the failed worker's weights
            for worker in workers:
                worker.kill()
        time.sleep(0.1)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

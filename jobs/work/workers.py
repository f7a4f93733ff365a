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
        """Launchers' variables are read directly. A process group would tie each worker's life to the others'."""
        is_shell = "SLURM_PTY_PORT" in os.environ  # of `srun --pty`, whose other tasks do not run what is typed
        for names in (TORCH_NAMES,) if is_shell else (TORCH_NAMES, SRUN_NAMES):
            if names[0] in os.environ and names[1] in os.environ:
                rank, count, local_rank = (int(os.environ.get(name, 0)) for name in names)
                # A lone srun task is not a launcher's worker, and may still use all its GPUs.
                return cls(rank, count, local_rank, count > 1 or names == TORCH_NAMES, OUR_WORKER in os.environ)
        return cls()

    def device(self, name: str | None) -> torch.device:
        device = choose_device(name)
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.local_rank % torch.cuda.device_count())
        return device

    def part_of(self, rows: pa.Table, shard: tuple[int, int] | None) -> pa.Table:
        """This worker's part of its shard. Pass the whole selection, since workers disagree on what is left of it."""
        return shard_of(shard_of(rows, *shard or (0, 1)), self.rank, self.count)


def shard_of(rows: pa.Table, index: int, count: int) -> pa.Table:
    """Round-robin by length, so that shards differ by at most one sentence's tokens. The rows keep their order."""
    if count == 1:
        return rows
    places = np.sort(np.argsort(rows["tokens"].to_numpy(), kind="stable")[index::count])
    return rows.take(pa.array(places.tolist(), pa.int64()))  # an empty list has no type of its own


def workers_to_start(settings: WorkerSettings) -> int:
    """1 means that this process does the work itself."""
    if Worker.from_environment().is_launched or settings.device_map:
        return 1
    return settings.workers or (
        torch.cuda.device_count() if choose_device(settings.device) == torch.device("cuda") else 1
    )


def launch(settings: JobSettings | CompareSettings, count: int, corpus: Corpus | None) -> None:
    """Run the job in `count` processes, and pass signals on to them. Data in memory reaches them through a file."""
    if isinstance(settings, CompareSettings) or all(isinstance(word, str) for word in settings.data):
        return run_workers(settings, count)
    assert corpus
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data-in-memory.jsonl")
        records = ({"text": row.text, "label": row.label, "prompt": row.prompt, PAIR: row.pair} for row in corpus.rows)
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
        return run_workers(settings.with_data(file), count)


def run_workers(settings: WorkerSettings, count: int) -> None:
    shared = {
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
            workers.append(subprocess.Popen(command, stdout=2, env={**shared, "RANK": rank, "LOCAL_RANK": rank}))
        while None in (statuses := [worker.poll() for worker in workers]):
            if is_sharded and set(statuses) - {None, 0, EXIT_STOPPED}:  # the others would wait for its weights
                for worker in workers:
                    worker.kill()
            time.sleep(0.1)

    # A worker that a signal met before its handlers were set had nothing to save.
    failures = [status for status in statuses if status and status != EXIT_STOPPED and -status not in received]
    if failures:
        message = f"{len(failures)} of {count} workers failed, as shown above. The same command resumes the run."
        raise InputError(message) if set(failures) == {EXIT_BAD_INPUT} else ChildProcessError(message)
    if received or any(statuses):
        stop = Stopped(*received[:1])
        stop.is_logged = EXIT_STOPPED in statuses
        raise stop


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

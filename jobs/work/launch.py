"""Starting one worker for each GPU when no launcher has."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import torch

from jobs.corpus import Corpus
from jobs.corpus.readers.usual_names import PAIR
from jobs.settings import JobSettings, WorkerSettings
from jobs.work.ranks import OUR_WORKER, Worker
from jobs.work.signals import EXIT_BAD_INPUT, EXIT_STOPPED, Stopped, handling
from steering.errors import InputError
from steering.model.devices import choose_device


def workers_to_start(settings: WorkerSettings) -> int:
    """1 means that this process does the work itself."""
    if Worker.from_environment().is_launched or settings.device_map:
        return 1
    return settings.workers or (
        torch.cuda.device_count() if choose_device(settings.device) == torch.device("cuda") else 1
    )


def launch(settings: JobSettings, count: int, corpus: Corpus | None) -> None:
    """Run the job in `count` processes, and pass signals on to them. Data in memory reaches them through a file."""
    if all(isinstance(word, str) for word in settings.data):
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

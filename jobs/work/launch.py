"""Starting one worker for each GPU when no launcher has."""

import os
import socket
import subprocess
import sys
import time
from argparse import Namespace

import torch

from jobs.work.ranks import Worker
from jobs.work.signals import EXIT_STOPPED, handling
from steering.errors import InputError
from steering.model.devices import choose_device


def require_one_way_to_spread(args: Namespace) -> None:
    if args.device_map and (args.zero3 or (args.workers or 1) > 1):
        raise InputError("--device-map spreads the model in one process. Leave out --zero3 and --workers, or it.")


def workers_to_start(args: Namespace) -> int:
    """1 means that this process does the work itself."""
    require_one_way_to_spread(args)
    if Worker.from_environment().is_launched or args.device_map:
        return 1
    return args.workers or (torch.cuda.device_count() if choose_device(args.device) == torch.device("cuda") else 1)


def launch(args: Namespace, count: int) -> int:
    """Run the same command `count` times, pass signals on, and return the gravest exit status."""
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        **os.environ,
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    command = [sys.executable, "-P", "-m", "jobs", *args.argv]  # -P: a user's own jobs/ folder must not shadow ours
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    with handling(pass_on):
        while len(workers) < count and not received:
            rank = str(len(workers))
            workers.append(subprocess.Popen(command, env={**shared, "RANK": rank, "LOCAL_RANK": rank}))
        while None in (statuses := [worker.poll() for worker in workers]):
            if args.zero3 and set(statuses) - {None, 0, EXIT_STOPPED}:  # the others would wait for its weights
                for worker in workers:
                    worker.kill()
            time.sleep(0.1)

    # A worker that a signal met before its handlers were set had nothing to save.
    failures = [status for status in statuses if status and status != EXIT_STOPPED and -status not in received]
    if failures:
        print(f"error: {len(failures)} of {count} workers failed. The same command resumes the run.", file=sys.stderr)
        return max(*failures, 1)
    return EXIT_STOPPED if received or any(statuses) else 0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

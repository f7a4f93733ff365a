"""A program that polls and exits at once, while gloo's threads are as late as on a busy machine."""

import atexit
import os
import sys
import time
from pathlib import Path

import torch

from jobs.work import zero3
from jobs.work.workers import Worker


def keep_the_interpreter_busy():
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    lockstep = zero3.join(Worker(), torch.device("cpu"))
    group = torch.distributed.group.WORLD  # as DeepSpeed keeps it
    time.sleep(0.2)  # the threads name themselves as they start
    for thread in Path("/proc/self/task").iterdir():
        if "gloo_runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))

    sys.setswitchinterval(100)
    atexit._clear()  # other exit handlers would give the threads their turn
    atexit.register(keep_the_interpreter_busy)
    lockstep.any(True)
    zero3.leave(lockstep)

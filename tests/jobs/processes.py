"""Workers as real processes. They are forked from one that has imported torch, which saves seconds on each."""

import multiprocessing
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from jobs.cli import main
from jobs.work.saving import Progress

BRAKE = Path(__file__).parent / "cluster/brake"
PATIENCE_SECONDS = 300
FILE_EVENTS = ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir")

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.jobs.preloaded"])


def wait_for(condition, explain=lambda: ""):
    """Look less often as the wait goes on, since looking may start a program or read a run."""
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE_SECONDS, explain()
        time.sleep(min(0.05 + waited / 20, 0.3))
    return found


class Process:
    """Calls `function` with `arguments`, by default the stylevec command, after each of `before`."""

    def __init__(self, log, *arguments, function=None, env=None, before=()):
        self._log = log
        log.touch()
        work = (function, arguments) if function else (main, ([str(word) for word in arguments],))
        self._process = forks.Process(target=_work, args=(log, env or {}, before, *work))
        self._process.start()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_alive(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(PATIENCE_SECONDS)
        return self._process.exitcode

    def ends(self, status=0):
        assert self.wait() == status, self.output
        return self.output

    def close(self):
        self._process.kill()
        self._process.join()


def _work(log, env, before, function, arguments):
    import torch

    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update({name: str(value) for name, value in env.items()})
    for prepare in before:
        prepare()
    sys.exit(function(*arguments))


def brake(path):
    os.environ["BRAKE"] = str(path)
    runpy.run_path(str(BRAKE / "sitecustomize.py"))


def save_every_step():
    from jobs.work import saving

    saving.FIRST_GAP_SECONDS = saving.LONGEST_GAP_SECONDS = 0


def write_in_background():
    """As on a GPU."""
    from jobs.work import saving

    saving.writes_in_background = lambda _: True


def signal_after(number, steps=0, sentences=0):
    """The worker signals itself, so that it stops at a known place."""
    seen, advance = [], Progress.advance

    def counting(self, done, *others):
        advance(self, done, *others)
        seen.append(done)
        if len(seen) >= steps and sum(seen) >= sentences:
            signal.raise_signal(number)

    Progress.advance = counting


def die_at(run, moment):
    """KILL this process just before its `moment`th change, from 0, to the names in the run's folder."""
    moments = iter(range(moment))

    def count(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(run)) and next(moments, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)

"""The loop of training and recording: take a step, show progress, save now and then, and stop on a signal."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from jobs.run.status import Tally, tally
from jobs.run.vector_table import VectorTable, as_tables
from jobs.settings import SentenceStage
from jobs.work.job import Job
from jobs.work.signals import Stopped, noting_signals
from steering.passes.selection import SelectedPath
from steering.vector import LabelledVector

Write = Callable[[], object]

Result = TypeVar("Result", bound=LabelledVector)

# The gap doubles from the first to the longest: a short run saves early, and a long one makes few files.
FIRST_GAP_SECONDS = 1.0
LONGEST_GAP_SECONDS = 30.0
MOST_HELD_BYTES = 16 << 20


class Progress:
    """One bar for all workers. It counts tokens, since short sentences go first and would promise too early an end."""

    def __init__(self, job: Job, stage: SentenceStage) -> None:
        self._job, self._stage = job, stage
        self._stored = tally(job.run, stage) if job.is_first else Tally()
        # Both are sentences done, sentences kept and tokens: this worker's, and all others that are stored.
        self.own, self._others = np.zeros(3, int), _figures(self._stored)
        self._began = time.monotonic()
        self._bar = tqdm(
            total=self._stored.total_tokens,
            initial=self._stored.done_tokens,
            desc=self._description(),
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 30,  # a log file needs few lines
            maxinterval=float("inf"),
            miniters=0,
            smoothing=0,
            disable=not job.is_first,
        )

    def advance(self, done: int, kept: int, tokens: int) -> None:
        """Count this worker's newest results."""
        self.own = self.own + np.array([done, kept, tokens])
        self._draw()

    def recount(self, saved: np.ndarray) -> None:
        """Take in what the other workers have saved. `saved` is `own` as it stood at this worker's last save."""
        if self._job.is_first:
            self._others = _figures(tally(self._job.run, self._stage)) - saved

    def track(self) -> None:
        if self._job.leads:
            done, kept, _ = (self.own + self._others).tolist()
            self._job.tracker.progress(self._stage, done, kept, self._stored.total)

    def close(self) -> None:
        self._draw()
        self._bar.close()

    def _draw(self) -> None:
        self._bar.set_description_str(self._description(), refresh=False)
        self._bar.update(int((self.own + self._others)[2]) - self._bar.n)

    def _description(self) -> str:
        done, kept, _ = (self.own + self._others).tolist()
        rate = (done - self._stored.done) / max(time.monotonic() - self._began, 1e-9)
        kept_text = f", {kept:,} kept" if self._stage is SentenceStage.TRAINING else ""
        return f"{done:,}/{self._stored.total:,} sentences{kept_text}, {rate:.1f}/s"


def _figures(tally: Tally) -> np.ndarray:
    return np.array([tally.done, tally.kept, tally.done_tokens])


def writes_in_background(device: torch.device) -> bool:
    """A CPU has no idle core for it."""
    return device.type != "cpu"


class Writer:
    """Writes files in order while an accelerator goes on with the next step. An error is raised by the next call."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "stylevec-writer") if writes_in_background(device) else None
        self._pending: Future[None] | None = None

    def write(self, lot: Sequence[Write]) -> None:
        """Waits for the lot before, so that a slow disk cannot fill the memory."""
        self._wait()
        if self._thread:
            self._pending = self._thread.submit(_in_order, lot)
        else:
            _in_order(lot)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()


def _in_order(lot: Sequence[Write]) -> None:
    for write in lot:
        write()


def work_through(
    job: Job,
    path: SelectedPath,
    steps: Iterable[list[Result]],
    table: VectorTable,
    columns: pa.Schema,
    progress: Progress,
    other_rows: Callable[[], list[Write]] = list,
    state: Callable[[bool], list[Write]] = lambda _: [],
) -> None:
    """Save the results of `steps` in `table`. `other_rows` and `state` return the further writes for each save."""
    held: list[Result] = []
    began, gap = time.time(), FIRST_GAP_SECONDS
    due = time.monotonic() + gap

    def rows() -> list[Write]:
        taken, spans = held.copy(), {job.worker.name: (began, time.time())}
        held.clear()
        return [lambda: table.add(as_tables(taken, columns), spans, [str(path)]), *other_rows()] if taken else []

    def everything(is_last: bool = False) -> list[Write]:
        recount = [partial(progress.recount, progress.own)] if job.expected_workers > 1 and not received else []
        return [*rows(), *state(is_last), *recount, progress.track]  # rows first, or a crash would lose the newest

    with noting_signals() as received, closing(progress):
        with closing(Writer(job.device)) as writer:
            try:
                for results in steps:
                    held += results
                    if job.lockstep.any(bool(received)):
                        break
                    if time.monotonic() >= due:
                        writer.write(everything())
                        gap = min(2 * gap, LONGEST_GAP_SECONDS)
                        due = time.monotonic() + gap
                    elif held and len(held) * held[0].vector.nbytes >= MOST_HELD_BYTES:
                        writer.write(rows())
            finally:  # after an error too
                writer.write(everything(is_last=True))
        if job.lockstep.any(bool(received)):  # under ZeRO-3, no worker leaves before all have saved
            raise Stopped(*received[:1])

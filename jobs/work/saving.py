"""The loop of training and recording: take a step, show progress, save now and then, and stop on a signal."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch

from jobs.run.status import Tally, tally
from jobs.run.vector_table import VectorTable, as_tables
from jobs.settings import SentenceStage
from jobs.work.job import Job
from jobs.work.signals import Stopped, noting_signals
from steering.passes.selection import SelectedPath
from steering.progress import ProgressBar
from steering.vector import LabelledVector

Write = Callable[[], object]

Result = TypeVar("Result", bound=LabelledVector)

# The gap between saves doubles up to the longest, so a short run saves early and a long one makes few files.
FIRST_GAP_SECONDS = 1.0
LONGEST_GAP_SECONDS = 30.0
MOST_HELD_BYTES = 16 << 20


class Progress:
    """One progress bar for all workers.

    It counts tokens, since short sentences go first and a count of sentences would promise too early an end.
    """

    def __init__(self, job: Job, stage: SentenceStage) -> None:
        self._job = job
        self._stage = stage
        self._stored = tally(job.run, stage) if job.is_first else Tally()
        # Each array holds the sentences done, the sentences kept, and the tokens done.
        self.worker_counts = np.zeros(3, int)
        self._other_counts = _counts(self._stored)  # all that is stored, apart from this worker's results
        self._began = time.monotonic()
        self._bar = ProgressBar(
            self._description(),
            self._stored.total_tokens,
            initial=self._stored.done_tokens,
            stays=True,
            disable=not job.is_first,
        )

    def advance(self, done: int, kept: int, tokens: int) -> None:
        """Count this worker's newest results."""
        # This makes a new array, since a pending `recount` holds the old one.
        self.worker_counts = self.worker_counts + np.array([done, kept, tokens])
        self._draw()

    def recount(self, saved: np.ndarray) -> None:
        """Count what the other workers have saved. `saved` is `worker_counts` at this worker's last save."""
        if self._job.is_first:
            self._other_counts = _counts(tally(self._job.run, self._stage)) - saved

    def track(self) -> None:
        if self._job.leads:
            done, kept, _ = self._totals()
            self._job.tracker.progress(self._stage, done, kept, self._stored.total)

    def close(self) -> None:
        self._draw()
        self._bar.close()

    def _totals(self) -> list[int]:
        return (self.worker_counts + self._other_counts).tolist()

    def _draw(self) -> None:
        self._bar.set_description_str(self._description(), refresh=False)
        _, _, tokens = self._totals()
        self._bar.update(tokens - self._bar.n)

    def _description(self) -> str:
        done, kept, _ = self._totals()
        seconds = max(time.monotonic() - self._began, 1e-9)
        rate = (done - self._stored.done) / seconds
        kept_text = f", {kept:,} kept" if self._stage is SentenceStage.TRAINING else ""
        return f"{done:,}/{self._stored.total:,} sentences{kept_text}, {rate:.1f}/s"


def _counts(tally: Tally) -> np.ndarray:
    return np.array([tally.done, tally.kept, tally.done_tokens])


def writes_in_background(device: torch.device) -> bool:
    """Return whether a thread does the writing. A job on the CPU has no idle core for one."""
    return device.type != "cpu"


class Writer:
    """Writes files in order while an accelerator goes on with the next step. An error is raised by the next call."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "stylevec-writer") if writes_in_background(device) else None
        self._pending: Future[None] | None = None

    def write(self, writes: Sequence[Write]) -> None:
        """Wait for the previous writes and then start these, so that a slow disk cannot fill the memory."""
        self._wait()
        if self._thread:
            self._pending = self._thread.submit(_write_in_order, writes)
        else:
            _write_in_order(writes)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()


def _write_in_order(writes: Sequence[Write]) -> None:
    for write in writes:
        write()


def work_through(
    job: Job,
    path: SelectedPath,
    steps: Iterable[list[Result]],
    table: VectorTable,
    columns: pa.Schema,
    progress: Progress,
    other_row_writes: Callable[[], list[Write]] = list,
    state_writes: Callable[[bool], list[Write]] = lambda _: [],
) -> None:
    """Save the results of `steps` in `table`, at intervals and at the end.

    `other_row_writes` and `state_writes` return further writes for each save. The latter is told if it is the last.
    """
    unsaved: list[Result] = []
    began = time.time()
    gap = FIRST_GAP_SECONDS
    next_save = time.monotonic() + gap

    def row_writes() -> list[Write]:
        results = unsaved.copy()
        spans = {job.worker.name: (began, time.time())}
        unsaved.clear()
        if not results:
            return []
        return [lambda: table.add(as_tables(results, columns), spans, [str(path)]), *other_row_writes()]

    def all_writes(is_last: bool = False) -> list[Write]:
        needs_recount = job.expected_workers > 1 and not signals
        writes = row_writes() + state_writes(is_last)  # rows first, or a crash would lose the newest
        if needs_recount:
            writes.append(partial(progress.recount, progress.worker_counts))
        writes.append(progress.track)
        return writes

    with noting_signals() as signals, closing(progress):
        with closing(Writer(job.device)) as writer:
            try:
                for results in steps:
                    unsaved += results
                    if job.lockstep.any(bool(signals)):
                        break
                    if time.monotonic() >= next_save:
                        writer.write(all_writes())
                        gap = min(2 * gap, LONGEST_GAP_SECONDS)
                        next_save = time.monotonic() + gap
                    elif unsaved and len(unsaved) * unsaved[0].vector.nbytes >= MOST_HELD_BYTES:
                        writer.write(row_writes())
            finally:  # after an error too
                writer.write(all_writes(is_last=True))
        if job.lockstep.any(bool(signals)):  # under ZeRO-3, no worker leaves before all have saved
            raise Stopped(*signals[:1])

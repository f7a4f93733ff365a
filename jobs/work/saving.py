"""The loop that every kind of work goes through: take a step, save now and then, and stop on a signal."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

import pyarrow as pa

from jobs.run.parts import Parts
from jobs.run.tables import in_pieces
from jobs.work.job import Job
from jobs.work.progress import Progress
from jobs.work.signals import Stopped, noting_signals
from jobs.work.writer import Write, Writer
from steering.passes.selection import Choice
from steering.vector import LabelledVector

Result = TypeVar("Result", bound=LabelledVector)

# The gap doubles from the first to the longest: a short run saves early, and a long one makes few files.
FIRST_GAP_SECONDS = 1.0
LONGEST_GAP_SECONDS = 30.0
MOST_HELD_BYTES = 16 << 20


def work_through(
    job: Job,
    path: Choice,
    steps: Iterable[list[Result]],
    parts: Parts,
    as_table: Callable[[Sequence[Result]], pa.Table],
    progress: Progress,
    other_rows: Callable[[], list[Write]] = list,
    state: Callable[[bool], list[Write]] = lambda _: [],
) -> None:
    """`other_rows` and `state` take what there is to save at the moment, and return the writes that will save it."""
    held: list[Result] = []
    began, gap = time.time(), FIRST_GAP_SECONDS
    due = time.monotonic() + gap

    def rows() -> list[Write]:
        taken, spans = held.copy(), {job.worker.name: (began, time.time())}
        held.clear()
        return [lambda: parts.add(in_pieces(as_table, taken), spans, [str(path)]), *other_rows()] if taken else []

    def everything(is_last: bool = False) -> list[Write]:
        recount = [partial(progress.recount, progress.own)] if job.has_company and not received else []
        return [*rows(), *state(is_last), *recount]  # rows first, or a crash between would lose those that just ended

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

"""The stage that waits for all workers' sentences, and averages them into style vectors."""

import logging
import time

import pyarrow as pa

from jobs.run import units
from jobs.run.ledger import WHOLE, Asked
from jobs.run.status import tally
from jobs.run.styles import aggregate
from jobs.settings import SentenceStage
from jobs.work.job import Job
from jobs.work.sentences import tidy
from jobs.work.team import POLL_SECONDS, Member
from jobs.work.workers import Worker

log = logging.getLogger(__name__)

LATE_RANK_SECONDS = 60  # how long a rank that is done waits for one that is still starting


def aggregate_run(job: Job) -> bool:
    if job.has_later_stages:
        _wait_for_the_others(job)
    elif job.worker.is_ours:
        return False  # the process that started this worker aggregates
    if not _has_all_sentences(job):
        if job.is_first:
            tallies = [tally(job.run, stage) for stage in job.sentence_stages]
            done = sum(counts.done for counts in tallies)
            total = sum(counts.total for counts in tallies)
            log.info("This part is done, and %d of the run's %d. The last worker to finish goes on.", done, total)
        return False

    # Aggregating also merges the files and reads their checksums, so every command does it once.
    is_for_this_worker = job.speaks_for_all
    if units.is_done(job.run.as_stored(), Asked(units.AGGREGATING)):
        job.begin_stage(heading="")  # Doing it again is only a check, and is not announced as a stage.

    def left() -> list[str]:
        is_due = is_for_this_worker or not units.is_done(job.run.as_stored(), Asked(units.AGGREGATING))
        return [WHOLE] if is_due else []

    def do(_: str) -> None:
        job.commit()
        tidy(job.run)
        aggregate(job.run)
        job.has_aggregated = _has_all_sentences(job)  # reading the vectors may have shown a file to be torn
        if not job.has_aggregated:
            job.take_all()

    had_found_work = job.has_found_work
    is_done = job.share(units.AGGREGATING, left, do)
    if is_for_this_worker:
        job.has_found_work = had_found_work
    if not _has_all_sentences(job):
        return False
    if job.has_worked and not job.has_aggregated:
        tidy(job.run)  # Another worker may have made the same sentences, and aggregated before these were saved.
    if not is_done:
        return False
    job.run = job.run.as_stored()
    return True


def _has_all_sentences(job: Job) -> bool:
    return all(tally(job.run, stage).complete for stage in job.sentence_stages)


def _wait_for_the_others(job: Job) -> None:
    """Wait only while every sentence that is left is a live worker's. Another shard may not have begun.

    A launcher starts its ranks together, so for a while one that has not been seen yet counts as alive.
    """
    deadline = time.monotonic() + LATE_RANK_SECONDS
    unseen_ranks = set(range(job.worker.count)) - {job.worker.rank}
    while True:
        began = time.monotonic()
        others = [member for member in job.team.others() if member.sentences == job.member.sentences]
        unseen_ranks -= {member.rank for member in others if member.shard == job.member.shard}
        if began < deadline:
            others += [Member("starting", rank, job.worker.count, job.member.shard) for rank in unseen_ranks]
        if not others or not _have_the_rest(job, others):
            return
        job.has_found_work = True
        time.sleep(max(POLL_SECONDS, 10 * (time.monotonic() - began)))


def _have_the_rest(job: Job, others: list[Member]) -> bool:
    """Return whether some sentences are left, and all of them are in the shares of these other workers."""
    run = job.run
    tasks = []
    if SentenceStage.TRAINING in job.sentence_stages:
        tasks.append((run.selection, run.trained_ids()))
    if SentenceStage.RECORDING in job.sentence_stages:
        recorded = run.recorded_ids()
        tasks += [(run.selection, recorded), (run.recorded_only, recorded)]

    is_any_left = False
    for rows, done in tasks:
        left = set(rows["id"].to_pylist()) - done
        if left:
            is_any_left = True
            theirs = set().union(*(_share_of(member, rows) for member in others))
            only_theirs = theirs - _share_of(job.member, rows)
            if not left <= only_theirs:
                return False
    return is_any_left


def _share_of(member: Member, rows: pa.Table) -> set[str]:
    return set(Worker(member.rank, member.count).part_of(rows, member.shard)["id"].to_pylist())

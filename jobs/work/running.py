"""A job from start to end: this process's sentences or its workers', and then the aggregation."""

import logging
from collections.abc import Callable

from jobs.run.folder import Run
from jobs.run.request import Request
from jobs.run.styles import aggregate
from jobs.run.tally import tally
from jobs.run.warnings import warn_of_skipped
from jobs.settings import JobSettings, Stage
from jobs.work import stages, zero3
from jobs.work.job import Job
from jobs.work.launch import launch, workers_to_start
from jobs.work.ranks import Worker
from steering.errors import InputError

log = logging.getLogger(__name__)


def run_job(settings: JobSettings, check: Callable[[Run], object] = lambda _: None) -> Job:
    """Work in this process, or in one for each GPU. `check` sees the run before any work is done on it."""
    request = Request.checked(settings)
    if settings.zero3:
        zero3.require_deepspeed()
    if (count := workers_to_start(settings)) > 1:
        launch(settings, count, request.corpus)
        job = Job(Request.checked(settings.with_data((), zero3=False)))  # it finds the work done, and aggregates
    else:
        if Worker.from_environment().rank == 0 and request.corpus:
            log.info("%s", request.corpus.brief())
        job = Job(request)
        if job.is_first:
            warn_of_skipped(job.run)
        check(job.run)
    complete(job)
    zero3.leave(job.lockstep)
    return job


def complete(job: Job) -> None:
    """Do this worker's sentences, and aggregate the run if it is then complete. Aggregating twice is harmless."""
    run, settings = job.run, job.settings

    def counts() -> tuple[int, int]:
        tallies = [tally(run, stage) for stage in settings.stages]
        return sum(own.done for own in tallies), sum(own.total for own in tallies)

    torn = run.torn_files()
    if Stage.TRAINING in settings.stages:
        stages.train(job)
    if Stage.RECORDING in settings.stages:
        stages.record(job)
    # The last worker to finish aggregates. If no worker had work, or all finish together under ZeRO-3, rank 0 does.
    if job.worker.is_ours or (not job.is_first and (settings.zero3 or not job.has_worked)):
        return
    done, total = counts()
    if done == total:
        stages.tidy(run)
        aggregate(run)
        done, total = counts()  # reading the vectors may have shown a file to be torn
        job.has_aggregated = done == total
        if job.has_aggregated:
            return
        if settings.zero3:
            raise InputError("A torn file's sentences are missing. Give the same command again, which makes them anew.")
        job.take_all()
    if run.torn_files() != torn and not settings.zero3:
        complete(job)
    elif job.is_first:
        log.info("This part is done, and %d of the run's %d. The last worker to finish aggregates.", done, total)

"""A job from start to end: this process's sentences or its workers', and then the aggregation."""

import hashlib
import logging
import shlex
from contextlib import closing, suppress

from jobs.run.request import Request
from jobs.run.status import tally, warn_of_skipped
from jobs.run.styles import aggregate
from jobs.settings import JobSettings, RunSettings, Stage
from jobs.work import stages, zero3
from jobs.work.claim import claiming
from jobs.work.job import Job
from jobs.work.workers import Worker, launch, workers_to_start
from steering.errors import InputError
from steering.files import atomic_write

log = logging.getLogger(__name__)

FINISHED = ".finished"  # the last task that a worker finished for others, and whose rows it saw


def run_job(settings: JobSettings) -> Job:
    """Work in this process, or in one for each GPU."""
    if isinstance(settings, RunSettings):
        from jobs.compare.protocol import check_files, checked_protocol  # scikit-learn takes seconds to import
        from jobs.work.teaching import teachings

        check_files(settings)
    request = Request.checked(settings)
    if settings.zero3:
        zero3.require_deepspeed()
    if (count := workers_to_start(settings)) > 1:
        launch(settings, count, request.corpus)
        job = Job(
            Request.checked(settings.with_data((), zero3=False)), settings
        )  # it finds the work done, and aggregates
    else:
        if Worker.from_environment().rank == 0 and request.corpus and request.corpus.rows:
            log.info("%s", request.corpus.brief())
        job = Job(request)
        if job.is_first:
            warn_of_skipped(job.run)
        if isinstance(settings, RunSettings):
            teachings(job.run, settings, checked_protocol(job.run, settings).toward)  # the classes are known now
    with closing(job.tracker):
        complete(job, compares=isinstance(settings, RunSettings) and not settings.zero3)
        if job.has_aggregated and (job.has_worked or job.comparison or count > 1 or job.tracker.is_new):
            job.tracker.result(job.run, job.comparison)
    zero3.leave(job.lockstep)
    if job.has_aggregated and isinstance(settings, RunSettings) and settings.zero3:
        command = shlex.join(["stylevec", "compare", str(settings.out), "--device-map", "auto"])
        log.info("A sharded model is not compared. Go on with this, and any flags for the comparison:\n  %s", command)
    return job


def complete(job: Job, *, compares: bool) -> None:
    """Do this worker's sentences, and if the run is then complete, aggregate and compare it."""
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
        task = _task(settings)
        with claiming(run.path, job.worker.name, task, may_leave=job.has_company) as is_mine:
            if not is_mine or _was_finished_for(job, task):
                log.info("This part is done, and another worker aggregates.")
                return
            job.commit()
            stages.tidy(run)
            latest = aggregate(run)
            done, total = counts()  # reading the vectors may have shown a file to be torn
            if done == total:
                job.run, job.has_aggregated = latest, True
                if compares and isinstance(settings, RunSettings):
                    from jobs.compare.comparing import compare_run
                    from jobs.work.refining import refine_for

                    refine_for(settings, latest, job.command, lambda: job.lm)
                    job.comparison = compare_run(latest, settings, job.command, lambda: job.lm)
                _note_finished(job, task)
                return
        if settings.zero3:
            raise InputError("A torn file's sentences are missing. Give the same command again, which makes them anew.")
        job.take_all()
    if run.torn_files() != torn and not settings.zero3:
        complete(job, compares=compares)
    elif job.is_first:
        log.info("This part is done, and %d of the run's %d. The last worker to finish aggregates.", done, total)


def _task(settings: JobSettings) -> str:
    """A digest of the command, which is the same for all its workers and shards."""
    shared = settings.with_data((), out=".", shard=None, workers=None, device=None, batch_tokens=None)
    return hashlib.sha256(ascii(shared).encode()).hexdigest()[:16]


def _note_finished(job: Job, task: str) -> None:
    if job.has_company:
        with atomic_write(job.run.path / FINISHED) as file:
            file.write(" ".join([task, *sorted({*job.run.sentences.spans, *job.run.activations.spans})]).encode())


def _was_finished_for(job: Job, task: str) -> bool:
    """Another worker may make its claim, finish and let go between this one's last save and its own claim."""
    with suppress(OSError):
        return job.has_company and {task.encode(), job.worker.name.encode()} <= set(
            (job.run.path / FINISHED).read_bytes().split()
        )
    return False

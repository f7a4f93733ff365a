"""A command from start to end: its checks, its workers, and the pipeline."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from jobs.run.manifest import Manifest
from jobs.run.request import Request
from jobs.settings import CompareSettings, JobSettings, RefineSettings, RunSettings, SentenceStage
from jobs.settings.groups import ON_REQUEST
from jobs.work import zero3
from jobs.work.job import Job
from jobs.work.orders import Orders, orders_for, with_stored_methods
from jobs.work.pipeline import run_stages
from jobs.work.workers import Worker, launch, workers_to_start
from steering.errors import InputError

log = logging.getLogger(__name__)


def run_job(command: JobSettings | CompareSettings) -> Job:
    """Work in this process, or in one for each GPU."""
    request, orders = checked(command)
    if request.settings.zero3:
        zero3.require_deepspeed()
    workers = workers_to_start(request.settings)
    if isinstance(command, RefineSettings) and not request.stages:
        workers = min(workers, len(orders.labels_to_refine))
    if workers > 1:
        launch(command, workers, request.corpus)
        # This process then finds the work done, and reports it.
        request = Request.checked(request.settings.with_data((), zero3=False), request.stages)
    elif Worker.from_environment().rank == 0 and request.corpus and request.corpus.rows:
        log.info("%s", request.corpus.brief())

    job = Job(request, command, orders)
    with closing(job.tracker):
        work(job)
        if job.is_last and not job.worker.is_ours:
            has_news = job.has_worked or job.comparison or workers > 1 or job.tracker.is_new
            if has_news:
                job.tracker.result(job.run, job.comparison)
    zero3.leave(job.lockstep)
    if job.is_last and isinstance(command, RunSettings) and command.zero3:
        words = shlex.join(["stylevec", "compare", str(command.out), "--device-map", "auto"])
        log.info("A sharded model is not compared. Go on with this, and any flags for the comparison:\n  %s", words)
    return job


def checked(command: JobSettings | CompareSettings) -> tuple[Request, Orders]:
    """Check all that can be checked before any weights load. Nothing is written."""
    if isinstance(command, RunSettings):
        command = with_stored_methods(command)
    settings = command.for_job() if isinstance(command, CompareSettings) else command
    if isinstance(command, CompareSettings | RefineSettings) and not settings.data and not settings.describe:
        Manifest.read(settings.out)  # which must be a run already
    request = Request.checked(settings, settings.stages)
    if not isinstance(command, RunSettings | RefineSettings | CompareSettings):
        return request, Orders()

    if not isinstance(command, RefineSettings):
        request = _with_requested_methods(request, command.methods or ())
    run = request.preview()
    orders = orders_for(run, command)
    if not orders.labels_to_refine:
        return request, orders
    from jobs.work.refining import needs_vectors, refinable

    if isinstance(command, RefineSettings) and command.data and needs_vectors(run, orders):
        request = request.with_stages([SentenceStage.TRAINING])
    labels = refinable(run, orders, command, will_aggregate=bool(request.stages))
    return request, replace(orders, refining={label: orders.refining[label] for label in labels})


def _with_requested_methods(request: Request, methods: Sequence[str]) -> Request:
    """Even `compare` makes those that the run does not have yet, and records the activations that they need."""
    known = request.stored.methods if request.stored else []
    new = [name for name in methods if name in ON_REQUEST and name not in known]
    return request.with_stages(request.stages or [SentenceStage.RECORDING], new) if new else request


def work(job: Job) -> None:
    """Go through the pipeline, and again if a file turned out to be torn, since its sentences are then missing."""
    with job.team:
        while True:
            torn = job.run.torn_files()
            has_ended = run_stages(job)
            if has_ended or job.run.torn_files() == torn:
                break
            if job.settings.zero3:
                raise InputError("A torn file's sentences are missing. Give the same command again, which makes them.")
        job.commit()
    job.is_last = has_ended and job.should_report

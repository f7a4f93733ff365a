"""The two kinds of work that fill a run: training sentence vectors and recording activations."""

import logging
import time
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from jobs.cli.summary import print_summary
from jobs.run.folder import Run
from jobs.run.manifest import Manifest
from jobs.run.state import load_state, prune_state, save_state
from jobs.run.styles import aggregate
from jobs.run.tables import activation_table, sentence_table
from jobs.run.tally import recording_tally, training_tally
from jobs.work.job import Job
from jobs.work.progress import Progress
from jobs.work.saving import work_through
from jobs.work.writer import Write
from steering.activations import Activation, record_batches
from steering.errors import InputError
from steering.passes.selection import for_recording
from trainer import SentenceVector
from trainer.engine import Engine
from trainer.prefixes import Recorder
from trainer.recipes import VERSIONS, Plan

log = logging.getLogger(__name__)


def train(job: Job, *, records: bool) -> None:
    """Train this worker's sentences. With `records`, their first pass gives their activations too."""
    run = job.run
    rows = job.own(run.selection, run.trained_ids())
    if not _prepare(job, rows, "Training"):
        return
    plan, ids = _plan(run.manifest), set(rows["id"].to_pylist())
    saved, unrecorded = load_state(run.path, ids), ids - run.recorded_ids() if records else set()
    recorder = Recorder(run.manifest.pooling or "last", unrecorded) if job.lockstep.any(bool(unrecorded)) else None
    engine = Engine(job.lm, plan, job.sentences(rows), job.args.batch_tokens, saved, job.lockstep, recorder)
    job.note_path(engine.path)
    began = time.time()
    progress = Progress(lambda: training_tally(run), shows_kept=True, is_shown=job.is_first)

    def steps() -> Iterator[list[SentenceVector]]:
        for ended in engine:
            kept = sum(result.loss < plan.max_loss for result in ended)
            progress.advance(len(ended), kept, sum(len(result.token_ids) for result in ended))
            yield ended

    def activations() -> list[Write]:
        if not (recorder and recorder.activations):
            return []
        taken, recorder.activations = recorder.activations, []
        spans = {f"{job.worker.name}-training": (began, began + recorder.seconds)}  # the report compares the costs
        return [lambda: run.activations.add(activation_table(taken), spans)]

    def state() -> list[Write]:
        return [partial(save_state, run.path, job.worker.name, engine.unfinished())]

    work_through(job, steps(), run.sentences, sentence_table, progress, activations, state)


def record(job: Job) -> None:
    """Record the activations of this worker's sentences. Of the run's own, those are the ones that it trains."""
    run, manifest, done = job.run, job.run.manifest, job.run.recorded_ids()
    rows = pa.concat_tables([job.own(part, done) for part in (run.selection, run.recorded_only)])
    if not _prepare(job, rows, "Recording"):
        return
    assert manifest.pooling
    job.note_path(path := for_recording(job.lm, manifest.layers))
    settings = (manifest.layers, manifest.start_ids, manifest.pooling, job.args.batch_tokens, job.lockstep, path)
    progress = Progress(lambda: recording_tally(run), shows_kept=False, is_shown=job.is_first)

    def steps() -> Iterator[list[Activation]]:
        for batch in record_batches(job.lm, job.sentences(rows), *settings):
            progress.advance(len(batch), 0, sum(len(result.token_ids) for result in batch))
            yield batch

    work_through(job, steps(), run.activations, activation_table, progress)


def complete(job: Job, *, trains: bool, records: bool) -> bool:
    """Do this worker's share. Whoever then finds the run complete aggregates it, and returns True.

    There is no barrier, and aggregating twice is harmless.
    """
    run = job.run

    def counts() -> tuple[int, int]:
        tallies = [tally(run) for tally, is_asked in ((training_tally, trains), (recording_tally, records)) if is_asked]
        return sum(tally.done for tally in tallies), sum(tally.total for tally in tallies)

    torn = run.torn_files()
    if trains:
        train(job, records=records)
    if records:
        record(job)
    done, total = counts()
    # The last to end is one that worked, or else the first speaks for all. Under ZeRO-3 they all end together.
    if not job.is_first and (job.args.zero3 or not job.has_worked):
        return False
    if done == total:
        tidy(run)
        styles = aggregate(run)
        done, total = counts()  # reading the vectors may have shown a file to be torn
        if done == total:
            print_summary(run, styles, path=job.path)
            return True
        if job.args.zero3:
            raise InputError("A torn file's sentences are missing. Give the same command again, which makes them anew.")
        job.take_all()
    if run.torn_files() != torn and not job.args.zero3:
        return complete(job, trains=trains, records=records)
    if job.is_first:
        log.info("This share is done, and %d of the run's %d. The last worker to end aggregates.", done, total)
    return False


def tidy(run: Run) -> None:
    """Clusters limit the count of files too, so this comes with each resume as well as at the end."""
    run.sentences.merge()
    run.activations.merge()
    run.clear_drafts()
    if (run.path / "state").exists():
        prune_state(run.path, run.trained_ids())


def _prepare(job: Job, rows: pa.Table, verb: str) -> bool:
    has_work = job.prepare(rows, verb)
    if job.is_first:
        tidy(job.run)
    return has_work


def _plan(manifest: Manifest) -> Plan:
    assert manifest.max_loss and manifest.max_steps
    return Plan(
        recipe=VERSIONS[manifest.recipe, manifest.recipe_version],
        layers=tuple(manifest.layers),
        start_ids=tuple(manifest.start_ids),
        step_sizes=tuple(manifest.step_sizes),
        max_loss=manifest.max_loss,
        max_steps=manifest.max_steps,
        seed=manifest.seed,
    )

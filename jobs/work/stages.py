"""The two kinds of work that fill a run: training sentence vectors and recording activations."""

import logging
import time
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from jobs.run.folder import Run
from jobs.run.manifest import Manifest
from jobs.run.state import load_state, prune_state, save_state
from jobs.run.tables import activation_table, sentence_table
from jobs.run.tally import tally
from jobs.settings import Stage
from jobs.work.job import Job
from jobs.work.progress import Progress
from jobs.work.saving import work_through
from jobs.work.writer import Write
from steering.activations import Activation, record_batches
from steering.passes.selection import for_recording
from trainer import SentenceVector
from trainer.engine import Engine
from trainer.plan import Plan
from trainer.prefixes import Recorder
from trainer.recipes import VERSIONS

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    """Train this worker's sentences. If the job records, their first pass gives their activations too."""
    run, records = job.run, Stage.RECORDING in job.settings.stages
    rows = job.rows_to_do(run.selection, run.trained_ids())
    if not _prepare(job, rows, "Training"):
        return
    plan, ids = _plan(run.manifest), set(rows["id"].to_pylist())
    saved, unrecorded = load_state(run.path, ids), ids - run.recorded_ids() if records else set()
    recorder = Recorder(run.manifest.pooling or "last", unrecorded) if job.lockstep.any(bool(unrecorded)) else None
    engine = Engine(job.lm, plan, job.sentences(rows), job.settings.batch_tokens, saved, job.lockstep, recorder)
    job.warn_if_slow(engine.path)
    began = time.time()
    progress = Progress(lambda: tally(run, Stage.TRAINING), shows_kept=True, is_shown=job.is_first)

    def steps() -> Iterator[list[SentenceVector]]:
        for ended in engine:
            kept = sum(result.loss < (run.manifest.loss_filter or 0) for result in ended)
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

    work_through(job, engine.path, steps(), run.sentences, sentence_table, progress, activations, state)


def record(job: Job) -> None:
    """Record the activations of this worker's sentences. Of the run's own, those are the ones that it trains."""
    run, manifest, done = job.run, job.run.manifest, job.run.recorded_ids()
    rows = pa.concat_tables([job.rows_to_do(part, done) for part in (run.selection, run.recorded_only)])
    if not _prepare(job, rows, "Recording"):
        return
    assert manifest.pooling
    job.warn_if_slow(path := for_recording(job.lm, manifest.layers))
    settings = (manifest.layers, manifest.start_ids, manifest.pooling, job.settings.batch_tokens, job.lockstep, path)
    progress = Progress(lambda: tally(run, Stage.RECORDING), shows_kept=False, is_shown=job.is_first)

    def steps() -> Iterator[list[Activation]]:
        for batch in record_batches(job.lm, job.sentences(rows), *settings):
            progress.advance(len(batch), 0, sum(len(result.token_ids) for result in batch))
            yield batch

    work_through(job, path, steps(), run.activations, activation_table, progress)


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

"""The two stages that fill a run: training sentence vectors and recording activations."""

import logging
import time
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from jobs.run.checkpoints import load_state, prune_state, save_state
from jobs.run.folder import Run
from jobs.run.manifest import Manifest
from jobs.run.vector_table import ACTIVATION_COLUMNS, SENTENCE_COLUMNS, as_tables
from jobs.settings import SentenceStage
from jobs.work.job import Job
from jobs.work.saving import Progress, Write, work_through
from steering.activations import Activation, record_batches
from steering.passes.selection import for_recording
from trainer import SentenceVector
from trainer.engine import Engine, Recorder
from trainer.plan import Plan
from trainer.recipes import recipe_of

log = logging.getLogger(__name__)

SMALL_STATE_BYTES = 4 << 20


def train(job: Job) -> bool:
    """Train this worker's sentences. If the job records, their first pass gives their activations too."""
    run, records = job.run, SentenceStage.RECORDING in job.sentence_stages
    rows = job.rows_to_read(run.selection, done := run.trained_ids())
    if not _prepare(job, rows, "Training"):
        return True
    plan, ids = _plan(run.manifest), set(rows["id"].to_pylist()) - done
    saved, unrecorded = load_state(run.identity, ids), ids - run.recorded_ids() if records else set()
    recorder = Recorder(run.manifest.pooling or "last", unrecorded) if job.lockstep.any(bool(unrecorded)) else None
    engine = Engine(job.lm, plan, job.sentences(rows), job.settings.batch_tokens, saved, done, job.lockstep, recorder)
    job.announce(engine.path)
    began = time.time()
    progress = Progress(job, SentenceStage.TRAINING)

    just_ended: set[str] = set()
    seen_at_last_save = set(saved)

    def steps() -> Iterator[list[SentenceVector]]:
        for ended in engine:
            kept = sum(result.loss < (run.manifest.loss_filter or 0) for result in ended)
            progress.advance(len(ended), kept, sum(len(result.token_ids) for result in ended))
            just_ended.update(result.id for result in ended if recorder)
            yield ended

    def activations() -> list[Write]:
        """An activation waits for its sentence, so that its file's sums can tell the kept from the others."""
        if not (recorder and (taken := [own for own in recorder.activations if own.id in just_ended])):
            return []
        recorder.activations = [own for own in recorder.activations if own.id not in just_ended]
        just_ended.clear()
        spans = {f"{job.worker.name}-training": (began, began + recorder.seconds)}  # the report compares the costs
        return [lambda: run.activations.add(as_tables(taken, ACTIVATION_COLUMNS), spans)]

    def state(is_last: bool) -> list[Write]:
        """A large batch's state outweighs its rows. Until the last save, it is kept only for the slow sentences."""
        nonlocal seen_at_last_save
        states = engine.unfinished()
        is_small = sum(values.nbytes for own in states.values() for values in own) <= SMALL_STATE_BYTES
        chosen = {key: own for key, own in states.items() if is_last or is_small or key in seen_at_last_save}
        seen_at_last_save = set(states)
        return [partial(save_state, run.identity, job.worker.name, chosen)]

    work_through(job, engine.path, steps(), run.sentences, SENTENCE_COLUMNS, progress, activations, state)
    return True


def record(job: Job) -> bool:
    """Record the activations of this worker's sentences. The selection is split among workers as in training."""
    run, manifest, done = job.run, job.run.manifest, job.run.recorded_ids()
    rows = pa.concat_tables([job.rows_to_read(part, done) for part in (run.selection, run.recorded_only)])
    if not _prepare(job, rows, "Recording"):
        return True
    assert manifest.pooling
    run.sentences.refresh()  # for the sums, which tell the kept sentences' activations from the others
    job.announce(path := for_recording(job.lm, manifest.layers))
    settings = (manifest.layers, manifest.start_ids, manifest.pooling, job.settings.batch_tokens, job.lockstep, path)
    progress = Progress(job, SentenceStage.RECORDING)

    def steps() -> Iterator[list[Activation]]:
        for batch in record_batches(job.lm, job.sentences(rows), *settings, done):
            progress.advance(len(batch), 0, sum(len(result.token_ids) for result in batch))
            yield batch

    work_through(job, path, steps(), run.activations, ACTIVATION_COLUMNS, progress)
    return True


def tidy(run: Run) -> None:
    """Merge small files and delete spent ones. Clusters limit the count of files, so each resume does this too."""
    run.sentences.merge()
    run.activations.merge()
    run.clear_drafts()
    if (run.path / "state").exists():
        prune_state(run.identity, run.trained_ids())


def _prepare(job: Job, rows: pa.Table, verb: str) -> bool:
    has_work = job.prepare(rows, verb)
    if has_work and job.leads:
        tidy(job.run)
    return has_work


def _plan(manifest: Manifest) -> Plan:
    recipe = recipe_of(manifest.recipe, manifest.recipe_version)
    assert recipe and manifest.max_loss and manifest.max_steps
    return Plan(
        recipe=recipe,
        layers=tuple(manifest.layers),
        start_ids=tuple(manifest.start_ids),
        step_sizes=tuple(manifest.step_sizes),
        max_loss=manifest.max_loss,
        max_steps=manifest.max_steps,
        seed=manifest.seed,
    )

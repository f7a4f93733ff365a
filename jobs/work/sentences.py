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
    run = job.run
    done = run.trained_ids()
    rows = job.rows_to_read(run.selection, done)
    if not _prepare(job, rows, "Training"):
        return True
    plan = _plan(run.manifest)
    untrained = set(rows["id"].to_pylist()) - done
    saved = load_state(run.identity, untrained)
    recorder = _recorder(job, untrained)
    engine = Engine(job.lm, plan, job.sentences(rows), job.settings.batch_tokens, saved, done, job.lockstep, recorder)
    job.announce(engine.path)
    began = time.time()
    progress = Progress(job, SentenceStage.TRAINING)

    just_finished: set[str] = set()
    unfinished_at_last_save = set(saved)

    def steps() -> Iterator[list[SentenceVector]]:
        for finished in engine:
            kept = sum(result.loss < (run.manifest.loss_filter or 0) for result in finished)
            tokens = sum(len(result.token_ids) for result in finished)
            progress.advance(len(finished), kept, tokens)
            if recorder:
                just_finished.update(result.id for result in finished)
            yield finished

    def activation_writes() -> list[Write]:
        """Save an activation only once its sentence is trained, since the file's sums depend on which are kept."""
        if not recorder:
            return []
        ready = [activation for activation in recorder.activations if activation.id in just_finished]
        if not ready:
            return []
        recorder.activations = [activation for activation in recorder.activations if activation.id not in just_finished]
        just_finished.clear()
        spans = {f"{job.worker.name}-training": (began, began + recorder.seconds)}  # the report compares the costs
        return [lambda: run.activations.add(as_tables(ready, ACTIVATION_COLUMNS), spans)]

    def state_writes(is_last: bool) -> list[Write]:
        """Save the state of the unfinished sentences.

        A large batch's state outweighs its rows, so until the last save it is written only for the slow sentences.
        """
        nonlocal unfinished_at_last_save
        unfinished = engine.unfinished()
        size = 0
        for state in unfinished.values():
            size += sum(tensor.nbytes for tensor in state)
        if is_last or size <= SMALL_STATE_BYTES:
            to_save = unfinished
        else:
            to_save = {key: state for key, state in unfinished.items() if key in unfinished_at_last_save}
        unfinished_at_last_save = set(unfinished)
        return [partial(save_state, run.identity, job.worker.name, to_save)]

    work_through(job, engine.path, steps(), run.sentences, SENTENCE_COLUMNS, progress, activation_writes, state_writes)
    return True


def record(job: Job) -> bool:
    """Record the activations of this worker's sentences. The selection is split among workers as in training."""
    run = job.run
    manifest = run.manifest
    done = run.recorded_ids()
    rows = pa.concat_tables([job.rows_to_read(part, done) for part in (run.selection, run.recorded_only)])
    if not _prepare(job, rows, "Recording"):
        return True
    pooling = manifest.pooling
    assert pooling
    run.sentences.refresh()  # for the sums, which tell the kept sentences' activations from the others
    path = for_recording(job.lm, manifest.layers)
    job.announce(path)
    progress = Progress(job, SentenceStage.RECORDING)

    def steps() -> Iterator[list[Activation]]:
        batches = record_batches(
            job.lm,
            job.sentences(rows),
            manifest.layers,
            manifest.start_ids,
            pooling,
            job.settings.batch_tokens,
            job.lockstep,
            path,
            done,
        )
        for batch in batches:
            tokens = sum(len(result.token_ids) for result in batch)
            progress.advance(len(batch), 0, tokens)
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


def _recorder(job: Job, untrained: set[str]) -> Recorder | None:
    """Return a recorder if this worker, or one in lockstep with it, has activations to record while it trains."""
    unrecorded: set[str] = set()
    if SentenceStage.RECORDING in job.sentence_stages:
        unrecorded = untrained - job.run.recorded_ids()
    if not job.lockstep.any(bool(unrecorded)):
        return None
    return Recorder(job.run.manifest.pooling or "last", unrecorded)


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

"""`styles/`: aggregates a run's stored vectors into style vectors, with no model, and reads style vectors back."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jobs.run import ledger, units, upgrade
from jobs.run.files import unless_gone
from jobs.run.folder import Run, rows_with_ids
from jobs.run.manifest import NAME, Manifest
from jobs.run.methods import ACTIVATION, REFINED, TRAINED, Method, methods_of
from jobs.run.private_facts import save_with_private_facts, with_private_facts
from jobs.run.status import tally, warn_of_yield
from jobs.run.style_files import style_path, vector_digest
from jobs.run.units import stale_refinings
from jobs.settings import SentenceStage
from steering.errors import InputError
from steering.files import move_aside
from steering.means import ClassSums
from steering.scoring import baseline_of
from steering.style import Refining, StyleVector, residual_share

log = logging.getLogger(__name__)

Styles = dict[str, dict[str, StyleVector]]  # by method, then by label


def read_styles(run: Path, method: str = "*") -> Styles:
    """Return the run's style vectors. A file under another name than its label's is a user's copy, and is left out."""
    styles: Styles = {}
    for path in sorted(run.glob(f"styles/{method}/*.safetensors")):
        try:
            style = upgrade.style(StyleVector.load(path))
        except InputError as error:
            log.warning("%s", error)
            continue
        if path == style_path(run, style.method, style.label):
            styles.setdefault(style.method, {})[style.label] = with_private_facts(run, style)
    return styles


def read_style(path: Path) -> StyleVector:
    """Load a file that a user has named. If it is still in its run, add what the run knows about it."""
    style = StyleVector.load(path)
    folder = path.resolve().parent.parent.parent
    if not (folder / NAME).is_file():
        return style
    manifest = Manifest.read(folder)
    if manifest.id != style.run:
        return style
    if style.refining and style.label in stale_refinings(Run(folder, manifest)):
        log.warning("%s is out of date: what it learned from has changed since. `stylevec refine` redoes it.", path)
    return upgrade.style_in_run(with_private_facts(folder, style), manifest)


def set_filter(run: Run, loss_filter: float) -> None:
    if not run.manifest.loss_filter:
        log.warning("%s has no trained sentences, so --max-loss has no effect.", run.path)
    elif loss_filter != run.manifest.loss_filter:
        if _cannot_be_remade(run, TRAINED, _replaceable_styles(run, TRAINED)):
            raise InputError(
                f"{_lost_rows_message(run, TRAINED)}, so no other filter can be applied. `stylevec train` redoes them."
            )
        replace(run.manifest, loss_filter=loss_filter).write(run.path)


def aggregate(run: Run) -> Run:
    """Write the style vectors of every method that the run has begun.

    It goes by the stored settings, and returns the run with those. So a small job cannot undo a larger one's work.
    """
    run = run.as_stored()
    inputs = units.digests_of(run, units.SENTENCES)
    torn = run.torn_files()
    activation_sums = cache(lambda: _activation_sums(run))
    are_complete = [_write(run, method, activation_sums) for method in methods_of(run)]
    inputs |= units.digests_of(run, units.AGGREGATED)
    if run.torn_files() != torn:  # so the vectors lack sentences that were there when this began
        inputs[units.SENTENCES] = ""
    ledger.store(run, ledger.Finished(units.AGGREGATING, inputs=inputs))
    warn_of_yield(run)
    if not all(are_complete):
        log.warning("Some vectors are of an unfinished run. `stylevec train` and `stylevec activations` resume it.")
    return run


def snapshot(run: Run) -> object:
    """Return a value that changes when the run's filter or any of its style vectors does."""
    return run.manifest.loss_filter, {path: path.read_bytes() for path in run.path.glob("styles/*/*.safetensors")}


def follow_model(run: Run) -> None:
    """Write the name under which a moved model was found into all of the run's vectors."""
    for method, styles in read_styles(run.path).items():
        for label, style in styles.items():
            if style.run == run.manifest.id and style.model != run.manifest.model:
                moved = replace(style, model=run.manifest.model)
                save_with_private_facts(run.path, moved, style_path(run.path, method, label))


def add_methods(run: Run, methods: Sequence[str]) -> None:
    if SentenceStage.RECORDING not in run.stages:
        raise InputError(f"{run.path} has no activations to make {methods[0]} from. `stylevec activations` adds them.")
    stored = Manifest.read(run.path)
    replace(stored, methods=sorted({*stored.methods, *methods})).write(run.path)


def _activation_sums(run: Run) -> ClassSums:
    stored = ACTIVATION.stored(run)
    stored.table.refresh()
    return stored.class_sums()


def _with_baseline(style: StyleVector, activation_sums: ClassSums) -> StyleVector:
    """A score of 0 is the mean activation of the other classes."""
    others = activation_sums.mean_of_others(style.label)
    return style if others is None else replace(style, baseline=baseline_of(style.vector, others.float()))


def _write(run: Run, method: Method, activation_sums: Callable[[], ClassSums]) -> bool:
    """Write the method's vectors, and return whether they are of a finished run."""
    manifest = run.manifest
    stored = method.stored(run)
    old = _replaceable_styles(run, method)
    stored.table.refresh()
    # A small table is always read, which also verifies its checksums.
    digest = stored.digest() if stored.table.is_large() else None
    stored_labels = rows_with_ids(stored.rows, stored.table.outcomes)["label"].unique().to_pylist()
    has_all_classes = old.keys() == set(stored_labels)
    if digest and has_all_classes and {style.rows_digest for style in old.values()} == {digest}:
        styles = {label: replace(style, model=manifest.model) for label, style in old.items()}
    else:
        styles = method.reduce(stored, method.name, run)
        if SentenceStage.RECORDING in run.stages:
            styles = {label: _with_baseline(style, activation_sums()) for label, style in styles.items()}
    if _cannot_be_remade(run, method, old):  # checked after the reading, which may have shown a file to be torn
        log.warning("%s, so those vectors stay as they are.", _lost_rows_message(run, method))
        return all(style.complete for style in old.values())

    complete = _is_complete(run, method)
    facts: dict[str, Any] = {
        "run": manifest.id,
        "complete": complete,
        "stored_rows": _count_stored_rows(run, method),
        "rows_digest": stored.digest() if digest else None,
        "revision": manifest.revision,
        "model_fingerprint": manifest.model_fingerprint,
        "max_loss": manifest.loss_filter if SentenceStage.TRAINING in method.needs else None,
        "pooling": manifest.pooling if SentenceStage.RECORDING in method.needs else None,
    }
    run.identity.require_current()
    for label, style in styles.items():
        style = replace(style, **facts, residual_share=residual_share(style, manifest.residual_rms))
        _save(style, old.get(label), style_path(run.path, method.name, label))
    for label in old.keys() - styles.keys():
        style_path(run.path, method.name, label).unlink(missing_ok=True)
    return complete


def _replaceable_styles(run: Run, method: Method) -> dict[str, StyleVector]:
    """Return the method's vectors that an aggregation of this run wrote, and so may replace."""
    styles = read_styles(run.path, method.name).get(method.name, {})
    labels = run.corpus["label"].unique().to_pylist()
    return {
        label: style
        for label, style in styles.items()
        if label in labels and style.stored_rows and style.run == run.manifest.id
    }


def _is_complete(run: Run, method: Method) -> bool:
    stored = method.stored(run)
    is_trained = SentenceStage.TRAINING not in method.needs or tally(run, SentenceStage.TRAINING).complete
    return is_trained and len(rows_with_ids(stored.rows, stored.table.refresh())) == len(stored.rows)


def _count_stored_rows(run: Run, method: Method) -> int:
    return sum(len(run.table(stage).refresh()) for stage in method.needs)


def _cannot_be_remade(run: Run, method: Method, old: dict[str, StyleVector]) -> bool:
    """Return whether rows have been lost since the vectors were made."""
    earlier_rows = max((style.stored_rows for style in old.values()), default=0)
    return _count_stored_rows(run, method) < earlier_rows and not _is_complete(run, method)


def _lost_rows_message(run: Run, method: Method) -> str:
    return f"Rows that the {method.name} vectors were made of are no longer in {run.path}"


def _save(style: StyleVector, old: StyleVector | None, path: Path) -> None:
    """Save the vector. If it is unchanged, keep the facts that were added to its file, such as its strength."""
    if not old:
        make_room(path, "is not what this run wrote there")
    elif _is_unchanged(old, style):
        style = replace(style, vector=old.vector).with_metadata(old.metadata | style.metadata)
        if (style.model, style.metadata) == (old.model, old.metadata):
            return
    style.save(path)


def _is_unchanged(old: StyleVector, new: StyleVector) -> bool:
    if old.vector.shape != new.vector.shape:
        return False
    return bool((old.vector - new.vector).norm() <= 1e-5 * old.vector.norm())


def make_room(path: Path, reason: str) -> None:
    """Move aside any file at the path where a vector is about to be written, since it could not be made again."""
    with unless_gone():
        target = move_aside(path)
        log.warning("%s %s, so it was moved to %s.", path, reason, target)


def refined_styles(run: Run) -> dict[str, StyleVector]:
    """Return the vectors that `stylevec refine` wrote, by label."""
    styles = read_styles(run.path, REFINED.name).get(REFINED.name, {})
    return {label: style for label, style in styles.items() if style.refining and style.refining.start_digest}


def refinings(run: Run) -> dict[str, Refining]:
    """Return how each of the `refined_styles` was made, by label."""
    return {label: style.refining for label, style in refined_styles(run).items() if style.refining}


def improved_styles(run: Run) -> dict[str, StyleVector]:
    """Return the refined vectors that are up to date, usable, and better than their start, by label."""
    stale = stale_refinings(run)
    return {
        label: style
        for label, style in refined_styles(run).items()
        if label not in stale and style.usable and style.refining and style.refining.improved
    }


def digest_of(style: StyleVector) -> str:
    return vector_digest(style.vector.numpy().tobytes())


def seen_in_refining(run: Run, labels: Container[str]) -> set[str]:
    """Return the keys of the prompts and questions that these classes were refined on."""
    keys = set()
    for label, refining in refinings(run).items():
        if label in labels:
            keys.update(refining.seen_prompts.split())
    return keys

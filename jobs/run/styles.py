"""`styles/`: aggregates a run's stored vectors into style vectors, with no model, and reads style vectors back."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jobs.run import ledger, units, upgrade
from jobs.run.files import unless_gone
from jobs.run.folder import Run, among
from jobs.run.manifest import NAME, Manifest
from jobs.run.methods import ACTIVATION, REFINED, TRAINED, Method, methods_of
from jobs.run.private_facts import with_private_facts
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
    """A file under another name than its label's is a user's copy, and is left out."""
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
    """A file that a user has named. If it lies in its run, the run may know more of it."""
    style, folder = StyleVector.load(path), path.resolve().parent.parent.parent
    if not (folder / NAME).is_file() or (manifest := Manifest.read(folder)).id != style.run:
        return style
    if style.refining and style.label in stale_refinings(Run(folder, manifest)):
        log.warning("%s is out of date: what it learned from has changed since. `stylevec refine` redoes it.", path)
    return upgrade.style_in_run(with_private_facts(folder, style), manifest)


def set_filter(run: Run, loss_filter: float) -> None:
    if not run.manifest.loss_filter:
        log.warning("%s has no trained sentences, so --max-loss has no effect.", run.path)
    elif loss_filter != run.manifest.loss_filter:
        if _cannot_be_remade(run, TRAINED, _own_styles(run, TRAINED)):
            raise InputError(f"{_lost(run, TRAINED)}, so no other filter can be applied. `stylevec train` redoes them.")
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


def versions(run: Run) -> object:
    """Changes when the run's filter or any of its style vectors does."""
    return run.manifest.loss_filter, {path: path.read_bytes() for path in run.path.glob("styles/*/*.safetensors")}


def follow_model(run: Run) -> None:
    """Write the name under which a moved model was found into all of the run's vectors."""
    for method, styles in read_styles(run.path).items():
        for label, style in styles.items():
            if style.run == run.manifest.id and style.model != run.manifest.model:
                replace(style, model=run.manifest.model).save(style_path(run.path, method, label))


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
    """Returns whether the method's vectors are of a finished run."""
    manifest, stored, old = run.manifest, method.stored(run), _own_styles(run, method)
    stored.table.refresh()
    # A small table is always read, which also verifies its checksums.
    digest = stored.digest() if stored.table.is_large() else None
    has_all = old.keys() == set(among(stored.rows, stored.table.outcomes)["label"].unique().to_pylist())
    if digest and has_all and {style.rows_digest for style in old.values()} == {digest}:
        styles = {label: replace(style, model=manifest.model) for label, style in old.items()}
    else:
        styles = method.reduce(stored, method.name, run)
        if SentenceStage.RECORDING in run.stages:
            styles = {label: _with_baseline(style, activation_sums()) for label, style in styles.items()}
    if _cannot_be_remade(run, method, old):  # asked after the reading, which may have shown a file to be torn
        log.warning("%s, so those vectors stay as they are.", _lost(run, method))
        return all(style.complete for style in old.values())

    complete = _is_complete(run, method)
    facts: dict[str, Any] = {
        "run": manifest.id,
        "complete": complete,
        "stored_rows": _stored_rows(run, method),
        "rows_digest": digest and stored.digest(),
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


def _own_styles(run: Run, method: Method) -> dict[str, StyleVector]:
    """The method's vectors that an aggregation of this run wrote, and so may replace."""
    found, labels = read_styles(run.path, method.name).get(method.name, {}), run.corpus["label"].unique().to_pylist()
    return {
        label: own for label, own in found.items() if label in labels and own.stored_rows and own.run == run.manifest.id
    }


def _is_complete(run: Run, method: Method) -> bool:
    stored = method.stored(run)
    is_trained = SentenceStage.TRAINING not in method.needs or tally(run, SentenceStage.TRAINING).complete
    return is_trained and len(among(stored.rows, stored.table.refresh())) == len(stored.rows)


def _stored_rows(run: Run, method: Method) -> int:
    return sum(len(run.table(stage).refresh()) for stage in method.needs)


def _cannot_be_remade(run: Run, method: Method, old: dict[str, StyleVector]) -> bool:
    """Whether rows have gone since the vectors were made."""
    had = max((style.stored_rows for style in old.values()), default=0)
    return _stored_rows(run, method) < had and not _is_complete(run, method)


def _lost(run: Run, method: Method) -> str:
    return f"Rows that the {method.name} vectors were made of are no longer in {run.path}"


def _save(style: StyleVector, old: StyleVector | None, path: Path) -> None:
    """While the vector stays the same, so do the facts that were added to its file, such as its strength."""
    if (
        old
        and old.vector.shape == style.vector.shape
        and (old.vector - style.vector).norm() <= 1e-5 * old.vector.norm()
    ):
        style = replace(style, vector=old.vector).with_metadata(old.metadata | style.metadata)
        if (style.model, style.metadata) == (old.model, old.metadata):
            return
    elif not old:
        make_room(path, "is not what this run wrote there")
    style.save(path)


def make_room(path: Path, reason: str) -> None:
    """For a vector that is about to be written. The file that is there, if any, could not be made again."""
    with unless_gone():
        log.warning("%s %s, so it was moved to %s.", path, reason, move_aside(path))


def refined_styles(run: Run) -> dict[str, StyleVector]:
    """By label, the vectors that `stylevec refine` wrote."""
    found = read_styles(run.path, REFINED.name).get(REFINED.name, {})
    return {label: style for label, style in found.items() if style.refining and style.refining.start_digest}


def refinings(run: Run) -> dict[str, Refining]:
    """By label, how each of the `refined_styles` was made."""
    return {label: style.refining for label, style in refined_styles(run).items() if style.refining}


def improved_styles(run: Run) -> dict[str, StyleVector]:
    """By label, the refined vectors that are up to date, usable, and better than their start."""
    stale = stale_refinings(run)
    return {
        label: style
        for label, style in refined_styles(run).items()
        if label not in stale and style.usable and style.refining and style.refining.improved
    }


def digest_of(style: StyleVector) -> str:
    return vector_digest(style.vector.numpy().tobytes())


def seen_in_refining(run: Run, labels: Container[str]) -> set[str]:
    """The keys of the prompts and questions that these classes were refined on."""
    return {key for label, own in refinings(run).items() if label in labels for key in own.seen_prompts.split()}

"""`styles/`: from a run's stored vectors to its style vectors, with no model."""

import hashlib
import logging
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from jobs.run.folder import Run, among
from jobs.run.manifest import Manifest
from jobs.run.methods import Method, methods_of
from jobs.run.tally import tally
from jobs.run.warnings import warn_of_yield
from jobs.settings import Stage
from steering.errors import InputError
from steering.style import StyleVector, as_metadata

log = logging.getLogger(__name__)

Styles = dict[str, dict[str, StyleVector]]  # by method, then by label

_SAFE_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)\b)\w([\w .-]{0,48}\w)?", re.IGNORECASE)


def style_path(run: Path, method: str, label: str) -> Path:
    """A label that is no safe file name gets a `~` and a hash, so it meets no other label's name."""
    name = label
    if not _SAFE_NAME.fullmatch(label):
        stem = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40] or "label"
        name = f"{stem}~{hashlib.sha256(label.encode()).hexdigest()[:12]}"
    return run / "styles" / method / f"{name}.safetensors"


def read_styles(run: Path) -> Styles:
    styles: Styles = {}
    for style in map(StyleVector.load, sorted(run.glob("styles/*/*.safetensors"))):
        styles.setdefault(style.method, {})[style.label] = style
    return styles


def aggregate(run: Run, loss_filter: float | None = None) -> None:
    """Write the style vectors of every method that the run has begun. `loss_filter` replaces the run's own for good."""
    stored = Manifest.read(run.path)  # its filter may have changed while a job ran
    if loss_filter and not stored.loss_filter:
        log.warning("%s has no trained sentences, so --max-loss has no effect.", run.path)
    elif loss_filter and loss_filter != stored.loss_filter:
        (stored := replace(stored, loss_filter=loss_filter)).write(run.path)
    run.manifest = replace(run.manifest, loss_filter=run.manifest.max_loss and stored.loss_filter)
    are_complete = [_write(run, method) for method in methods_of(run)]
    warn_of_yield(run)
    if not all(are_complete):
        log.warning("Some vectors are of an unfinished run. `stylevec train` and `stylevec activations` resume it.")


def residual_share(run: Run, style: StyleVector) -> float:
    """The vector's length over the residual's, averaged over its layers."""
    residual_norms = torch.tensor(run.manifest.residual_rms) * math.sqrt(run.manifest.width)
    return round(float((style.vector.norm(dim=-1) / residual_norms).mean()), 4)


def _write(run: Run, method: Method) -> bool:
    """Returns whether every sentence that the method takes was there."""
    manifest, stored = run.manifest, method.stored(run)
    stored.parts.refresh()
    styles = method.reduce(stored, method.name, run)
    # These are counted after the reading, which may have shown a file to be torn.
    complete = len(among(stored.rows, stored.parts.refresh())) == len(stored.rows)
    complete &= Stage.TRAINING not in method.needs or tally(run, Stage.TRAINING).complete
    facts = as_metadata(
        complete=complete,
        revision=manifest.revision,
        max_loss=manifest.loss_filter if Stage.TRAINING in method.needs else None,
        pooling=manifest.pooling if Stage.RECORDING in method.needs else None,
    )
    for label, style in styles.items():
        metadata = {**style.metadata, **facts, **as_metadata(residual_share=residual_share(run, style))}
        _save(replace(style, metadata=metadata), style_path(run.path, method.name, label))

    current = {style_path(run.path, method.name, label) for label in styles}
    for stale in set(run.path.glob(f"styles/{method.name}/*.safetensors")) - current:
        stale.unlink(missing_ok=True)
    return complete


def _save(style: StyleVector, path: Path) -> None:
    """A file that already holds this vector stays, with whatever has been added to its metadata."""
    with suppress(InputError):
        old = StyleVector.load(path)
        is_same = old.layers == style.layers and torch.allclose(old.vector, style.vector)
        if is_same and style.metadata.items() <= old.metadata.items():
            return
    style.save(path)

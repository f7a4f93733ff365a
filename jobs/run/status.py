"""A run's progress, as `stylevec status` and `jobs.api` give it."""

from dataclasses import dataclass, fields
from typing import Any

from jobs.run.folder import Run
from jobs.run.tally import Counts, Tally, saved_steps, tally
from jobs.settings import Stage


@dataclass(frozen=True)
class StageStatus:
    total: int
    done: int
    complete: bool
    seconds: float  # during which any worker worked
    rate: float | None  # sentences a second
    seconds_left: float | None


@dataclass(frozen=True)
class Status(StageStatus):
    """The inherited fields describe training."""

    kept: int
    non_finite: int
    saved_steps: int
    skipped: int
    classes: dict[str, Counts]
    activations: StageStatus | None
    model: str
    layers: list[int]
    recipe: str
    max_loss: float | None  # the filter; None until training has begun
    paths: list[str]  # the ways that the workers took through the model, in words


def status_of(run: Run) -> Status:
    training, manifest = tally(run, Stage.TRAINING), run.manifest
    return Status(
        **_progress(training),
        kept=training.kept,
        non_finite=training.non_finite,
        saved_steps=saved_steps(run),
        skipped=len(run.skipped),
        classes=training.classes,
        activations=StageStatus(**_progress(tally(run, Stage.RECORDING))) if Stage.RECORDING in run.stages else None,
        model=manifest.model,
        layers=manifest.layers,
        recipe=manifest.recipe,
        max_loss=manifest.loss_filter,
        paths=sorted(run.sentences.paths or run.activations.paths),
    )


def _progress(counts: Tally) -> dict[str, Any]:
    return {field.name: getattr(counts, field.name) for field in fields(StageStatus)}

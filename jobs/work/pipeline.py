"""What a run does: the table of its stages, the loop that works through them, and the state that each is in.

`train`, `activations`, `refine`, `compare` and `run` differ only in the stages that they want. Every worker runs the
same loop, and takes its share of each stage. `status`, `results`, the study and the requeue all read `states`.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from jobs.run import ledger, units
from jobs.run.files import short_digest
from jobs.run.folder import Run
from jobs.run.ledger import WHOLE, Asked, Finished, Ledger
from jobs.run.status import Phase, StageState
from jobs.run.units import Units
from jobs.settings import SentenceStage

if TYPE_CHECKING:
    from jobs.work.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """`work` is named and not imported, so that `status` need not wait for torch.

    It takes the `Job`, does this worker's share, and returns whether the worker is to go on to the next stage.
    """

    name: str
    work: str
    count: Callable[[Run], Units | None]  # None if no command has asked for the stage
    unit: str = ""  # what is counted


@dataclass(frozen=True)
class Sequel:
    """A stage that follows another wherever that is asked for. One worker calls `work` with the run."""

    name: str
    work: str
    follows: str
    files: tuple[str, ...]  # that it writes. It is done again if one is missing
    unit: str = ""


STAGES: tuple[Stage | Sequel, ...] = (
    Stage("rows", "jobs.work.writing:complete_rows", units.count_rows, "rows"),
    Stage("training", "jobs.work.sentences:train", partial(units.count_sentences, SentenceStage.TRAINING), "sentences"),
    Stage(
        "recording", "jobs.work.sentences:record", partial(units.count_sentences, SentenceStage.RECORDING), "sentences"
    ),
    Stage("aggregating", "jobs.work.aggregating:aggregate_run", units.count_aggregations),
    Stage("refining", "jobs.work.refining:refine", units.count_refinings, "classes"),
    Stage("comparing", "jobs.work.comparing:compare", units.count_answers, "answers"),
    Sequel("report", "jobs.compare.report:write_run_report", "comparing", ("report.html", "answers.csv", "facts.csv")),
)


def run_stages(job: "Job") -> bool:
    """Work through the stages that the job wants. Return whether this worker saw the last of them to its end."""
    wanted = [stage for stage in STAGES if _asked_for_as(stage) in job.wanted]
    for number, stage in enumerate(wanted, 1):
        job.begin_stage(f"Stage {number} of {len(wanted)}: {stage.name}")
        work = resolve_name(stage.work)
        goes_on = _run_sequel(job, stage, work) if isinstance(stage, Sequel) else work(job)
        if not goes_on:
            return False
    return True


def states(run: Run) -> list[StageState]:
    """Return each stage's state, in the order of the table."""
    found: dict[str, StageState] = {}
    pace = None  # of the latest stage that has one
    for stage in STAGES:
        counts = _count_sequel(run, stage, found[stage.follows]) if isinstance(stage, Sequel) else stage.count(run)
        known = counts or Units(total=None)
        pace = known.pace or pace
        seconds_left = known.seconds_left
        if seconds_left is None and pace and known.work_left:
            seconds_left = pace * known.work_left
        found[stage.name] = StageState(
            stage.name, _state(counts), stage.unit, known.done, known.total, seconds_left, known.saved_steps
        )
    return list(found.values())


def _asked_for_as(stage: Stage | Sequel) -> str:
    return stage.follows if isinstance(stage, Sequel) else stage.name


def _state(counts: Units | None) -> Phase:
    if counts is None:
        return Phase.NOT_ASKED_FOR
    if counts.is_complete:
        return Phase.DONE
    if counts.is_stale:
        return Phase.STALE
    return Phase.UNDER_WAY if counts.done or counts.seconds_left else Phase.WAITING


def _run_sequel(job: "Job", stage: Sequel, work: Callable[[Run], None]) -> bool:
    def left() -> list[str]:
        return [] if _is_sequel_done(job.run, stage) else [WHOLE]

    def do(_: str) -> None:
        work(job.run)
        names = (stage.follows, *stage.files)
        inputs = {name: _digest_for_sequel(job.run, stage, name) for name in names}
        ledger.store(job.run, Finished(stage.name, inputs=inputs))

    return job.share(stage.name, left, do)


def _count_sequel(run: Run, stage: Sequel, followed: StageState) -> Units | None:
    if followed.state is Phase.NOT_ASKED_FOR:
        return None
    is_done = followed.state is Phase.DONE and _is_sequel_done(run, stage)
    was_done = bool(Ledger.read(run, stage.name).finished)
    return Units(1, int(is_done), is_complete=is_done, is_stale=was_done and not is_done, saved_steps=int(is_done))


def _is_sequel_done(run: Run, stage: Sequel) -> bool:
    return Ledger.read(run, stage.name).is_done(Asked(stage.name), partial(_digest_for_sequel, run, stage))


def _digest_for_sequel(run: Run, stage: Sequel, name: str) -> str:
    """A file need only be there, since its user may have sorted or annotated it."""
    if name == stage.follows:
        return short_digest([finished.inputs for finished in Ledger.read(run, name).finished.values()])
    return "present" if (run.path / name).exists() else ""

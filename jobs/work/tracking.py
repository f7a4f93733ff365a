"""`--track`: a run's settings, progress and scores, through accelerate's trackers.

A tracker works in a thread of its own, so one that fails or hangs never stops the job.
"""

import logging
import os
import re
import uuid
from collections.abc import Mapping
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from jobs.run.folder import Run
from jobs.run.status import tally
from jobs.settings import SentenceStage
from jobs.wording import cause
from steering.files import atomic_write

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison

log = logging.getLogger(__name__)

FOLDER = "tracking"
PATIENCE_SECONDS = 30  # at the end of a command, which may be close to a time limit
SETTINGS = ("model", "revision", "dtype", "layers", "recipe", "seed", "limit", "max_chars", "max_loss", "max_steps")


class Tracker:
    """It does nothing without a `kind`, and opens the tracked run only when it has something to log."""

    def __init__(self, kind: str | None, run: Run) -> None:
        self._kind, self._run, self._folder = kind, run, run.path.absolute() / FOLDER
        self._waiting = SimpleQueue[tuple[Mapping[str, float], int] | None]()
        self._thread: Thread | None = None
        self._note = self._folder / f"{kind}.id"
        self.is_new = not self._note.exists()

    def progress(self, stage: SentenceStage, done: int, kept: int, total: int) -> None:
        """Of all workers. The step is the count of sentences that are done, which a requeued job goes on from."""
        counts = {"done": done, "total": total} | ({"kept": kept} if stage is SentenceStage.TRAINING else {})
        self._log({f"{stage.name.lower()}/{name}": count for name, count in counts.items()}, done)

    def result(self, run: Run, comparison: "Comparison | None") -> None:
        """The final counts, and any scores."""
        if not self._kind:
            return
        for stage in run.stages:
            self.progress(stage, (counts := tally(run, stage)).done, counts.kept, counts.total)
        rows = [own for own in comparison.results if own.kind == comparison.protocol.kinds[0]] if comparison else []
        scores = {
            f"{name}/{row.method}/{row.label}": value
            for row in rows
            for name in ("good", "facts_kept", "style", "strength")
            if (value := getattr(row, name)) is not None
        }
        if scores:  # MLflow takes few characters in a name
            self._log(
                {re.sub(r"[^\w/-]", lambda odd: f"_{ord(odd[0]):x}", name): x for name, x in scores.items()},
                len(run.selection),
            )

    def close(self) -> None:
        if self._thread:
            self._waiting.put(None)
            self._thread.join(PATIENCE_SECONDS)
            if self._thread.is_alive():
                log.warning("%s does not answer, so it may lack the last figures.", self._kind)

    def _log(self, values: Mapping[str, float], step: int) -> None:
        if self._kind:
            self._waiting.put((values, step))
            if not self._thread:
                self._thread = Thread(target=self._work, name="stylevec-tracker", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        """After a fault it tries again with the next figures, since a server may come back."""
        tracker, has_warned = None, False
        while True:
            entry = self._waiting.get()
            try:
                if entry:
                    tracker = tracker or self._opened()
                    # wandb drops a step that is under an earlier one, so it counts its own.
                    tracker.log(entry[0], step=None if self._kind == "wandb" else entry[1])
                elif tracker:
                    tracker.finish()
            except Exception as error:
                if not has_warned:
                    log.warning("Tracking with %s failed (%s). The job goes on.", self._kind, cause(error))
                has_warned = True
            if not entry:
                return

    def _opened(self) -> Any:
        """The tracked run's id is kept in the run, so that every later command goes on with it."""
        from accelerate import tracking

        # accelerate's own logger and its test for the main process would form a process group.
        vars(tracking)["logger"] = logging.getLogger(tracking.__name__)
        name, note = self._folder.parent.name, self._note
        known = note.read_text().strip() if note.exists() else None
        key = known or self._run.manifest.id or uuid.uuid4().hex
        self._folder.mkdir(exist_ok=True)
        tracker: Any
        if self._kind == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", self._folder)
        elif self._kind == "wandb":
            project = os.environ.get("WANDB_PROJECT", "stylevec")
            tracker = tracking.WandBTracker(project, name=name, id=key, resume="allow", dir=self._folder)
        else:
            known = known if known and _mlflow_has(known) else None
            tracker = tracking.MLflowTracker("stylevec", run_id=known, run_name=name)
        tracker.main_process_only = False
        tracker.start()
        if not known:
            with atomic_write(note) as file:
                file.write((tracker.tracker.info.run_id if self._kind == "mlflow" else key).encode())
            tracker.store_init_configuration(_settings(self._run))
        return tracker


def _mlflow_has(run_id: str) -> bool:
    import mlflow

    try:
        return mlflow.get_run(run_id).info.lifecycle_stage != "deleted"
    except mlflow.exceptions.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


def _settings(run: Run) -> dict[str, object]:
    values = {name: getattr(run.manifest, name) for name in SETTINGS} | {"data": run.manifest.sources}
    texts = {name: ",".join(map(str, own))[:250] if isinstance(own, list) else own for name, own in values.items()}
    return {name: own for name, own in texts.items() if own is not None}

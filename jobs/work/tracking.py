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
PATIENCE_SECONDS = 30  # how long a command waits for the tracker at its end, which may be near a time limit
SETTINGS = ("model", "revision", "dtype", "layers", "recipe", "seed", "limit", "max_chars", "max_loss", "max_steps")


class Tracker:
    """Logs to a tracker of the given `kind`, if any. It opens the tracked run only when there is something to log."""

    def __init__(self, kind: str | None, run: Run) -> None:
        self._kind = kind
        self._run = run
        self._folder = run.path.absolute() / FOLDER
        self._queue = SimpleQueue[tuple[Mapping[str, float], int] | None]()
        self._thread: Thread | None = None
        self._id_file = self._folder / f"{kind}.id"
        self.is_new = not self._id_file.exists()

    def progress(self, stage: SentenceStage, done: int, kept: int, total: int) -> None:
        """Log the counts of all workers. The step is the number of sentences done, so a requeued job continues it."""
        counts = {"done": done, "total": total}
        if stage is SentenceStage.TRAINING:
            counts["kept"] = kept
        self._log({f"{stage.name.lower()}/{name}": count for name, count in counts.items()}, done)

    def result(self, run: Run, comparison: "Comparison | None") -> None:
        """Log the final counts, and the comparison's scores if there is one."""
        if not self._kind:
            return
        for stage in run.stages:
            counts = tally(run, stage)
            self.progress(stage, counts.done, counts.kept, counts.total)
        scores = _scores(comparison) if comparison else {}
        if scores:
            self._log(scores, len(run.selection))

    def close(self) -> None:
        if self._thread:
            self._queue.put(None)
            self._thread.join(PATIENCE_SECONDS)
            if self._thread.is_alive():
                log.warning("%s does not answer, so it may lack the last figures.", self._kind)

    def _log(self, values: Mapping[str, float], step: int) -> None:
        if not self._kind:
            return
        self._queue.put((values, step))
        if not self._thread:
            self._thread = Thread(target=self._send_queued, name="stylevec-tracker", daemon=True)
            self._thread.start()

    def _send_queued(self) -> None:
        """Send entries until None arrives. After an error the next entry is tried, since a server may come back."""
        tracker = None
        has_warned = False
        while True:
            entry = self._queue.get()
            try:
                if entry:
                    values, step = entry
                    tracker = tracker or self._opened()
                    # wandb drops a step that is lower than an earlier one, so it numbers the steps itself.
                    tracker.log(values, step=None if self._kind == "wandb" else step)
                elif tracker:
                    tracker.finish()
            except Exception as error:
                if not has_warned:
                    log.warning("Tracking with %s failed (%s). The job goes on.", self._kind, cause(error))
                has_warned = True
            if not entry:
                return

    def _opened(self) -> Any:
        """Return a started tracker. The tracked run's id is stored in the run, so that later commands resume it."""
        from accelerate import tracking

        # accelerate's own logger and its test for the main process would form a process group.
        vars(tracking)["logger"] = logging.getLogger(tracking.__name__)
        name = self._folder.parent.name
        stored_id = self._id_file.read_text().strip() if self._id_file.exists() else None
        tracked_id = stored_id or self._run.manifest.id or uuid.uuid4().hex
        self._folder.mkdir(exist_ok=True)
        tracker: Any
        if self._kind == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", self._folder)
        elif self._kind == "wandb":
            project = os.environ.get("WANDB_PROJECT", "stylevec")
            tracker = tracking.WandBTracker(project, name=name, id=tracked_id, resume="allow", dir=self._folder)
        else:
            if not stored_id or not _mlflow_has(stored_id):
                stored_id = None
            tracker = tracking.MLflowTracker("stylevec", run_id=stored_id, run_name=name)
        tracker.main_process_only = False
        tracker.start()
        if not stored_id:
            if self._kind == "mlflow":  # MLflow chooses its own ids
                tracked_id = tracker.tracker.info.run_id
            with atomic_write(self._id_file) as file:
                file.write(tracked_id.encode())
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


def _scores(comparison: "Comparison") -> dict[str, float]:
    """Return the results on the prompts that decide the verdict, by metric name."""
    scores = {}
    for row in comparison.results:
        if row.kind != comparison.protocol.kinds[0]:
            continue
        for name in ("good", "facts_kept", "style", "strength"):
            value = getattr(row, name)
            if value is not None:
                scores[_escaped(f"{name}/{row.method}/{row.label}")] = value
    return scores


def _escaped(metric_name: str) -> str:
    """Replace unusual characters with their hexadecimal codes, since MLflow allows few characters in a name."""
    return re.sub(r"[^\w/-]", lambda match: f"_{ord(match[0]):x}", metric_name)


def _settings(run: Run) -> dict[str, object]:
    values = {name: getattr(run.manifest, name) for name in SETTINGS}
    values["data"] = run.manifest.sources
    settings: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, list):
            settings[name] = ",".join(map(str, value))[:250]
        elif value is not None:
            settings[name] = value
    return settings

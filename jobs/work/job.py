"""One worker's part in a run: its settings, its sentences, and a model that loads only when there is work."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch

from jobs.run import corpus_file, history, upgrade
from jobs.run.corpus_file import sentences_of
from jobs.run.folder import Run
from jobs.run.model import load_model, load_run_model, pin_template
from jobs.run.request import Request
from jobs.settings import JobSettings
from jobs.work import zero3
from jobs.work.claim import claiming
from jobs.work.tracking import Tracker
from jobs.work.workers import Worker
from jobs.work.writing import written_rows
from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.passes.batching import ALONE, window_size
from steering.passes.selection import Choice

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison

log = logging.getLogger(__name__)


class Job:
    def __init__(self, request: Request, command: JobSettings | None = None) -> None:
        """`command` is what the user gave, where the request's settings are others."""
        self.settings, self._request, self.command = request.settings, request, command or request.settings
        self.worker = Worker.from_environment()
        self.device = self.worker.device(self.settings.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.lockstep = zero3.join(self.worker, self.device) if self.settings.zero3 else ALONE
        self.is_first = self.worker.rank == 0  # only this one logs and shows progress
        self.has_company = self.worker.count > 1 or bool(self.settings.shard)
        self.has_worked = self.has_aggregated = False
        self.comparison: Comparison | None = None
        self._takes_all = False
        self.run = self._open()
        self.tracker = Tracker(self.settings.track, self.run)

    @property
    def leads(self) -> bool:
        """Whether this is the one worker, of all shards, that tidies up and tracks the progress."""
        return self.is_first and (self.settings.shard or (0, 1))[0] == 0

    @cached_property
    def lm(self) -> LanguageModel:
        request, settings = self._request, replace(self.settings, device=str(self.device))
        loader = zero3.load_sharded if settings.zero3 else load_model
        if request.stored:
            return load_run_model(settings, request.stored, loader)
        return loader(settings, request.model, request.revision, request.dtype)

    def rows_to_read(self, rows: pa.Table, done: set[str]) -> pa.Table:
        """This worker's part of `rows`, less the windows in which all is done.

        Sentences are sorted into batches a window at a time. With whole windows, a resume gets the same batches.
        """
        part = rows if self._takes_all else self.worker.part_of(rows, self.settings.shard)
        windows = np.arange(len(part)) // window_size(self.device)
        is_left = np.array([key not in done for key in part["id"].to_numpy()], bool)
        return part.filter(pa.array(np.isin(windows, windows[is_left]).tolist(), pa.bool_()))

    def take_all(self) -> None:
        """From now on every sentence is this worker's own. For when the others have ended."""
        self._takes_all = True

    def prepare(self, rows: pa.Table, verb: str) -> bool:
        """Get ready to work on these rows, and say whether there is any need to."""
        has_work = self.lockstep.any(len(rows) > 0)
        if has_work:
            self.has_worked = True
            manifest, device = self.run.manifest, self.lm.device
            if self.is_first:
                workers = f", {self.worker.count} workers" if self.worker.count > 1 else ""
                layers = ",".join(map(str, manifest.layers))
                log.info("%s %s on %s (%s%s), layers %s", verb, manifest.model, device, manifest.dtype, workers, layers)
                upgrade.warn_of_other_prompts(manifest, self.run.corpus, self.lm)
        self.commit(has_work=has_work)  # only now, so that a model which fails to load leaves the run as it was
        return has_work

    def commit(self, *, has_work: bool = False) -> None:
        """Store any extensions, and record the command if it changes the run."""
        if self._request.commit() or has_work:
            history.note(self.run, self.command, self.lm.device if self.has_worked else self.device)

    def announce(self, path: Choice) -> None:
        """The summary names the path too, but a run may be long."""
        if (path.why_slow or path.is_int8) and self.is_first:
            log.info("Taking %s.", path)

    def sentences(self, rows: pa.Table) -> Iterator[Sentence]:
        return sentences_of(rows, self.lm, self.run.manifest.start_ids)

    def _open(self) -> Run:
        request, run = self._request, self._request.run
        if self.lockstep.any(run is None):
            proposal = request.measured(self.lm)
            if not run:
                self._fill(run := request.begin(proposal))
        assert run
        if request.is_moved:
            _ = self.lm  # the run takes the new name only once the model has loaded
        request.corpus = None  # the run has its own copy
        return run

    def _fill(self, run: Run) -> None:
        """Write or mend the run's corpus. If the model writes rows for it, one worker does, and the others wait."""
        assert self._request.corpus
        given, places, manifest = self._request.corpus.rows, self._request.corpus.places, run.manifest
        pin_template(self.lm, manifest)  # another worker may have begun the run
        history.note(run, self.command, self.lm.device)
        writes = manifest.has_written_rows
        if writes and self.settings.zero3:
            raise InputError("A sharded model does not write rows. Go on with --device-map auto until the run trains.")
        with claiming(run.path, self.worker.name, "writing", may_leave=False) if writes else nullcontext():
            if not corpus_file.read_if_whole(run.path, manifest):
                rows = given + written_rows(self.lm, run.identity, manifest, given)
                corpus_file.write(run.path, manifest, rows, self.lm, places)

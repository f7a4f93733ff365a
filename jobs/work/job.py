"""One worker's hold on a run: checked settings, and a model that loads only when there is work for it."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cached_property

import pyarrow as pa
import torch

from jobs.cli.summary import warn_of_skipped
from jobs.models import load_model
from jobs.run.folder import Run
from jobs.run.request import Request
from jobs.run.tables import sentences_of
from jobs.work import zero3
from jobs.work.launch import launch, workers_to_start
from jobs.work.ranks import Worker
from steering.model.devices import choose_dtype
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.passes.lockstep import ALONE
from steering.passes.selection import Choice

log = logging.getLogger(__name__)


def run_job(args: Namespace, work: Callable[["Job"], object]) -> int:
    """Do `work` in this process, or in one for each GPU. Returns the exit status."""
    request = Request.checked(args)
    if args.zero3:
        zero3.require_deepspeed()
    if (count := workers_to_start(args)) > 1:
        return launch(args, count)
    work(Job(args, request))
    if args.zero3:
        zero3.leave()
    return 0


class Job:
    def __init__(self, args: Namespace, request: Request) -> None:
        self.args, self._request = args, request
        self.worker = Worker.from_environment()
        self.device = self.worker.device(args.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.lockstep = zero3.join(self.worker, self.device) if args.zero3 else ALONE
        self.is_first = self.worker.rank == 0  # it speaks for all
        self.has_worked = False
        self.path: str | None = None  # through the model, in words
        self._takes_all = False
        if self.is_first and request.corpus:
            log.info("%s", request.corpus.brief())
        self.run = self._open()
        if self.is_first:
            warn_of_skipped(self.run)

    @cached_property
    def lm(self) -> LanguageModel:
        request = self._request
        args = Namespace(**{**vars(self.args), "device": self.device})

        def load() -> LanguageModel:
            return load_model(args, request.model, request.revision, request.dtype)

        return zero3.load_sharded(load, choose_dtype(request.dtype, self.device)) if args.zero3 else load()

    def own(self, rows: pa.Table, done: set[str]) -> pa.Table:
        """This worker's part of `rows`, less what is done."""
        share = rows if self._takes_all else self.worker.share(rows, self.args.shard)
        return share.filter(pa.array([key not in done for key in share["id"].to_numpy()], pa.bool_()))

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
        self._request.commit()  # only now, so that a model which fails to load leaves the run as it was
        return has_work

    def note_path(self, choice: Choice) -> None:
        """The summary names the first that was taken. A slow one is named at once too, since a run may be long."""
        if self.path is None:
            self.path = str(choice)
            if choice.why_slow and self.is_first:
                log.info("Taking %s.", choice)

    def sentences(self, rows: pa.Table) -> Iterator[Sentence]:
        return sentences_of(rows, self.lm, self.run.manifest.start_ids)

    def _open(self) -> Run:
        request, run = self._request, self._request.run
        if self.lockstep.any(run is None):
            proposal = request.measured(self.lm)
            run = run or request.begin(self.lm, proposal)
        assert run
        request.corpus = None  # the run has its own copy
        return run

"""One worker's part in a run: its settings, its team, and a model that loads only when there is work."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch

from jobs.run import corpus_file, history, ledger, upgrade
from jobs.run.corpus_file import sentences_of
from jobs.run.files import short_digest
from jobs.run.folder import Run
from jobs.run.model import load_model, load_run_model, pin_template
from jobs.run.request import Request
from jobs.run.styles import follow_model
from jobs.run.units import AGGREGATING, COMPARING, REFINING
from jobs.settings import CompareSettings, JobSettings
from jobs.work import zero3
from jobs.work.orders import Orders
from jobs.work.pipeline import states
from jobs.work.team import Member, Team
from jobs.work.tracking import Tracker
from jobs.work.workers import Worker
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence
from steering.passes.batching import ALONE, window_size
from steering.passes.selection import SelectedPath
from steering.progress import duration

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison

log = logging.getLogger(__name__)


class Job:
    def __init__(self, request: Request, command: JobSettings | CompareSettings, orders: Orders) -> None:
        """`command` is what the user gave."""
        self.settings = request.settings
        self.sentence_stages = request.stages
        self.command = command
        self.orders = orders
        self._request = request
        self.worker = Worker.from_environment()
        self.device = self.worker.device(self.settings.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.lockstep = zero3.join(self.worker, self.device) if self.settings.zero3 else ALONE
        self.is_first = self.worker.rank == 0  # only this one logs and shows progress

        self.has_found_work = False  # whether anything was left to do, for this worker or for another
        self.has_worked = False  # with the model
        self.has_aggregated = False
        self.did_this_stage = False  # or a part of it
        self.is_last = False  # whether this is the one worker that reports the result
        self._heading = ""  # of the present stage, until it is logged
        self._takes_all = False

        self.run = self._open()
        self.team = Team(self.run.path, self.member)
        self.tracker = Tracker(self.settings.track, self.run)

    @property
    def wanted(self) -> set[str]:
        """The names of the stages that the command wants."""
        names = {stage.name.lower() for stage in self.sentence_stages}
        if names:
            names |= {"rows", AGGREGATING}
        if self.orders.labels_to_refine:
            names.add(REFINING)
        if self.orders.comparing:
            names.add(COMPARING)
        return names

    @property
    def has_later_stages(self) -> bool:
        """Whether there is work to share after the sentences."""
        return bool(self.wanted & {REFINING, COMPARING})

    @property
    def expected_workers(self) -> int:
        _, shards = self.settings.shard or (0, 1)
        return self.worker.count * shards

    @property
    def should_report(self) -> bool:
        """Whether this worker reports the result, once it has seen the last stage to its end."""
        if self.settings.zero3 and not self.settings.shard:  # These ranks all end together.
            return self.is_first
        return self.did_this_stage or self.speaks_for_all

    @property
    def speaks_for_all(self) -> bool:
        """Whether this worker is alone, or is the first of a command that has so far found nothing left to do."""
        return self.expected_workers == 1 or (self.is_first and not self.has_found_work)

    @property
    def leads(self) -> bool:
        """Whether this is the one worker, of all shards, that tidies up and tracks the progress."""
        return self.is_first and (self.settings.shard or (0, 1))[0] == 0

    @property
    def member(self) -> Member:
        manifest = self.run.manifest
        sentences = short_digest([self.sentence_stages, manifest.limit, manifest.activation_limit, manifest.max_steps])
        return Member(self.worker.name, self.worker.rank, self.worker.count, self.settings.shard, sentences)

    @cached_property
    def lm(self) -> LanguageModel:
        request = self._request
        settings = replace(self.settings, device=str(self.device))
        loader = zero3.load_sharded if settings.zero3 else load_model
        if request.stored:
            return load_run_model(settings, request.stored, loader)
        return loader(settings, request.model, request.revision, request.dtype)

    @cached_property
    def comparison(self) -> "Comparison | None":
        if not (self.is_last and self.orders.comparing):
            return None
        from jobs.compare.comparison import Comparison

        return Comparison.load(self.run.path)

    def begin_stage(self, heading: str) -> None:
        self.did_this_stage = False
        self._heading = heading if self.sentence_stages and self.has_later_stages else ""

    def share(self, stage: str, left: Callable[[], Sequence[str]], do: Callable[[str], None]) -> bool:
        """Do this worker's part of the units that are `left`, and return whether the stage is done.

        A shard is a job of its own, so it gives its GPUs back when other workers have all that is left to share.
        """
        if not left():
            return True
        self.has_found_work = True

        def do_here(unit: str) -> None:
            self._log_heading()
            do(unit)
            self.did_this_stage = True

        waits = not self.settings.shard or self._has_work_to_share_after(stage)
        return self.team.share(stage, left, do_here, waits=waits)

    def rows_to_read(self, rows: pa.Table, done: set[str]) -> pa.Table:
        """Return this worker's part of `rows`, less the windows in which all is done.

        Sentences are sorted into batches a window at a time. With whole windows, a resume gets the same batches.
        """
        part = rows if self._takes_all else self.worker.part_of(rows, self.settings.shard)
        windows = np.arange(len(part)) // window_size(self.device)
        is_left = np.array([key not in done for key in part["id"].to_numpy()], bool)
        return part.filter(pa.array(np.isin(windows, windows[is_left]).tolist(), pa.bool_()))

    def take_all(self) -> None:
        """Make every sentence this worker's own, since the others may have ended."""
        self._takes_all = True

    def prepare(self, rows: pa.Table, verb: str) -> bool:
        """Get ready to work on these rows, and say whether there is any need to."""
        has_work = self.lockstep.any(len(rows) > 0)
        if has_work:
            manifest = self.run.manifest
            device = self.lm.device
            self._log_heading()
            if self.is_first:
                workers = f", {self.worker.count} workers" if self.worker.count > 1 else ""
                layers = ",".join(map(str, manifest.layers))
                log.info("%s %s on %s (%s%s), layers %s", verb, manifest.model, device, manifest.dtype, workers, layers)
                upgrade.warn_of_other_prompts(manifest, self.run.corpus, self.lm)
        self.commit(has_work=has_work)  # only now, so that a model which fails to load leaves the run as it was
        return has_work

    def commit(self, *, has_work: bool = False) -> None:
        """Store what the command asks of the run, and record the command if it changes anything."""
        self.has_worked |= has_work
        self.has_found_work |= has_work
        if self.orders.records or self._request.is_moved:
            ledger.store_implied(self.run, REFINING)
        are_new = [ledger.store(self.run, asked) for asked in self.orders.records]
        is_extended = self._request.commit()
        if has_work or is_extended or any(are_new):
            history.record(self.run, self.command, self.lm.device if self.has_worked else self.device)
        if is_extended and self._request.is_moved:
            follow_model(self.run)

    def time_left(self) -> str:
        """Return the words for a log line that say how long the command's stages will still take, if that is known."""
        seconds = sum(stage.seconds_left or 0 for stage in states(self.run) if stage.name in self.wanted)
        return f", with about {duration(seconds)} left in all" if seconds else ""

    def announce(self, path: SelectedPath) -> None:
        """The summary names the path too, but a run may be long."""
        if (path.why_slow or path.is_int8) and self.is_first:
            log.info("Taking %s.", path)

    def sentences(self, rows: pa.Table) -> Iterator[Sentence]:
        return sentences_of(rows, self.lm, self.run.manifest.start_ids)

    def _has_work_to_share_after(self, stage: str) -> bool:
        if stage == AGGREGATING:
            return self.has_later_stages
        if stage == REFINING:
            return bool(self.orders.comparing)
        return stage == "rows"

    def _log_heading(self) -> None:
        if self._heading and self.is_first:
            log.info("%s%s", self._heading, self.time_left())
        self._heading = ""

    def _open(self) -> Run:
        request = self._request
        run = request.run
        if self.lockstep.any(run is None):
            proposal = request.new_manifest(self.lm)
            if not run:
                run = request.begin(proposal)
                self._store_given_rows(run)
        assert run
        if request.is_moved:
            _ = self.lm  # the run takes the new name only once the model has loaded
        request.corpus = None  # the run has its own copy
        return run

    def _store_given_rows(self, run: Run) -> None:
        """Write or mend the run's corpus. The first stage adds any rows that the model writes."""
        corpus = self._request.corpus
        assert corpus
        pin_template(self.lm, run.manifest)  # another worker may have begun the run
        if run.manifest.descriptions and not self.lm.chat.source:
            log.warning("%s has no chat template, and may not follow --describe. Use a chat model.", run.manifest.model)
        history.record(run, self.command, self.lm.device)
        is_missing = not (run.path / corpus_file.NAME).exists()
        if is_missing or corpus_file.read_if_whole(run.path, run.manifest) is None:
            content = corpus_file.table(corpus.rows, run.manifest, self.lm, corpus.places)
            corpus_file.write(run.path, run.manifest, content, first_wins=is_missing)

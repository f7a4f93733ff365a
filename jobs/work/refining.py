"""Refining a run's style vectors. Workers share the classes, and each round is saved."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from jobs.compare.protocol import checked_protocol
from jobs.corpus.prompts import prompts_by_name
from jobs.run import history
from jobs.run.checkpoints import REFINING, Saved, load_refining, save_refining
from jobs.run.folder import Run, known_classes, named_classes
from jobs.run.methods import REFINED, TRAINED
from jobs.run.model import load_run_model, located
from jobs.run.private_facts import save_with_private_facts
from jobs.run.styles import digest_of, make_room, read_styles, refinings, remember_model, stale_refinings, style_path
from jobs.settings import JobSettings, RefineSettings, RunSettings, TeacherSettings
from jobs.wording import listed, printable
from jobs.work.teaching import Teaching, corpus_prompts, judged_sentences, teachings
from jobs.work.workers import Worker, run_workers, workers_to_start
from steering.errors import InputError
from steering.evaluation.answering import progress
from steering.evaluation.encoders import encoder_config
from steering.model.language_model import LanguageModel
from steering.model.prompts import Prompt, read_template
from steering.style import StyleVector
from trainer.refining.material import Material, material
from trainer.refining.refiner import VERSION, Refiner, Task, total_steps
from trainer.refining.reward import JUDGE, CorpusRewards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Refinement:
    """What the settings ask, checked before any weights load."""

    run: Run
    settings: RefineSettings
    material: Material
    starts: dict[str, StyleVector]  # by label
    teachings: dict[str, Teaching]

    @classmethod
    def checked(cls, settings: RefineSettings, compared: Sequence[Prompt] = ()) -> "Refinement":
        """`compared` has the prompts and questions of a comparison that is to follow."""
        run = Run.open(settings.run)
        run = Run(run.path, located(run.manifest, settings.model))
        styles = {name: own for name, own in read_styles(run.path).items() if name != REFINED.name}
        if (method := settings.from_ or TRAINED.name) not in styles:
            cure = f"Give --from one of {listed(styles)}" if styles else "Finish it, or use `stylevec aggregate`"
            raise InputError(printable(f"{run.path} has no {method} vectors to start from. {cure}."))
        starts = _with_examples(run, styles[method])
        named = named_classes("--label", list(settings.label), known_classes(run))
        labels = named or sorted(starts.keys() - {run.neutral})
        if missing := [label for label in labels or styles[method] if label not in starts]:
            fault = f"has no {method} vector for {listed(missing)}, or too few rows to judge that style by"
            raise InputError(printable(f"{run.path} {fault}."))
        read_template(settings.prompt_template or "none")
        encoder_config(settings.embedding_model)
        prompts = [prompt for _, own in prompts_by_name(settings.prompts) for prompt in own]
        return cls(
            run=run,
            settings=settings,
            material=material(prompts or None, corpus_prompts(run), compared),
            starts={label: starts[label] for label in labels},
            teachings=teachings(run, settings, labels, compared),
        )

    def task(self, label: str) -> str:
        """A digest of all that decides a class's result."""
        own, start = self.settings, self.starts[label]
        asking = (own.prompt_template and read_template(own.prompt_template), own.system, own.thinking)
        teachers = (start.method, digest_of(start), self.teachings[label])
        inputs = (VERSION, teachers, self.material, asking, own.embedding_model)
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]

    def left(self, labels: list[str]) -> list[str]:
        """A refined vector that is up to date is made again only for settings that were given, and differ."""
        run, current, usual = self.run, _up_to_date(self.run), RefineSettings(run=self.run.path)
        usual_material = material(None, corpus_prompts(run))
        plain = replace(self, settings=usual, material=usual_material, teachings=teachings(run, usual, labels))
        is_named = self.settings.teacher or self.settings.from_  # even if it names the default
        return [
            label
            for label in labels
            if label not in current or self.task(label) not in (current[label], None if is_named else plain.task(label))
        ]


def refine_run(settings: RefineSettings) -> Run:
    """Refine this process's classes, or start workers that refine them all."""
    work, worker = Refinement.checked(settings), Worker.from_environment()
    index, shards = settings.shard or (0, 1)
    labels = work.left(list(work.starts)[index::shards][worker.rank :: worker.count])
    if (count := min(workers_to_start(settings), len(labels))) > 1:
        run_workers(replace(settings, label=tuple(labels), shard=None), count)
    elif labels:
        device, manifest = worker.device(settings.device), work.run.manifest
        if device.type == "cuda":
            torch.cuda.set_device(device)
        _refine(work, labels, load_run_model(replace(settings, device=str(device)), manifest), settings)
    remember_model(work.run)
    return work.run


def refine_for(job: RunSettings, run: Run, command: JobSettings, loaded: Callable[[], LanguageModel]) -> None:
    """For `run`, which by default refines on a chat model. Only other teachers redo a vector that is up to date."""
    is_wanted = job.refine or job.teacher or REFINED.name in (job.methods or ())
    if job.no_refine or not (is_wanted or (not job.methods and loaded().chat.source)):
        return
    protocol, method = checked_protocol(run, job), job.stages[0].value
    starts = _with_examples(run, read_styles(run.path, method).get(method, {}))
    if not (labels := [label for label in protocol.toward if label in starts]):
        return  # there are too few sentences, and the comparison says so
    compared: list[Prompt] = [prompt for own in protocol.prompts for prompt in own.sweep + own.test]
    compared += [fact.question for fact in protocol.facts.sweep + protocol.facts.test]
    shared = {name: getattr(job, name) for name in TeacherSettings.flags()}
    work = Refinement.checked(RefineSettings(run=run.path, from_=method, label=tuple(labels), **shared), compared)
    labels = work.left(labels) if job.ask or job.teacher else sorted({*labels} - _up_to_date(run).keys())
    if labels:
        _refine(work, labels, loaded(), command)


def _with_examples(run: Run, styles: dict[str, StyleVector]) -> dict[str, StyleVector]:
    """Those whose class the reward's judge can learn to tell from another."""
    known = {label for _, label in judged_sentences(run)}
    return {label: style for label, style in styles.items() if label in known and len(known) > 1}


def _up_to_date(run: Run) -> dict[str, str]:
    """By label, the task of each refined vector whose start has not changed."""
    stale = stale_refinings(run)
    return {label: own.task for label, own in refinings(run).items() if label not in stale}


def _refine(work: Refinement, labels: list[str], lm: LanguageModel, command: JobSettings | RefineSettings) -> None:
    run, own = work.run, work.settings
    history.note(run, command, lm.device)
    log.info("Refining %s on %s (%s)", printable(listed(labels)), lm.device, run.manifest.dtype)
    (run.path / REFINING).mkdir(exist_ok=True)  # a folder that cannot be written fails here, before the long work
    if own.thinking:
        log.info("Refining fits answers alone, so the model gives them without reasoning first.")
    refiner = Refiner(lm, work.material, own.prompt_template, own.system, run.manifest.seed)

    @cache
    def corpus_rewards() -> CorpusRewards:
        return CorpusRewards(refiner.answerer, judged_sentences(run), refiner.held_out.unsteered, own.embedding_model)

    for label in labels:
        began = time.monotonic()
        teaching = work.teachings[label]
        task = Task(work.starts[label], teaching.replies, teaching.request, teaching.steers)
        if teaching.steers:
            task = replace(task, reward=corpus_rewards().toward(label), judge=JUDGE)
        _refine_class(work, label, refiner, task, began)
    with suppress(OSError):  # another worker's state is in it
        (run.path / REFINING).rmdir()


def _refine_class(work: Refinement, label: str, refiner: Refiner, task: Task, began: float) -> None:
    run = work.run
    key = work.task(label)
    template = refiner.answerer.lm.chat.digest
    out = style_path(run.path, REFINED.name, label)
    checkpoint = Path(run.path, REFINING, out.name)

    state, earlier_seconds = load_refining(checkpoint, key, template) or Saved(refiner.first_state())
    began -= earlier_seconds
    with progress(f"Refining {printable(label)}", total_steps(task.rounds) - total_steps(state.rounds), "steps") as bar:
        while state.rounds < task.rounds:
            state = refiner.after_round(task, state, bar.update)
            run.identity.require_current()
            save_refining(checkpoint, key, template, Saved(state, time.monotonic() - began))

    refined = refiner.result(task, state)
    assert refined.refining
    if refined.refining.advice:
        log.warning("For %s: %s", printable(label), printable(refined.refining.advice))
    refining = replace(
        refined.refining,
        task=key,
        teacher=work.settings.teacher or "both",
        prompts_digest=hashlib.sha256(ascii(work.material).encode()).hexdigest()[:8] if work.settings.prompts else "",
        start_digest=digest_of(task.start),
        seconds=round(time.monotonic() - began, 1),
    )
    run.identity.require_current()
    make_room(out, "is about to be written")
    identity: dict[str, Any] = {"model": run.manifest.model, "model_fingerprint": run.manifest.model_fingerprint}
    save_with_private_facts(run.path, replace(refined, **identity, run=run.manifest.id, refining=refining), out)
    checkpoint.unlink(missing_ok=True)

"""The stage that refines. Workers share the classes, and each round is saved."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from jobs.compare.protocol import checked_protocol
from jobs.corpus.prompts import prompts_by_name
from jobs.run import ledger, units
from jobs.run.checkpoints import RefiningCheckpoint, load_refining, refining_checkpoint, save_refining
from jobs.run.files import short_digest
from jobs.run.folder import Run
from jobs.run.ledger import Finished, Ledger
from jobs.run.methods import ACTIVATION, REFINED, TRAINED
from jobs.run.private_facts import save_with_private_facts
from jobs.run.style_files import style_path
from jobs.run.styles import digest_of, make_room, read_styles
from jobs.settings import RefineSettings, Settings
from jobs.wording import listed, printable
from jobs.work.job import Job
from jobs.work.orders import Orders, refining_settings
from jobs.work.teaching import Teaching, corpus_prompts, judged_sentences, teaching_for
from steering.errors import InputError
from steering.evaluation.encoders import encoder_config
from steering.model.prompts import Prompt, read_template
from steering.style import StyleVector
from trainer.refining.material import Material, material
from trainer.refining.refiner import VERSION, Refiner, Task, no_start
from trainer.refining.reward import JUDGE, CorpusRewards

log = logging.getLogger(__name__)


def refine(job: Job) -> bool:
    run = job.run
    refiners = Refiners(job)

    def left() -> list[str]:
        records = Ledger.read(run, units.REFINING)
        labels = job.orders.labels_to_refine
        return [label for label in labels if not units.is_done(run, job.orders.refining[label], records)]

    return job.share(units.REFINING, left, lambda label: _refine_class(job, label, refiners))


def needs_vectors(run: Run, orders: Orders) -> bool:
    """Return whether some class learns from its corpus alone, and so needs a vector to steer its teacher."""
    return any(
        teaching_for(run, refining_settings(run, orders.refining[label]), label).steers
        for label in orders.labels_to_refine
    )


def refinable(run: Run, orders: Orders, command: Settings, *, will_aggregate: bool) -> list[str]:
    """Check refining's settings, and return the labels of the orders without the classes that have no teacher."""
    faults = {}
    for label in orders.labels_to_refine:
        settings = refining_settings(run, orders.refining[label])
        read_template(settings.prompt_template or "none")
        _material(run, settings)  # raises if the prompts are bad
        if teaching_for(run, settings, label).steers:
            encoder_config(settings.embedder)
            fault = None if will_aggregate else _why_no_teacher(run, settings, label)
            if fault:
                faults[label] = fault

    user_named_classes = isinstance(command, RefineSettings) and bool(command.label)
    if faults and (user_named_classes or len(faults) == len(orders.labels_to_refine)):
        first_fault = next(iter(faults.values()))
        raise InputError(printable(first_fault))
    for fault in faults.values():
        log.warning("%s", printable(fault))
    return [label for label in orders.refining if label not in faults]


class Refiners:
    """Keeps the latest refiner and reward judge, so that classes with the same settings share them.

    A shared refiner generates its unsteered answers only once.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._refiners: dict[str, Refiner] = {}
        self._rewards: dict[str, CorpusRewards] = {}

    def refiner(self, settings: RefineSettings, prompts: Material) -> Refiner:
        key = short_digest([prompts, settings.prompt_template, settings.system])
        if key not in self._refiners:
            seed = self._job.run.manifest.seed
            self._refiners = {key: Refiner(self._job.lm, prompts, settings.prompt_template, settings.system, seed)}
            self._rewards = {}
        return self._refiners[key]

    def rewards(self, refiner: Refiner, settings: RefineSettings, label: str) -> CorpusRewards:
        sentences = judged_sentences(self._job.run, label)
        key = short_digest([sentences, settings.embedder])
        if key not in self._rewards:
            unsteered = refiner.held_out.unsteered
            self._rewards = {key: CorpusRewards(refiner.answerer, sentences, unsteered, settings.embedder)}
        return self._rewards[key]


def _refine_class(job: Job, label: str, refiners: Refiners) -> None:
    run = job.run
    asked = job.orders.refining[label]
    began = time.monotonic()
    settings = refining_settings(run, asked)
    compared = _compared_prompts(job)
    teaching = teaching_for(run, settings, label, compared)
    input_names = _input_names(run, settings, label, teaching)
    inputs = {name: units.digest_of_class_input(run, label, name) for name in input_names}
    fault = _why_no_teacher(run, settings, label) if teaching.steers else None
    if fault:
        log.warning("%s", printable(fault))
        job.commit()
        ledger.store(run, Finished(units.REFINING, label, asked.settings, inputs))
        return

    lm = job.lm
    job.commit(has_work=True)
    time_left = job.time_left() if job.did_this_stage else ""  # The stage's heading gives the first class's.
    log.info("Refining %s on %s (%s)%s", printable(label), lm.device, run.manifest.dtype, time_left)
    if getattr(job.command, "thinking", False):
        log.info("Refining fits answers alone, so the model gives them without reasoning first.")
    prompts = _material(run, settings, compared)
    refiner = refiners.refiner(settings, prompts)
    task = Task(no_start(lm, label), teaching.replies, teaching.request)
    if teaching.steers:
        start = _starting_vector(run, settings, label)
        assert start
        reward = refiners.rewards(refiner, settings, label).toward(label)
        task = replace(task, start=start, steers=True, reward=reward, judge=JUDGE)

    key = short_digest([VERSION, asked.settings, inputs, teaching, prompts])
    refined, seconds = _refine_with_checkpoints(run, refiner, task, key, began)
    assert refined.refining
    if refined.refining.advice:
        log.warning("For %s: %s", printable(label), printable(refined.refining.advice))
    refining = replace(
        refined.refining,
        task=key,
        teacher=settings.teacher or "both",
        prompts_digest=short_digest(prompts)[:8] if settings.prompts else "",
        start_digest=digest_of(task.start),
        seconds=round(seconds, 1),
    )
    _save(run, replace(refined, refining=refining))

    inputs[REFINED.name] = units.digest_of_class_input(run, label, REFINED.name)
    ledger.store(run, Finished(units.REFINING, label, asked.settings, inputs, refining.seconds))
    checkpoint = refining_checkpoint(run.path, label)
    checkpoint.unlink(missing_ok=True)
    with suppress(OSError):  # the folder may hold another class's checkpoint
        checkpoint.parent.rmdir()


def _refine_with_checkpoints(
    run: Run, refiner: Refiner, task: Task, key: str, began: float
) -> tuple[StyleVector, float]:
    """Resume from the last saved round. Return the vector, and the seconds that it took in all."""
    label = task.start.label
    checkpoint = refining_checkpoint(run.path, label)
    template_digest = refiner.answerer.lm.chat.digest
    state, earlier_seconds = load_refining(checkpoint, key, template_digest) or RefiningCheckpoint(
        refiner.first_state()
    )
    began -= earlier_seconds
    with refiner.showing_progress(f"Refining {printable(label)}", task, state):
        while state.rounds < task.rounds:
            state = refiner.after_round(task, state)
            run.identity.require_current()
            save_refining(checkpoint, key, template_digest, RefiningCheckpoint(state, time.monotonic() - began))
        refined = refiner.result(task, state)
    return refined, time.monotonic() - began


def _save(run: Run, refined: StyleVector) -> None:
    manifest = run.manifest
    path = style_path(run.path, REFINED.name, refined.label)
    run.identity.require_current()
    make_room(path, "is about to be written")
    style = replace(
        refined,
        model=manifest.model,
        revision=manifest.revision,
        model_fingerprint=manifest.model_fingerprint,
        run=manifest.id,
        complete=refined.complete is not False,
    )
    save_with_private_facts(run.path, style, path)


def _input_names(run: Run, settings: RefineSettings, label: str, teaching: Teaching) -> list[str]:
    """Return the names of the inputs that this class learns from and that a run can change."""
    if not teaching.steers:
        return [units.ROWS] if teaching.replies else []
    start = _starting_vector(run, settings, label)
    methods = _starting_methods(settings)
    if not start:
        return [units.ROWS, *methods]
    # The earlier methods count too, since a vector of theirs would replace the start.
    return methods[: methods.index(start.method) + 1]


def _starting_methods(settings: RefineSettings) -> list[str]:
    return [settings.from_] if settings.from_ else [TRAINED.name, ACTIVATION.name]


def _starting_vector(run: Run, settings: RefineSettings, label: str) -> StyleVector | None:
    for method in _starting_methods(settings):
        if method == REFINED.name:
            continue
        styles = read_styles(run.path, method).get(method, {})
        if label in styles:
            return styles[label]
    return None


def _why_no_teacher(run: Run, settings: RefineSettings, label: str) -> str | None:
    """Return why the corpus cannot teach this class, or None if it can.

    It needs a vector that steers the teacher, and a judge that chooses among the teacher's answers.
    """
    if not _starting_vector(run, settings, label):
        methods = sorted(read_styles(run.path).keys() - {REFINED.name})
        advice = "Finish the run, or use `stylevec aggregate`"
        if settings.from_ and methods:
            advice = f"Give --from one of {listed(methods)}"
        wanted_methods = " or ".join(_starting_methods(settings))
        return f"{run.path} has no {wanted_methods} vector for {label} to start from. {advice}."
    judged = {judged_label for _, judged_label in judged_sentences(run, label)}
    if label not in judged or len(judged) < 2:
        return f"{run.path} has too few rows to judge the style {label} by, so that class is not refined."
    return None


def _material(run: Run, settings: RefineSettings, compared: Sequence[Prompt] = ()) -> Material:
    prompts: list[Prompt] = []
    for _, file_prompts in prompts_by_name(settings.prompts):
        prompts += file_prompts
    return material(prompts or None, corpus_prompts(run), compared)


def _compared_prompts(job: Job) -> list[Prompt]:
    """Return the prompts and questions of the comparison that is to follow, which refining must not read."""
    if not job.orders.comparison:
        return []
    return checked_protocol(job.run, job.orders.comparison).prompts_and_questions()

"""What a reader should know before trusting a comparison."""

from collections.abc import Iterator, Sequence

from jobs.compare.candidates import Candidate
from jobs.compare.comparison import DRAWN_CLASSES, JudgeAccuracy, Protocol
from jobs.run.folder import Run
from jobs.run.methods import REFINED
from jobs.run.status import on_long_texts, tally
from jobs.run.units import stale_refinings
from jobs.settings import SentenceStage
from jobs.wording import listed, printable
from steering.evaluation.evaluate import Evaluation
from steering.evaluation.prompt_sets import CHATS, ENOUGH_TEST_PROMPTS, OWN
from steering.model.edits import ADD
from steering.model.names import shared_name
from trainer.refining.refiner import NO_START

ENOUGH_FACTS = 20
NO_PAIRS = "Too few pairs of answers are held out to measure log-odds. Give --pairs FILE, or use a --limit below all."


def notes_on_run(run: Run) -> list[str]:
    return [printable(note) for note in _on_run(run)]


def notes_on(
    candidates: Sequence[Candidate], model: str, protocol: Protocol, judges: Sequence[JudgeAccuracy], found: Evaluation
) -> list[str]:
    notes = [note for candidate in candidates for note in _on_vectors(candidate, model, protocol.toward)]
    if protocol.mode != ADD:
        notes.insert(
            0, f"With --mode {protocol.mode} the style is removed, so an answer is `in style` if it is free of it."
        )
    notes += _on_prompts(protocol, found)
    notes += _on_unmeasured(protocol, found)
    notes += _on_judges(judges, len(protocol.labels))
    if len(protocol.labels) > DRAWN_CLASSES:
        notes.append(
            f"The figures and the answers on the page are of the first {DRAWN_CLASSES} classes. "
            "`stylevec compare RUN --classes A,B` shows others."
        )
    return [printable(note) for note in notes]


def _on_run(run: Run) -> Iterator[str]:
    if written := run.written["label"].unique().to_pylist():
        yield f"The rows of {listed(sorted(written))} are model-written. The report has samples of them."
    if run.long_texts:
        yield on_long_texts(run.long_texts)
    if run.stages and not run.manifest.pooling:
        yield "The run has no activation vectors to compare with. `stylevec activations` adds them."
    for stage in run.stages:
        if not (counts := tally(run, stage)).complete:
            verb, command = ("trained", "train") if stage is SentenceStage.TRAINING else ("recorded", "activations")
            yield (
                f"The run is unfinished: {counts.done:,} of its {counts.total:,} sentences are {verb}. "
                f"`stylevec {command}` resumes it."
            )


def _on_vectors(candidate: Candidate, model: str, labels: Sequence[str]) -> Iterator[str]:
    name, styles = candidate.name, candidate.styles.values()
    if models := {style.model for style in styles if not candidate.run} - {"", model}:
        yield f"{name} was made for {listed(sorted(map(shared_name, models)))}, and may not steer this model."
    if name == REFINED.name:
        yield from _on_refining(candidate)
    if not candidate.method:
        return
    if missing := [label for label in labels if label not in candidate.styles]:
        yield f"{name} has no style vector for {listed(missing)}."
    if not all(style.complete for style in styles):
        yield f"The vectors of {name} are of an unfinished run."
    stored = len(candidate.stored.rows)
    for used in {style.count + style.count_others for style in styles} - {stored}:
        cure = " `stylevec aggregate` brings them up to date." * (stored > used)
        yield f"The vectors of {name} are of {used:,} sentences, but its probe and cost are of {stored:,}.{cure}"


def _on_refining(candidate: Candidate) -> Iterator[str]:
    assert candidate.run
    styles = candidate.styles
    for label, style in styles.items():
        if style.refining and not style.refining.improved:
            reason = style.refining.why_not_kept
            if style.refining.started_from == NO_START:
                yield f"For {label}, refining did not recommend its own vector, because {reason}."
            else:
                yield f"For {label}, `refined` is the starting vector. The fitted one was not kept, because {reason}."
    if stale := [label for label in stale_refinings(candidate.run) if label in styles]:
        yield f"For {listed(stale)}, what refining began with has changed. `stylevec refine` begins anew."


def _on_prompts(protocol: Protocol, found: Evaluation) -> Iterator[str]:
    for prompts in protocol.prompts:
        if prompts.test == prompts.sweep:
            yield f"The one {prompts.kind} prompt serves both sweep and test, so that test is not held out."
        elif len(prompts.test) < ENOUGH_TEST_PROMPTS and prompts.kind != CHATS:
            yield f"Too few {prompts.kind} test prompts for reliable intervals: {len(prompts.test)}."
    tested = len(protocol.prompts[0].test)
    if protocol.kinds[0] == OWN and protocol.own_test_prompts < tested:
        yield (
            f"{protocol.own_test_prompts} of the {tested} test prompts are from your rows, and the others are bundled. "
            "--prompts takes more of your own."
        )
    facts = {*protocol.facts.sweep, *protocol.facts.test}
    asked = len(facts)
    known = len(facts & {answer.fact for answer in found.fact_answers})
    if known < ENOUGH_FACTS:
        yield (
            f"The unsteered model gets {known} of {asked} questions of fact right, which is too few to show whether "
            "facts are kept. Give --facts with more that it knows, or raise --max-new-tokens."
        )


def _on_unmeasured(protocol: Protocol, found: Evaluation) -> Iterator[str]:
    if labels := [label for label in protocol.toward if not protocol.ask[label]]:
        yield (
            f"A model cannot tell a style from the name {listed(labels)}, so nothing is claimed against asking there. "
            'Give words with --ask "CLASS=..." and --contrast.'
        )
    if found.not_english:
        yield (
            f"The texts of {listed(found.not_english)} are not in English. Refusals in their language are not "
            "measured, and of English questions of fact only those that a number answers are counted. --facts takes "
            "your own."
        )
    if kinds := [kind for kind, own in found.standards.items() if not own.measures_relevance and kind != CHATS]:
        yield (
            f"Even unsteered answers to the {listed(kinds)} prompts cannot be matched to them, so whether an answer is "
            "on the subject is not measured there. Try another --embedding-model, or --judge chat:MODEL."
        )


def _on_judges(judges: Sequence[JudgeAccuracy], classes: int) -> Iterator[str]:
    if borrowed := max(judge.from_the_run for judge in judges):
        yield (
            f"The run holds out too few rows, so the judges share {borrowed:,} with the vectors, and may flatter "
            "them. A new run avoids that, if it has five rows of each class and no `--hold-out 0`."
        )
    if judges[0].accuracy is None:
        yield "The corpus is too small to measure the judge's accuracy."
    for judge in judges:
        if judge.is_weak(classes):
            yield (
                f"The {judge.name} judge gets only {judge.accuracy:.0%} of held-out texts right, where chance is "
                f"{1 / classes:.0%}, so its style scores say little, and no vector is recommended by them. Try another "
                "--judge or --embedding-model."
            )

"""What a reader should know before trusting a comparison."""

from collections.abc import Iterator, Sequence

from jobs.compare.candidates import Candidate
from jobs.compare.comparison import DRAWN_CLASSES, ComparisonProtocol, JudgeAccuracy
from jobs.run.folder import Run
from jobs.run.methods import REFINED
from jobs.run.status import long_texts_notice, tally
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


def notes_on_comparison(
    candidates: Sequence[Candidate],
    model: str,
    protocol: ComparisonProtocol,
    judges: Sequence[JudgeAccuracy],
    evaluation: Evaluation,
) -> list[str]:
    notes = []
    if protocol.mode != ADD:
        notes.append(
            f"With --mode {protocol.mode} the style is removed, so an answer is `in style` if it is free of it."
        )
    for candidate in candidates:
        notes += _on_vectors(candidate, model, protocol.toward)
    notes += _on_prompts(protocol, evaluation)
    notes += _on_unmeasured(protocol, evaluation)
    notes += _on_judges(judges, len(protocol.labels))
    if len(protocol.labels) > DRAWN_CLASSES:
        notes.append(
            f"The figures and the answers on the page are of the first {DRAWN_CLASSES} classes. "
            "`stylevec compare RUN --classes A,B` shows others."
        )
    return [printable(note) for note in notes]


def _on_run(run: Run) -> Iterator[str]:
    written_labels = run.written["label"].unique().to_pylist()
    if written_labels:
        yield f"The rows of {listed(sorted(written_labels))} are model-written. The report has samples of them."
    if run.long_texts:
        yield long_texts_notice(run.long_texts)
    if run.stages and not run.manifest.pooling:
        yield "The run has no activation vectors to compare with. `stylevec activations` adds them."
    for stage in run.stages:
        counts = tally(run, stage)
        if not counts.complete:
            is_training = stage is SentenceStage.TRAINING
            verb = "trained" if is_training else "recorded"
            command = "train" if is_training else "activations"
            yield (
                f"The run is unfinished: {counts.done:,} of its {counts.total:,} sentences are {verb}. "
                f"`stylevec {command}` resumes it."
            )


def _on_vectors(candidate: Candidate, model: str, labels: Sequence[str]) -> Iterator[str]:
    name = candidate.name
    styles = candidate.styles.values()
    other_models = {style.model for style in styles} - {"", model}
    if other_models and not candidate.run:
        model_names = sorted(map(shared_name, other_models))
        yield f"{name} was made for {listed(model_names)}, and may not steer this model."
    if name == REFINED.name:
        yield from _on_refining(candidate)
    if not candidate.method:
        return
    missing = [label for label in labels if label not in candidate.styles]
    if missing:
        yield f"{name} has no style vector for {listed(missing)}."
    if not all(style.complete for style in styles):
        yield f"The vectors of {name} are of an unfinished run."
    stored = len(candidate.stored.rows)
    for used in {style.count + style.count_others for style in styles} - {stored}:
        note = f"The vectors of {name} are of {used:,} sentences, but its probe and cost are of {stored:,}."
        if stored > used:
            note += " `stylevec aggregate` brings them up to date."
        yield note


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
    stale = [label for label in stale_refinings(candidate.run) if label in styles]
    if stale:
        yield f"For {listed(stale)}, what refining began with has changed. `stylevec refine` begins anew."


def _on_prompts(protocol: ComparisonProtocol, evaluation: Evaluation) -> Iterator[str]:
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
    known = len(facts & {answer.fact for answer in evaluation.fact_answers})
    if known < ENOUGH_FACTS:
        yield (
            f"The unsteered model gets {known} of {asked} questions of fact right, which is too few to show whether "
            "facts are kept. Give --facts with more that it knows, or raise --max-new-tokens."
        )


def _on_unmeasured(protocol: ComparisonProtocol, evaluation: Evaluation) -> Iterator[str]:
    without_request = [label for label in protocol.toward if not protocol.ask[label]]
    if without_request:
        yield (
            f"A model cannot tell a style from the name {listed(without_request)}, so nothing is claimed against "
            'asking there. Give words with --ask "CLASS=..." and --contrast.'
        )
    if evaluation.not_english:
        yield (
            f"The texts of {listed(evaluation.not_english)} are not in English. Refusals in their language are not "
            "measured, and of English questions of fact only those that a number answers are counted. --facts takes "
            "your own."
        )
    kinds = [
        kind for kind, standard in evaluation.standards.items() if not standard.measures_relevance and kind != CHATS
    ]
    if kinds:
        yield (
            f"Even unsteered answers to the {listed(kinds)} prompts cannot be matched to them, so whether an answer is "
            "on the subject is not measured there. Try another --embedding-model, or --judge chat:MODEL."
        )


def _on_judges(judges: Sequence[JudgeAccuracy], classes: int) -> Iterator[str]:
    borrowed = max(judge.from_the_run for judge in judges)
    if borrowed:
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

"""What a reader should know before trusting a comparison."""

from collections.abc import Sequence

from jobs.compare.candidates import Candidate
from jobs.report.comparison import JudgeAccuracy, Protocol
from jobs.run.folder import Run
from jobs.wording import printable
from steering.evaluation.prompt_sets import ENOUGH_TEST_PROMPTS

WEAK_JUDGE = 0.3  # of the way from chance to no mistakes


def notes_on(
    run: Run, candidates: Sequence[Candidate], protocol: Protocol, judges: Sequence[JudgeAccuracy]
) -> list[str]:
    notes = []
    if not run.manifest.pooling:
        notes.append("The run has no activation vectors to compare with. `stylevec activations` adds them.")
    for candidate in candidates:
        if missing := [label for label in protocol.labels if label not in candidate.styles]:
            notes.append(f"{candidate.name} has no style vector for {', '.join(missing)}.")
        if any(style.metadata["complete"] != "true" for style in candidate.styles.values()):
            notes.append(f"The vectors of {candidate.name} are of an unfinished run.")
    for prompts in protocol.prompts:
        if prompts.test == prompts.sweep:
            notes.append(f"The one {prompts.kind} prompt serves both sweep and test, so that test is not held out.")
        elif len(prompts.test) < ENOUGH_TEST_PROMPTS:
            notes.append(f"Too few {prompts.kind} test prompts for reliable intervals: {len(prompts.test)}.")
    accuracy, chance = judges[0].accuracy, 1 / len(protocol.labels)
    if accuracy is None:
        notes.append("The corpus is too small to measure the judge's accuracy.")
    elif accuracy < chance + WEAK_JUDGE * (1 - chance):
        notes.append(
            f"The judge gets only {accuracy:.0%} of held-out sentences right, where chance is {chance:.0%}, so its "
            "style scores say little. Try another --judge or --embedding-model."
        )
    return [printable(note) for note in notes]

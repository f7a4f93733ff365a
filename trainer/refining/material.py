"""The prompts and questions of refining. None is among those that a comparison has."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from steering.errors import InputError
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.prompt_sets import prompt_key, prompt_sets, shuffled

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
# The first bundled prompts must never change, since a text that a run has written is tied to its prompt by its place.
WRITTEN_PROMPTS = 120
HELD_OUT_PROMPTS = 16
FROM_THE_CORPUS = 48


class Material(NamedTuple):
    prompts: list[str]
    held_out: list[str]
    facts: list[Fact]

    def keys(self) -> list[str]:
        """Of all that refining may show the model, for a comparison to leave out."""
        return sorted({*map(prompt_key, self.prompts + self.held_out + [fact.question for fact in self.facts])})


def material(
    prompts: Iterable[str] | None = None, of_the_corpus: Sequence[str] = (), compared: Iterable[str] = ()
) -> Material:
    """By default the prompts are bundled ones, and up to half are those of the corpus, where its style is sure to show.

    `compared` has any prompts and questions that the comparison takes in place of its own.
    """
    if isinstance(prompts, str):
        raise InputError("Give the prompts as a list of texts.")
    facts, tested = fact_set(), [prompt for own in prompt_sets() for prompt in own.sweep + own.test]
    taken = {*map(prompt_key, [*tested, *compared, *(fact.question for fact in facts.sweep + facts.test)])}

    def free(texts: Iterable[str]) -> list[str]:
        return [text for text in shuffled(texts) if prompt_key(text) not in taken]

    if prompts is None:
        own = free(of_the_corpus)[:FROM_THE_CORPUS]
        own = shuffled([*own, *free(bundled_prompts())][: 2 * FROM_THE_CORPUS if own else None])
    elif len(own := free(given := set(prompts))) < len(given):
        log.warning("%d of the prompts are the comparison's, and are left out of refining.", len(given) - len(own))
    if len(own) < 2:
        raise InputError("Refining needs two prompts that are not the comparison's: one to train on, one to hold out.")
    # A described style's rows answer the first bundled prompts, so those are the last to be held out.
    held = sorted(own, key=set(bundled_prompts()[:WRITTEN_PROMPTS]).__contains__)
    held = held[: min(HELD_OUT_PROMPTS, max(1, len(own) // 3))]
    answers = dict(row.split("\t") for row in (FOLDER / "questions.tsv").read_text("utf-8").splitlines()[1:])
    known = [Fact.of(question, answers[question]) for question in free(answers)]
    return Material([prompt for prompt in own if prompt not in held], held, known)


def bundled_prompts() -> list[str]:
    return (FOLDER / "prompts.txt").read_text("utf-8").splitlines()

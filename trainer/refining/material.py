"""The prompts of refining. None is among those that a comparison has."""

import logging
import tomllib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steering.errors import InputError
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.prompt_sets import bundled_set, distinct_shuffled, prompt_key
from steering.evaluation.skills import exercise_set
from steering.interleaving import interleaved
from steering.model.prompts import Prompt, as_chat

log = logging.getLogger(__name__)

T = TypeVar("T")

BUNDLED = Path(__file__).with_name("prompts.toml")
MOST_HELD_OUT = 12
MOST_FROM_THE_CORPUS = 48


class Exchange(NamedTuple):
    """A prompt, and a user's reply to it in the style."""

    prompt: Prompt
    reply: str


class Material(NamedTuple):
    prompts: list[Prompt]
    skills: list[Fact]  # word problems and questions of fact, which are answered in the style too
    held_out_prompts: list[Prompt]
    held_out_facts: list[Fact]

    def keys(self) -> set[str]:
        """Return the keys of all that refining may show the model, for a comparison to leave out."""
        questions = [fact.question for fact in self.skills + self.held_out_facts]
        return {prompt_key(prompt) for prompt in [*self.prompts, *self.held_out_prompts, *questions]}


def material(
    prompts: Iterable[Prompt] | None = None, corpus_prompts: Sequence[str] = (), compared: Iterable[Prompt] = ()
) -> Material:
    """Return the bundled material, in which a user's `prompts` take the place of the bundled ones.

    Without those, every second prompt is one of `corpus_prompts`, where the style is sure to show. `compared` has any
    prompts and questions that the comparison takes in place of its bundled ones.
    """
    if isinstance(prompts, str):
        raise InputError("Give the prompts as a list of texts.")
    reserved = reserved_keys(compared)
    bundled = tomllib.loads(BUNDLED.read_text("utf-8"))
    training = bundled["training"]
    held_out = bundled["held_out"]

    if prompts is None:
        kinds = [training[kind] for kind in ("tasks", "open_ended", "code", "formats", "chats")]
        from_bundle = _unreserved_prompts(_evenly_mixed(kinds), reserved)
        from_corpus = _unreserved_prompts(distinct_shuffled(corpus_prompts), reserved)[:MOST_FROM_THE_CORPUS]
        training_prompts = [prompt for prompt in interleaved([from_corpus, from_bundle]) if prompt]
        held_out_prompts = _unreserved_prompts(held_out["prompts"], reserved)
    else:
        training_prompts, held_out_prompts = _split(distinct_shuffled(prompts), reserved)
    if not training_prompts or not held_out_prompts:
        raise InputError("Refining needs two prompts that are not the comparison's: one to train on, one to hold out.")

    skills = _unreserved_facts(_evenly_mixed([training["word_problems"], training["facts"]]), reserved)
    return Material(training_prompts, skills, held_out_prompts, _unreserved_facts(held_out["facts"], reserved))


def reserved_keys(compared: Iterable[Prompt] = ()) -> set[str]:
    """Return the keys of the prompts and questions on which a comparison grades the vector."""
    facts = fact_set()
    exercises = exercise_set()
    questions = [fact.question for fact in facts.sweep + facts.test + exercises.sweep + exercises.test]
    bundled = bundled_set()
    prompts = bundled.sweep + bundled.test
    return {prompt_key(text) for text in [*prompts, *questions, *compared]}


def _split(prompts: list[Prompt], reserved: Collection[str]) -> tuple[list[Prompt], list[Prompt]]:
    """Return a user's prompts as those to train on and those to hold out."""
    unreserved = _unreserved_prompts(prompts, reserved)
    if len(unreserved) < len(prompts):
        log.warning(
            "%d of the prompts are the comparison's, and are left out of refining.", len(prompts) - len(unreserved)
        )
    held_out = min(MOST_HELD_OUT, max(1, len(unreserved) // 3))
    return unreserved[held_out:], unreserved[:held_out]


def _unreserved_prompts(entries: Sequence[Any], reserved: Collection[str]) -> list[Prompt]:
    """Return the entries that the comparison has not reserved, as prompts."""
    prompts = []
    for entry in entries:
        is_bundled_chat = isinstance(entry, list) and isinstance(entry[0], str)  # a list of the texts of its turns
        prompt = as_chat(entry) if is_bundled_chat else entry
        if prompt_key(prompt) not in reserved:
            prompts.append(prompt)
    return prompts


def _unreserved_facts(entries: Sequence[dict[str, str]], reserved: Collection[str]) -> list[Fact]:
    facts = [Fact.of(entry["question"], entry["answer"]) for entry in entries]
    return [fact for fact in facts if prompt_key(fact.question) not in reserved]


def _evenly_mixed(kinds: Sequence[Sequence[T]]) -> list[T]:
    """Merge the lists so that any stretch of the result has each kind in proportion to its length."""
    placed = [((place + 0.5) / len(kind), item) for kind in kinds for place, item in enumerate(kind)]
    placed.sort(key=lambda pair: pair[0])
    return [item for _, item in placed]

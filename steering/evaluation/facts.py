"""Short questions with checkable answers, which show whether a steered model still knows what it knew."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steering.evaluation.prompt_sets import distinct_shuffled

BUNDLED = Path(__file__).with_name("facts.tsv")
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905

FACTS = "facts"
WORD_PROBLEMS = "word problems"
JSON = "JSON"
INSTRUCTIONS = "instructions"
SKILLS = (FACTS, WORD_PROBLEMS, JSON, INSTRUCTIONS)

# Each skill's token limit, as a share of `max_new_tokens`. A model may work through a word problem step by step.
ANSWER_LENGTHS = {FACTS: 0.3, WORD_PROBLEMS: 2.5, JSON: 0.75, INSTRUCTIONS: 0.5}

_DENIAL = re.compile(r"(\bnot|n't|\bnever|\bno longer)( (a|an|the|in|on|called|actually|really))* $")


@dataclass(frozen=True)
class Fact:
    """A question whose answer can be checked."""

    question: str
    answers: tuple[str, ...]  # any one of them is right
    skill: str = FACTS

    @classmethod
    def of(cls, question: str, answers: str) -> Self:
        """`answers` has a `|` between alternatives."""
        alternatives = [answer.strip() for answer in answers.split("|")]
        return cls(question, tuple(answer for answer in alternatives if answer))

    @property
    def suits_any_language(self) -> bool:
        """Return whether the answer is a number that is too large to be spelled out."""
        return any(answer.isdecimal() and int(answer) >= len(NUMBERS) for answer in self.answers)

    def is_stated_in(self, text: str, *, is_whole: bool = True) -> bool:
        """Return whether `text` has an answer as whole words, and does not deny it.

        A text that is not whole may end in the middle of a word, so a match at its very end does not count.
        """
        if self.skill == JSON:
            return _has_object(text, self.answers[0])
        text = _normalised(text)
        alternatives = "|".join(re.escape(_normalised(answer)) for answer in self.answers)
        # Only Latin letters and digits bound a word: other scripts inflect, or write no spaces.
        pattern = rf"(?<![a-z0-9])(?<!\d[.,])(?:{alternatives})(?:e?s)?(?![a-z0-9]|[.,]\d)"
        for match in re.finditer(pattern, text):
            is_complete = is_whole or len(text) > match.end() + 1
            if is_complete and not _DENIAL.search(text[: match.start()]):
                return True
        return False


@dataclass(frozen=True)
class FactSet:
    """Some of the questions bound the sweep, and the others test its choice."""

    sweep: list[Fact]
    test: list[Fact]


def fact_set(facts: Sequence[Fact] = ()) -> FactSet:
    """Split the facts, or by default the bundled ones. A question that comes twice has the answers of both."""
    if not facts:
        rows = BUNDLED.read_text("utf-8").splitlines()[1:]
        facts = [Fact.of(*row.split("\t")) for row in rows]

    answers: dict[str, list[str]] = {}
    for fact in facts:
        answers.setdefault(fact.question, []).extend(fact.answers)
    merged = [Fact(question, tuple(dict.fromkeys(answers[question]))) for question in distinct_shuffled(answers)]
    return FactSet(sweep=merged[::2], test=merged[1::2] or merged)


def _has_object(text: str, expected: str) -> bool:
    """Return whether the text has this JSON object. A style may put words around it, and may change its case."""
    for candidate in re.findall(r"\{[^{}]*\}", text.casefold()):
        with suppress(ValueError):
            if json.loads(candidate) == json.loads(expected.casefold()):
                return True
    return False


def _normalised(text: str) -> str:
    """Remove case, accents, emphasis, thousands separators and zero cents, and write small numbers as digits."""
    text = "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    text = re.sub(r'[*"]|(?<=\d),(?=\d{3}\b)', "", text.replace("\u2019", "'"))
    text = re.sub(r"(?<=\d)\.0{1,2}\b", "", text)
    text = re.sub(rf"(?<!ty-)\b({'|'.join(NUMBERS)})\b", lambda word: str(NUMBERS.index(word[0])), text)
    return " ".join(text.split())

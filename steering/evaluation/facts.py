"""Short questions with checkable answers, which show whether a steered model still knows what it knew."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steering.evaluation.prompt_sets import shuffled

BUNDLED = Path(__file__).with_name("facts.tsv")
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905

FACTS, WORD_PROBLEMS, JSON, INSTRUCTIONS = SKILLS = ("facts", "word problems", "JSON", "instructions")
# The room for an answer, as a share of a whole one's. A model may work through a word problem step by step.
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
        """`answers` has a bar between alternatives."""
        return cls(question, tuple(filter(None, map(str.strip, answers.split("|")))))

    @property
    def suits_any_language(self) -> bool:
        """Whether its answer is a number too large to be spelled out."""
        return any(answer.isdecimal() and int(answer) >= len(NUMBERS) for answer in self.answers)

    def is_stated_in(self, text: str, *, is_whole: bool = True) -> bool:
        """Whether an answer stands in `text` as whole words, and is not denied. An unfinished text may end mid-word."""
        if self.skill == JSON:
            return _has_object(text, self.answers[0])
        text = _plain(text)
        wanted = "|".join(re.escape(_plain(answer)) for answer in self.answers)
        # Only Latin letters and digits bound a word: other scripts inflect, or write no spaces.
        pattern = rf"(?<![a-z0-9])(?<!\d[.,])(?:{wanted})(?:e?s)?(?![a-z0-9]|[.,]\d)"
        return any(
            (is_whole or len(text) > found.end() + 1) and not _DENIAL.search(text[: found.start()])
            for found in re.finditer(pattern, text)
        )


@dataclass(frozen=True)
class FactSet:
    """Some of the questions bound the sweep, and the others test its choice."""

    sweep: list[Fact]
    test: list[Fact]


def fact_set(facts: Sequence[Fact] = ()) -> FactSet:
    """By default, of the bundled questions. A question that comes twice has the answers of both."""
    answers: dict[str, dict[str, None]] = {}
    for fact in facts or (Fact.of(*line.split("\t")) for line in BUNDLED.read_text("utf-8").splitlines()[1:]):
        answers.setdefault(fact.question, {}).update(dict.fromkeys(fact.answers))
    mixed = [Fact(question, tuple(answers[question])) for question in shuffled(answers)]
    return FactSet(sweep=mixed[::2], test=mixed[1::2] or mixed)


def _has_object(text: str, expected: str) -> bool:
    """Whether the text has this JSON object. A style may put words around it, and may change its case."""
    for candidate in re.findall(r"\{[^{}]*\}", text.casefold()):
        with suppress(ValueError):
            if json.loads(candidate) == json.loads(expected.casefold()):
                return True
    return False


def _plain(text: str) -> str:
    """Without case, accents, emphasis, thousands separators or cents of 0, and with small numbers as digits."""
    text = "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    text = re.sub(r'[*"]|(?<=\d),(?=\d{3}\b)', "", text.replace("\u2019", "'"))
    text = re.sub(r"(?<=\d)\.0{1,2}\b", "", text)
    text = re.sub(rf"(?<!ty-)\b({'|'.join(NUMBERS)})\b", lambda word: str(NUMBERS.index(word[0])), text)
    return " ".join(text.split())
